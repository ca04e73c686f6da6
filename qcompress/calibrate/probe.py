"""One short pass, forward and back, that measures each tensor's size and how much the outputs care about it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcompress.data.dataset import Feed
from qcompress.engine.steps import Step, Value, graph_steps, input_values, is_float
from qcompress.model.graph import Model
from qcompress.model.layers import Layer


@dataclass(frozen=True)
class Channels:
    """One tensor's statistics, each with a value a channel."""

    low: Tensor
    high: Tensor
    variance: Tensor
    gain: Tensor
    """The outputs' relative noise power for unit noise on the channel."""

    def rescaled(self, factors: Tensor) -> "Channels":
        return Channels(self.low * factors, self.high * factors, self.variance * factors**2, self.gain / factors**2)


@dataclass(frozen=True)
class Probe:
    tensors: dict[str, Channels]
    """Of the float tensors. Those that no layer reads or writes have their channels on axis 1."""
    float32: set[str]
    peak_bytes: int
    """The most memory that one batch's values take at a time."""


def probe_model(model: Model, layers: Sequence[Layer], feeds: Iterable[Feed], seed: int) -> Probe:
    """Random directions at the outputs give, squared, an unbiased estimate of each tensor's gain."""
    steps, random = graph_steps(model), torch.Generator().manual_seed(seed)
    linear = [layer for layer in layers if layer.linear]
    axes = {t.name: layer.channel_axis for layer in linear for t in (layer.node.inputs[0], layer.node.outputs[0])}
    parts: dict[str, list[Channels]] = defaultdict(list)
    float32, peak_bytes = set(), 0
    for feed in feeds:
        values = input_values(model, feed)
        peak_bytes = max(peak_bytes, _forward(steps, values))
        floats = {name: value for name, value in values.items() if is_float(value) and value.numel()}
        gradients = _backward(_ends(model, steps, floats), floats, random)
        for name, value in floats.items():
            parts[name].append(_measure(value.detach(), gradients[name], axes.get(name, 1)))
        float32 |= {name for name, value in floats.items() if value.dtype == torch.float32}
    return Probe({name: _merge(found) for name, found in parts.items()}, float32, peak_bytes)


def _forward(steps: list[Step], values: dict[str, Value]) -> int:
    def admit(made: Mapping[str, Value]) -> int:
        for name, value in made.items():
            values[name] = value.detach().requires_grad_() if is_float(value) and not value.requires_grad else value
        return sum(getattr(value, "nbytes", 0) for value in made.values())

    live = peak = admit(dict(values))
    with torch.enable_grad():  # type: ignore[no-untyped-call]
        for step in steps:
            live += admit(step.run(values))
            peak = max(peak, live)
            live -= sum(getattr(values[name], "nbytes", 0) for name in step.frees)
    return peak


def _ends(model: Model, steps: list[Step], floats: dict[str, Tensor]) -> list[Tensor]:
    """The outputs, and the inputs of nodes that gradients cannot pass."""
    names = [tensor.name for tensor in model.graph.outputs]
    names += [name for step in steps if not step.on_torch for name in step.reads]
    return [floats[name] for name in dict.fromkeys(names) if name in floats]


def _backward(ends: list[Tensor], floats: dict[str, Tensor], random: torch.Generator) -> dict[str, Tensor | None]:
    if not ends:
        return dict.fromkeys(floats)
    directions = []
    for end in ends:
        size = end.detach().float().nan_to_num(0, 0, 0).norm().clamp(min=1e-12)
        directions.append((torch.randn(end.shape, generator=random) / size).to(end.dtype))
    return dict(
        zip(floats, torch.autograd.grad(ends, list(floats.values()), directions, allow_unused=True), strict=True)
    )


def _measure(value: Tensor, gradient: Tensor | None, axis: int) -> Channels:
    def rows(tensor: Tensor) -> Tensor:
        tensor = tensor.float()
        return tensor.movedim(axis, -1).flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(1, -1)

    values = rows(value)
    variance = (values - values.mean(0)).square_().mean(0) if len(values) > 1 else values[0].square()
    gain = torch.zeros_like(variance) if gradient is None else rows(gradient).square().sum(0).nan_to_num()
    return Channels(values.amin(0), values.amax(0), variance, gain)


def _merge(parts: list[Channels]) -> Channels:
    # An axis that is not really channels may change size from batch to batch.
    parts = [part for part in parts if part.low.shape == parts[0].low.shape]
    low, high, variance, gain = (torch.stack(field) for field in zip(*(vars(p).values() for p in parts), strict=True))
    return Channels(low.amin(0), high.amax(0), variance.mean(0), gain.mean(0))
