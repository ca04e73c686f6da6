"""What a run of `quantize` reports. Every figure comes from the written file."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_graphsurgeon as gs
from msgspec import Struct

from qcompress.model.layers import Layer, other_float_constants
from qcompress.plan import Plan
from qcompress.verify.compare import Comparison


class LayerSummary(Struct, frozen=True):
    name: str
    op: str
    weight: str
    parameters: int
    method: str | None
    """None, like `bits`, where the weight stays float."""
    bits: int | None
    int8_kernel: bool


class LeftInFloat(Struct, frozen=True):
    name: str
    part: str
    """`weights`, or `activations` where the weights are compressed but the arithmetic is float."""
    reason: str


class Summary(Struct, frozen=True):
    output: str
    archive: str
    original_bytes: int
    output_bytes: int
    archive_bytes: int
    average_bits: float
    original_ms: float | None
    """One sample. None where there is no data and the input's size is free."""
    output_ms: float | None
    int8_layers: int
    """Counted in onnxruntime's optimised graph."""
    calibration_samples: int
    comparison: Comparison | None
    layers: tuple[LayerSummary, ...]
    left_in_float: tuple[LeftInFloat, ...]
    notes: tuple[str, ...]


def summarize_layers(layers: Sequence[Layer], plan: Plan) -> tuple[LayerSummary, ...]:
    def summarize(layer: Layer) -> LayerSummary:
        weight, use = plan.weights.get(layer.weight_name), plan.uses.get(layer.key)
        method, bits = (weight.method, weight.bits) if weight else (None, None)
        on_int8 = use is not None and use.kernel != "float"
        return LayerSummary(layer.name, layer.node.op, layer.weight_name, layer.view.size, method, bits, on_int8)

    return tuple(map(summarize, layers))


def left_in_float(
    graph: gs.Graph, layers: list[Layer], plan: Plan, reasons: Mapping[str, str] | None
) -> Iterator[LeftInFloat]:
    """`reasons` is None after a run without data, in which all arithmetic is float."""
    for layer in layers:
        if layer.weight_name not in plan.weights:
            yield LeftInFloat(layer.name, "weights", "the config skips it")
        elif reasons is not None and not layer.linear:
            yield LeftInFloat(layer.name, "activations", f"this form of {layer.node.op} has no int8 kernel")
        elif reasons is not None and layer.key in reasons:
            yield LeftInFloat(layer.name, "activations", reasons[layer.key])
    for tensor in other_float_constants(graph, layers):
        yield LeftInFloat(tensor.name, "weights", f"it is read by {tensor.outputs[0].op}, not as a layer's weight")


def average_bits(plan: Plan) -> float:
    weights = plan.weights.values()
    return sum(weight.bits * weight.view.size for weight in weights) / sum(weight.view.size for weight in weights)
