"""The order of work: probe, equalise, place, choose widths, and fit every layer."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import torch

from qcompress.calibrate.placement import place
from qcompress.calibrate.probe import probe_model
from qcompress.calibrate.walk import Walk
from qcompress.calibrate.weights import weight_without_data
from qcompress.data.dataset import Dataset
from qcompress.model.graph import Model
from qcompress.model.layers import Layer
from qcompress.plan import Plan, Planned
from qcompress.progress import Progress, track
from qcompress.quantizers.curvature import T
from qcompress.search.sensitivity import assumed_sensitivities, measured_sensitivities
from qcompress.search.widths import Candidate, raise_widths
from qcompress.settings import Settings

PROBE_BATCHES = 4
MAX_STREAM_BYTES = 1 << 30
"""Unless the user gives a number of samples, each of the walk's two networks keeps at most this much."""


@dataclass(frozen=True)
class Job:
    model: Model
    settings: Mapping[Layer, Settings]
    """Of the layers to quantize, in graph order."""
    extra_bits: float
    seed: int
    progress: Progress


@torch.no_grad()
def make_plan(job: Job, data: Dataset | None, limit_memory: bool) -> Planned:
    return _plan_without_data(job) if data is None else _plan_with_data(job, data, limit_memory)


def _plan_without_data(job: Job) -> Planned:
    sensitivities = assumed_sensitivities(list(job.settings))
    settings = _with_extra_bits(job, sensitivities)
    owners = list({layer.weight_name: layer for layer in reversed(settings)}.values())[::-1]
    weights = {
        layer.weight_name: weight_without_data(layer, settings[layer])
        for layer in track(job.progress, "Quantizing", owners)
    }
    return Planned(Plan(weights, sensitivities=sensitivities), {}, 0)


def _plan_with_data(job: Job, data: Dataset, limit_memory: bool) -> Planned:
    layers = list(job.settings)
    feeds = map(data.feed, track(job.progress, "Probing", data.batches()[:PROBE_BATCHES]))
    probe = probe_model(job.model, layers, feeds, job.seed)
    if limit_memory:
        data = data.subset(slice(max(MAX_STREAM_BYTES // max(probe.peak_bytes, 1), 1) * data.batch_size))
    placement = place(job.model.graph, job.settings, probe)
    sensitivities = measured_sensitivities(layers, probe)
    plan = Walk(job.model, _with_extra_bits(job, sensitivities), placement, job.seed).run(data.feeds(), job.progress)
    return Planned(msgspec.structs.replace(plan, sensitivities=sensitivities), placement.reasons, len(data))


def _with_extra_bits(job: Job, sensitivities: Mapping[str, float]) -> dict[Layer, Settings]:
    candidates = {
        layer.weight_name: Candidate(layer.view.size, settings.bits, sensitivities[layer.weight_name])
        for layer, settings in job.settings.items()
        if job.extra_bits and not settings.pinned
    }
    widths = raise_widths(candidates, job.extra_bits * sum(candidate.size for candidate in candidates.values()))
    return {
        layer: msgspec.structs.replace(settings, bits=widths.get(layer.weight_name, settings.bits))
        for layer, settings in job.settings.items()
    }
