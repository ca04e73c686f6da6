"""Evens out channels between layers, as a weight's row shares one scale and a uint8 tensor shares one range."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qcompress.calibrate.probe import Probe
from qcompress.model.bundles import Bundle, find_bundles, find_matrix_inputs
from qcompress.model.graph import Model
from qcompress.model.layers import Layer
from qcompress.passes.builder import Builder, tidy
from qcompress.passes.prepare.rescale_channels import rescale_channels
from qcompress.settings import Settings

_BALANCES = torch.tensor([0, 0.125, 0.25])
_CAPS = torch.logspace(0, -1.5, 25)
_FLOOR = 0.01
"""A channel that the probe found silent may still speak, so it counts as having this share of the mean power."""

_LEAST_GAIN, _LEAST_GAIN_WITHOUT_DATA, _LEAST_GAIN_OF_MUL = 2.5, 8, 1.3
"""By how much the predicted noise must fall. Around a Conv, error feedback already wins what a small change would."""


def equalize(model: Model, settings: Mapping[Layer, Settings], probe: Probe, has_data: bool) -> None:
    """Rescales the model's weights, and the probe's statistics with them."""
    free = [layer for layer, s in settings.items() if s.rounding == "feedback" and layer.key in probe.float32]
    builder = Builder(model.graph)
    for bundle in find_bundles(model.graph, free) + find_matrix_inputs(free):
        shape = (bundle.readers[0].input_channels,)
        if not all(name in probe.tensors and probe.tensors[name].gain.shape == shape for name in bundle.tensors):
            continue
        if (factors := _best_factors(bundle, settings, probe, has_data)) is not None:
            rescale_channels(builder, bundle, factors.numpy())
            for name in bundle.tensors:
                rescaled = name if bundle.makers else bundle.readers[0].node.inputs[0].name
                probe.tensors[rescaled] = probe.tensors[name].rescaled(factors)
                probe.float32.add(rescaled)
    tidy(model.graph)


def _best_factors(bundle: Bundle, settings: Mapping[Layer, Settings], probe: Probe, has_data: bool) -> Tensor | None:
    """Weights want one balance and ranges another. Try degrees of the first, each with caps on the channels' peaks."""
    variances = torch.stack([_floored(probe.tensors[layer.node.inputs[0].name].variance) for layer in bundle.readers])
    costs = torch.stack([_weight_costs(layer, settings[layer].bits, probe) for layer in bundle.readers])
    # A Relu's input is never stored as uint8.
    stored = [probe.tensors[name] for name, t in bundle.tensors.items() if any(n.op != "Relu" for n in t.outputs)]
    peaks = torch.stack([_floored(c.high.maximum(-c.low) ** 2).sqrt() * (1 + (c.low.min() < 0)) for c in stored])
    gains = torch.stack([_floored(channels.gain) for channels in stored])
    balances = ((variances.sum(1) @ costs) / (costs.sum(1) @ variances)) ** _BALANCES[:, None]
    reach = balances[:, None] * peaks
    reach = (reach / reach.amax(2, keepdim=True)).amax(1)
    trials = (balances[:, None] * (_CAPS[:, None] / reach[:, None]).clamp(max=1)).flatten(0, 1)
    noise = ((trials**2 @ variances.T) * (trials**-2 @ costs.T)).sum(1)
    if has_data and bundle.makers:
        noise += (((trials[:, None] * peaks).amax(2) / 255) ** 2 / 12 * (trials**-2 @ gains.T)).sum(1)
    best: Tensor = trials[noise.argmin()].float()
    least = _LEAST_GAIN_OF_MUL if not bundle.makers else _LEAST_GAIN if has_data else _LEAST_GAIN_WITHOUT_DATA
    return best / best.median() if noise.min() * least < noise[0] else None


def _weight_costs(layer: Layer, bits: int, probe: Probe) -> Tensor:
    """By input channel: the output noise that its weights add, through their rows' scales, for unit input power."""
    channels_a_row = layer.input_channels // layer.view.groups
    energy = _column_energy(layer, probe.tensors[layer.key].gain) / layer.input_channels
    # A row that reads one channel has a scale to itself, and then no factor matters.
    return _floored(energy) * 4.0**-bits * (1 if channels_a_row > 1 else 1e-6)


def _column_energy(layer: Layer, gains: Tensor) -> Tensor:
    energy = gains.view(layer.view.groups, 1, -1) @ torch.from_numpy(layer.matrices()).square()
    return energy.view(layer.input_channels, -1).sum(1)


def _floored(power: Tensor) -> Tensor:
    return power.double() + _FLOOR * power.mean() + 1e-30
