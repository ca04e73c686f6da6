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
from qcompress.model.layers import Layer
from qcompress.plan import Plan, Planned, Use
from qcompress.progress import Progress, track
from qcompress.quantizers.outliers import BITS_AN_OUTLIER
from qcompress.search.floors import least_bits
from qcompress.search.sensitivity import cautious_ranks, sensitivities_of, shake_weights
from qcompress.search.widths import Candidate, raise_widths
from qcompress.settings import Settings

PROBE_SAMPLES, PROBE_BATCH, PROBE_BYTES = 25, 8, 1 << 30
SHAKEN_BATCHES = 4

FRAGILE_NOISE, MAX_BONUS_BITS = 10 ** (-16 / 10), 8 * 32_000
"""A model this noisy gets up to one more bit a weight. The cap keeps that to small models."""

MAX_STREAM_BYTES = 1 << 30
"""Unless the user gives a number of samples, each of the walk's two networks keeps at most this much."""


@dataclass(frozen=True)
class Job:
    model: Model
    settings: Mapping[Layer, Settings]
    """Of the layers to quantize, in graph order."""
    data: Dataset | None
    synthetic: Sequence[Feed]
    """What the probe runs on where there is no data. Nothing is fitted to it."""
    limit_memory: bool
    extra_bits: float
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
    free = {layer.weight_name: (layer, s.bits) for layer, s in job.settings.items() if job.extra_bits and not s.pinned}
    ranks = sensitivities if job.data else cautious_ranks(list(job.settings), sensitivities)
    candidates = {
        name: Candidate(layer.view.size, least_bits(layer, bits, sensitivities[name]), ranks[name])
        for name, (layer, bits) in free.items()
    }
    budget = sum((bits + job.extra_bits - candidates[name].bits) * x.view.size for name, (x, bits) in free.items())
    masks = (outliers_of(layer, job.settings[layer]) for layer, _ in free.values())
    budget -= BITS_AN_OUTLIER * sum(int(mask.sum()) for mask in masks if mask is not None)
    widths = raise_widths(candidates, max(budget, 0))
    # Judged as if 4 bits had been asked for, so that a lower width still gives a smaller file.
    if sum(sensitivities[name] / 4 ** (widths[name] - bits + 4) for name, (_, bits) in free.items()) > FRAGILE_NOISE:
        bonus = min(sum(candidate.size for candidate in candidates.values()), MAX_BONUS_BITS)
        widths = raise_widths(candidates, max(budget, 0) + bonus)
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
