"""Decides which nodes run on uint8: where that is faster, and measured to be harmless."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx_graphsurgeon as gs

from qcompress.calibrate.probe import Channels, Probe
from qcompress.model.graph import (
    is_float_constant,
    node_key,
    optional_input,
    output_names,
    sole_reader,
    standard_op,
    values_of,
)
from qcompress.model.layers import Layer
from qcompress.plan import ROW_LEVEL, Kernel
from qcompress.quantizers.curvature import T
from qcompress.settings import Settings

MAX_TENSOR_NOISE = 10 ** (-28 / 10)
"""A tensor stays float if rounding it alone would bring the outputs below this signal-to-noise ratio."""

MIN_DYNAMIC_WEIGHTS = 1 << 14
"""Below this, scaling a MatMul's rows costs more time than the int8 kernel saves."""

MOVING_OPS = {"MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "DepthToSpace"}
"""They only move or pick values, so their outputs keep their input's range."""

COMPUTING_OPS = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Resize"}
"""onnxruntime has uint8 kernels for them."""


@dataclass
class Placement:
    kernels: dict[str, Kernel] = field(default_factory=dict)
    """By layer key; a layer that is not listed runs in float."""
    reasons: dict[str, str] = field(default_factory=dict)
    """By layer key, for the layers that run in float."""
    reads: dict[str, list[str]] = field(default_factory=dict)
    """By the key of each integer node: its inputs that are uint8."""
    writes: set[str] = field(default_factory=set)
    """The tensors that integer nodes make as uint8."""


def place(
    graph: gs.Graph, settings: Mapping[Layer, Settings], probe: Probe, weight_noise: float, has_data: bool
) -> Placement:
    placer = _Placer(graph, probe, has_data)
    for layer, chosen in settings.items():
        if reason := "act_bits is float" if chosen.act_bits == "float" else placer.add_layer(layer):
            placer.placement.reasons[layer.key] = reason
    placer.add_nodes_between()
    if T("DBG", 0):
        print("weight noise", weight_noise * 1e4)
        for n in sorted(
            {n for r in placer.placement.reads.values() for n in r} | placer.placement.writes,
            key=lambda n: -_range_noise(probe.tensors[n]),
        )[:14]:
            print("  act", n[-60:], f"{_range_noise(probe.tensors[n]) * 1e4:.3f}")
    return placer.placement


def _range_noise(channels: Channels) -> float:
    step = (channels.high.max().clamp(min=0) - channels.low.min().clamp(max=0)) / 255
    return float((step**2 / 12).minimum(channels.variance) @ channels.gain) if step.isfinite() else math.inf


class _Placer:
    def __init__(self, graph: gs.Graph, probe: Probe, has_data: bool) -> None:
        self.placement = Placement()
        self._graph, self._probe, self._has_data, self._outputs = graph, probe, has_data, output_names(graph)
        self._top_level = {id(node) for node in graph.nodes}

    def add_layer(self, layer: Layer) -> str | None:
        """Put a layer on an int8 kernel, or say why not. A lookup has no arithmetic, so it needs no reason."""
        if not layer.linear:
            is_lookup = not layer.rows_are_sums and layer.node.op != "ConvTranspose"
            return None if is_lookup else f"this form of {layer.node.op} has no int8 kernel"
        if layer.weight.dtype != "float32":
            return "the int8 kernels take float32 models only"
        if layer.node.op == "Conv":
            return self._add_static(layer) if self._has_data else "int8 needs its ranges, which come from --data"
        if layer.node.op == "Gemm" and self._has_data and layer.node.inputs[0].name in self._after_convs:
            return self._add_static(layer) and self._add_dynamic(layer)
        return self._add_dynamic(layer)

    @cached_property
    def _after_convs(self) -> set[str]:
        """The tensors that a Conv's uint8 output could reach without passing through float."""
        reached: set[str] = set()
        for node in self._graph.nodes:
            carries = self._sources(node) or node.op in ("Relu", "Clip", "Gemm")
            if node.op == "Conv" or (carries and node.inputs[0].name in reached):
                reached |= {tensor.name for tensor in node.outputs}
        return reached

    def _add_dynamic(self, layer: Layer) -> str | None:
        if layer.view.size < MIN_DYNAMIC_WEIGHTS:
            return "it is too small to run faster on int8"
        channels = self._probe.tensors.get(layer.node.inputs[0].name)
        if channels and not channels.row_gain / ROW_LEVEL**2 / 12 <= MAX_TENSOR_NOISE:
            return "8 bits are too coarse for its input"
        self.placement.kernels[layer.key] = "dynamic"
        return None

    def _add_static(self, layer: Layer) -> str | None:
        source = layer.node.inputs[0]
        if not self._is_harmless(source):
            return "8 bits are too coarse for its input"
        chain = self._with_activation(layer.node)
        result = chain[-1].outputs[0]
        if layer.node.op == "Gemm" and not (self._feeds_a_layer(result) and self._is_harmless(result)):
            self.placement.reads[layer.key] = [source.name]  # Only Gemm's int8 kernel can give float.
        elif result.name in self._outputs:
            return "its output is an output of the model"
        elif not self._is_harmless(result):
            return "8 bits are too coarse for its output"
        else:
            self._add_chain(chain, [source])
        self.placement.kernels[layer.key] = "static"
        return None

    def add_nodes_between(self) -> None:
        """Keep values in uint8 from one int8 layer to the next."""
        wanted = {name for names in self.placement.reads.values() for name in names}
        useful = []
        for node in reversed(self._graph.nodes):
            if sources := self._sources(node):
                chain = [node] if node.op in MOVING_OPS else self._with_activation(node)
                results = chain[-1].outputs
                safe = all(t.name not in self._outputs and self._is_harmless(t) for t in (*sources, *results))
                if safe and any(tensor.name in wanted for tensor in results):
                    useful.append((chain, sources))
                    wanted |= {tensor.name for tensor in sources}
        for chain, sources in reversed(useful):
            if any(tensor.name in self.placement.writes for tensor in sources):
                self._add_chain(chain, sources)

    def _add_chain(self, chain: list[gs.Node], sources: list[gs.Tensor]) -> None:
        self.placement.reads |= {node_key(node): [] for node in chain}
        self.placement.reads[node_key(chain[0])] = [tensor.name for tensor in sources]
        self.placement.writes |= {tensor.name for tensor in chain[-1].outputs}

    def _sources(self, node: gs.Node) -> list[gs.Tensor]:
        """The inputs that a node would read as uint8; none if it cannot."""
        op = standard_op(node)
        if op not in MOVING_OPS | COMPUTING_OPS:
            return []
        return list(node.inputs[:1] if op in MOVING_OPS or op == "Resize" else node.inputs)

    def _with_activation(self, node: gs.Node) -> list[gs.Node]:
        """A node, and the Relu or Clip after it that a range from zero would make needless."""
        reader = sole_reader(node.outputs[0], self._outputs)
        if reader is None or id(reader) not in self._top_level:
            return [node]
        bounds = [optional_input(reader, slot) for slot in (1, 2)]
        clips_at_zero = (
            standard_op(reader) == "Clip"
            and is_float_constant(bounds[0])
            and values_of(bounds[0]) == 0
            and (bounds[1] is None or is_float_constant(bounds[1]))
        )
        return [node, reader] if standard_op(reader) == "Relu" or clips_at_zero else [node]

    def _feeds_a_layer(self, tensor: gs.Tensor) -> bool:
        return tensor.name not in self._outputs and all(reader.op == "Gemm" for reader in tensor.outputs)

    def _is_harmless(self, tensor: gs.Tensor) -> bool:
        return tensor.name in self._probe.float32 and _range_noise(self._probe.tensors[tensor.name]) <= MAX_TENSOR_NOISE
