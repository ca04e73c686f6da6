"""The order of work: probe, equalise, choose widths, place, and fit every layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import torch

from qcompress.calibrate.equalize import equalize
from qcompress.calibrate.placement import Placement, place
from qcompress.calibrate.probe import Probe, Prober
from qcompress.calibrate.walk import Walk
from qcompress.calibrate.weights import least_scales, outliers_of, weight_without_data
from qcompress.data.dataset import Dataset, Feed
from qcompress.model.graph import Model
from qcompress.model.layers import Layer, end_layers
from qcompress.plan import Plan, Planned, Use
from qcompress.progress import Progress, track
from qcompress.quantizers.outliers import BITS_AN_OUTLIER
from qcompress.search.floors import least_bits
from qcompress.search.sensitivity import cautious_ranks, sensitivities_of, shake_weights
from qcompress.search.widths import Candidate, choose_widths
from qcompress.settings import Config, Settings

PROBE_SAMPLES, PROBE_BATCH, PROBE_BYTES = 25, 8, 1 << 30
SHAKEN_BATCHES = 4

MAX_STREAM_BYTES = 1 << 30
"""Unless the user gives a number of samples, each of the walk's two networks keeps at most this much."""


@dataclass(frozen=True)
class Job:
    model: Model
    settings: Mapping[Layer, Settings]
    """Of the layers to quantize, in graph order."""
    data: Dataset | None
    synthetic: Sequence[Feed]
    """What the probe runs on where there is no data. No weight is regressed on it."""
    limit_memory: bool
    config: Config
    seed: int
    progress: Progress


@torch.no_grad()
def make_plan(job: Job) -> Planned:
    layers, data, (probe, feeds) = list(job.settings), job.data, _probe(job)
    shaken = shake_weights(job.model, layers, feeds[:SHAKEN_BATCHES], job.seed)
    # Made-up token ids cannot be in the wrong range, as made-up floats and pixels can.
    only_ids = bool(feeds) and all(array.dtype.kind in "ib" for array in feeds[0].values())
    equalize(job.model, job.settings, probe, realistic=data is not None or only_ids)
    sensitivities = sensitivities_of(layers, probe, shaken)
    settings = _with_widths(job, sensitivities)
    placement = place(job.model.graph, settings, probe, has_data=data is not None)
    if data is None:
        plan = _fit_without_data(settings, placement, probe, job.progress)
    else:
        if job.limit_memory:
            data = data.subset(slice(max(int(MAX_STREAM_BYTES / max(probe.sample_bytes, 1)), 1)))
        plan = Walk(job.model, settings, placement, job.seed).run(data.feeds(), job.progress)
    plan = msgspec.structs.replace(plan, sensitivities=sensitivities)
    return Planned(plan, placement.reasons, len(data) if data else 0)


def _probe(job: Job) -> tuple[Probe, list[Feed]]:
    """One sample goes first, to show how many the rest may take at a time."""
    prober, data = Prober(job.model, list(job.settings), job.seed), job.data
    if data is None:
        feeds = list(job.synthetic)
        for index, feed in enumerate(track(job.progress, "Probing", feeds), 1):
            if index * prober.add(feed, 1) > PROBE_BYTES:
                return prober.result(), feeds[:index]
        return prober.result(), feeds
    first = data.batches()[0][: data.batch_size if data.fixed_batch else 1]
    feeds = [data.read(first).feed]
    sample_bytes = prober.add(feeds[0], len(first)) // len(first) + 1
    rest = data.subset(slice(1, min(max(PROBE_BYTES // sample_bytes, 4), PROBE_SAMPLES)))
    if not data.fixed_batch:
        rest = replace(rest, batch_size=min(max(PROBE_BYTES // 4 // sample_bytes, 1), data.batch_size, PROBE_BATCH))
    for samples in track(job.progress, "Probing", rest.batches()):
        feeds.append(rest.read(samples).feed)
        prober.add(feeds[-1], len(samples))
    return prober.result(), feeds


def _with_widths(job: Job, sensitivities: Mapping[str, float]) -> dict[Layer, Settings]:
    layers, extra_bits = list(job.settings), job.config.extra_bits
    free = {layer.weight_name: (layer, s) for layer, s in job.settings.items() if extra_bits and not s.pinned}
    ranks = sensitivities if job.data else cautious_ranks(layers, sensitivities)
    ends = {layer.weight_name for layer in end_layers(layers)}
    candidates = {}
    for name, (layer, settings) in free.items():
        # As in its paper, llt widens only the two ends.
        is_fixed = job.config.whole_network if name in ends else settings.method == "llt"
        least = settings.bits if is_fixed and name in ends else least_bits(layer, settings, sensitivities[name])
        candidates[name] = Candidate(
            layer.view.size,
            settings.bits,
            least,
            sensitivities[name],
            0 if is_fixed else ranks[name],
            settings.stored_widths,
        )
    masks = (outliers_of(layer, settings) for layer, settings in free.values())
    spent = BITS_AN_OUTLIER * sum(int(mask.sum()) for mask in masks if mask is not None)
    widths = choose_widths(candidates, extra_bits, spent)
    return {
        layer: msgspec.structs.replace(settings, bits=widths.get(layer.weight_name, settings.bits))
        for layer, settings in job.settings.items()
    }


def _fit_without_data(
    settings: Mapping[Layer, Settings], placement: Placement, probe: Probe, progress: Progress
) -> Plan:
    uses = {x.key: Use(x.weight_name, placement.kernels[x.key]) for x in settings if x.key in placement.kernels}
    on_int8, weights = {use.weight for use in uses.values()}, {}
    for layer in track(progress, "Quantizing", list(settings)):
        if layer.weight_name not in weights:
            floor = least_scales(layer) if layer.weight_name in on_int8 else None
            source = probe.tensors.get(layer.node.inputs[0].name)
            weights[layer.weight_name] = weight_without_data(layer, settings[layer], floor, source)
    return Plan(weights, uses)
