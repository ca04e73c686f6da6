"""Reads how any ONNX file, whoever made it, stores each layer's weight."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from qcompress.model.graph import RANDOM_OPS, Model, all_nodes, import_model, node_key, values_of
from qcompress.model.layers import NOTABLE_SIZE, find_layers
from qcompress.model.marks import mark_of
from qcompress.passes.builder import Builder
from qcompress.passes.prepare.lift_constants import lift_constants
from qcompress.plan import Array
from qcompress.verify.session import open_session

_INTEGER_SLOTS: dict[str, tuple[tuple[int, ...], ...]] = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), ((3, 4, 5),)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "QAttention"), ((1,),)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulNBits"), ((1, 2, 3),)),
    "DynamicQuantizeLSTM": ((1, 8, 9), (2, 10, 11)),
    "GatherBlockQuantized": ((0, 2, 3),),
}
"""For each weight of an operator that takes integers: its input, then those of its scales and zero points."""

_MOVES = ("DequantizeLinear", "Reshape", "Transpose", "Mul", "Cast", "Sum")


@dataclass(frozen=True)
class Stored:
    name: str
    key: str
    """The node's first output."""
    op: str
    source: str | None
    """The input that the weight multiplies, if the node is at the top level and no lookup."""
    method: str
    bits: int
    parts: dict[str, int]
    """The bytes of each constant that the weight is made from."""
    values: Array
    """The integers that the scales multiply or, if the method is `float`, the weight itself."""
    input_bits: int
    table: Array | None
    """What the input's lookup table gives for each of its 256 codes."""


@dataclass(frozen=True)
class _Found:
    node: gs.Node
    tensors: list[gs.Tensor]
    """The weight, and any that belong to it."""
    is_integer: bool


def stored_layers(proto: onnx.ModelProto) -> list[Stored]:
    """`proto` has its external data loaded."""
    model = import_model(proto)
    lift_constants(model)
    model.graph.toposort()
    _ask_for_every_row(model.graph)
    fixed = _fixed_nodes(model.graph)
    readers = [node for node in all_nodes(model.graph) if id(node) not in fixed]
    integer = [found for node in readers for found in _integer_weights(node, fixed)]
    decoded = {id(t): t for node in readers for t in node.inputs if t.inputs and id(t.inputs[0]) in fixed}
    sources = [*decoded.values(), *(found.tensors[0] for found in integer)]
    levels = {id(tensor): found for tensor in sources if (found := _levels_of(tensor)) is not None}
    values = _evaluate(model, list(fixed.values()), [*sources, *levels.values()])
    found = _float_weights(model.graph, readers, decoded, values) + integer
    order, top_level = {id(node): index for index, node in enumerate(readers)}, {id(n) for n in model.graph.nodes}
    found = sorted((each for each in found if id(each.node) in order), key=lambda each: order[id(each.node)])
    return [_describe(each, levels.get(id(each.tensors[0])), values, id(each.node) in top_level) for each in found]


def _ancestors(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
    """Itself first, then breadth first."""
    pending, seen = deque([tensor]), {id(tensor)}
    while pending:
        yield (current := pending.popleft())
        parents = [t for node in current.inputs for t in node.inputs if t.name and id(t) not in seen]
        seen |= set(map(id, parents))
        pending += parents


def _ask_for_every_row(graph: gs.Graph) -> None:
    """A packed embedding decodes only the rows that a call picks. With all rows picked, it is a weight like others."""
    for node in graph.nodes:
        if node.op == "Reshape" and mark_of(node.outputs[0]) and node.inputs[0].inputs:
            lookups = (t.inputs[0] for t in _ancestors(node.outputs[0]) if t.inputs and t.inputs[0].op == "Gather")
            packed = next(
                (n for n in lookups if isinstance(n.inputs[0], gs.Constant) and n.inputs[0].dtype == np.uint8), None
            )
            if packed and isinstance(picks := packed.inputs[1], gs.Variable) and picks.inputs[0].op == "Reshape":
                picks.to_constant(np.arange(packed.inputs[0].shape[0]))


def _fixed_nodes(graph: gs.Graph) -> dict[int, gs.Node]:
    """Those whose outputs depend on no input."""
    fixed: dict[int, gs.Node] = {}
    for node in all_nodes(graph):
        is_plain = (
            node.op not in RANDOM_OPS and node.outputs and not any(isinstance(v, gs.Graph) for v in node.attrs.values())
        )
        if is_plain and all(not tensor.name or _is_fixed(tensor, fixed) for tensor in node.inputs):
            fixed[id(node)] = node
    return fixed


def _is_fixed(tensor: gs.Tensor, fixed: dict[int, gs.Node]) -> bool:
    return isinstance(tensor, gs.Constant) or bool(tensor.inputs and id(tensor.inputs[0]) in fixed)


def _integer_weights(node: gs.Node, fixed: dict[int, gs.Node]) -> Iterator[_Found]:
    groups = _INTEGER_SLOTS.get(node.op, ())
    table = node.inputs[0] if node.op == "Gather" else None
    if isinstance(table, gs.Constant) and table.dtype in (np.int8, np.uint8) and len(table.shape) == 2:
        groups = ((0,),) * (math.prod(table.shape) >= NOTABLE_SIZE)
    for slots in groups:
        if _is_fixed(node.inputs[slots[0]], fixed):
            yield _Found(
                node,
                [t for slot, t in enumerate(node.inputs) if slot in slots and t.name and _is_fixed(t, fixed)],
                True,
            )


def _levels_of(weight: gs.Tensor) -> gs.Tensor | None:
    """The integers behind a weight: as qcompress marks them, or else the last that become float."""
    if marked := next(filter(mark_of, _ancestors(weight)), None):
        return marked
    makers = (tensor.inputs[0] for tensor in _ancestors(weight) if tensor.inputs)
    return next(
        (
            n.inputs[0]
            for n in makers
            if n.op == "DequantizeLinear" or (n.op == "Cast" and n.attrs["to"] == TensorProto.FLOAT)
        ),
        None,
    )


def _evaluate(model: Model, nodes: list[gs.Node], tensors: list[gs.Tensor]) -> dict[int, Array]:
    """As float32, by id. Branches may reuse names, so all of them change."""
    stored = {
        id(t): numpy_helper.to_array(OnnxExporter.export_tensor_proto(t)).astype(np.float32)
        for t in tensors
        if isinstance(t, gs.Constant)
    }
    if not (wanted := {id(tensor): tensor for tensor in tensors if id(tensor) not in stored}):
        return stored
    builder = Builder(model.graph)
    for tensor in (tensor for node in nodes for tensor in node.outputs if tensor.name):
        tensor.name += f" {builder.name()}"
    casts = [
        gs.Node("Cast", attrs={"to": TensorProto.FLOAT}, inputs=[t], outputs=[builder.variable()])
        for t in wanted.values()
    ]
    graph = gs.export_onnx(gs.Graph(nodes + casts), do_type_check=False).graph
    graph.ClearField("value_info")
    graph.output.extend(helper.make_empty_tensor_value_info(cast.outputs[0].name) for cast in casts)
    proto = helper.make_model(graph, opset_imports=model.header.opset_import, ir_version=model.header.ir_version)
    for cast in casts:
        cast.inputs.clear()
    for tensor in (tensor for node in nodes for tensor in node.outputs if tensor.name):
        tensor.name = tensor.name.rpartition(" ")[0]
    return stored | dict(
        zip(wanted, open_session(proto.SerializeToString(), optimize=False).run(None, {}), strict=True)
    )


def _float_weights(
    graph: gs.Graph, readers: list[gs.Node], decoded: dict[int, gs.Tensor], values: dict[int, Array]
) -> list[_Found]:
    """With each decoded tensor put in as a constant, the layers show as they do in a float model."""
    origins, found = {}, []
    for node in readers:
        for slot, tensor in enumerate(node.inputs):
            if id(tensor) in decoded and node.op not in _INTEGER_SLOTS:
                node.inputs[slot] = gs.Constant(tensor.name, values[id(tensor)])
                origins[id(node.inputs[slot])] = tensor
                if node.op == "Reshape" and slot == 0 and any(map(mark_of, _ancestors(tensor))):
                    found.append(_Found(node, [tensor], False))
    return found + [
        _Found(layer.node, [origins.get(id(layer.weight), layer.weight)], False) for layer in find_layers(graph)
    ]


def _describe(found: _Found, levels: gs.Tensor | None, values: dict[int, Array], top_level: bool) -> Stored:
    node, weight = found.node, found.tensors[0]
    op = "Gather" if node.op == "Reshape" else node.op
    roots = [root for tensor in found.tensors for root in _ancestors(tensor) if isinstance(root, gs.Constant)]
    roots = [root for root in roots if root.dtype != np.int64]  # Shapes and row numbers.
    stored_bits = _bits(max(roots, key=lambda root: math.prod(root.shape))) if roots else 32
    numbers = values[id(weight)] if id(weight) in values else values_of(weight)
    integers = numbers if found.is_integer else None if levels is None else values[id(levels)]
    if integers is None or integers.size != numbers.size or (integers != integers.round()).any():
        method, bits = "float", stored_bits
    elif "block_size" in node.attrs and stored_bits == 8:
        numbers = _unpacked(integers, bits := node.attrs.get("bits", 4), node.attrs)
        method, bits = (mark_of(levels) if levels else None) or ("uniform", bits)
    else:
        is_plain = levels is None or isinstance(levels, gs.Constant)
        guess = ("uniform", stored_bits) if is_plain else ("computed", _bits_for(integers))
        (method, bits), numbers = (mark_of(levels) if levels else None) or guess, integers.reshape(numbers.shape)
    source = next((t for t in node.inputs if isinstance(t, gs.Variable) and t.name), None)
    table = None if source is None else _input_table(source)
    is_narrow = source is not None and source.inputs and source.inputs[0].op == "DequantizeLinear"
    is_narrow = is_narrow or (found.is_integer and node.op != "MatMulNBits")
    input_bits = _bits_for(table) if table is not None else 8 if is_narrow else 16 if weight.dtype == np.float16 else 32
    parts = {root.name: math.ceil(math.prod(root.shape) * _bits(root) / 8) for root in roots}
    fed = source.name if source and top_level and op not in ("Gather", "GatherBlockQuantized", "Add") else None
    return Stored(node.name or node_key(node), node_key(node), op, fed, method, bits, parts, numbers, input_bits, table)


def _bits(tensor: gs.Constant) -> int:
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.dtype) if isinstance(tensor.dtype, int) else tensor.dtype)
    return int(ml_dtypes.iinfo(dtype).bits) if "int" in dtype.name else 8 * dtype.itemsize


def _bits_for(values: Array) -> int:
    return max(len(np.unique(values)) - 1, 1).bit_length()


def _unpacked(packed: Array, bits: int, attrs: dict[str, int]) -> Array:
    """onnxruntime's own operators take codes in bytes, the first in the lowest bits, with rows padded to blocks."""
    codes = (packed.astype(np.uint8)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    rows = codes.reshape(len(packed), -1).astype(np.float32) - (1 << bits - 1)
    return rows[:, : attrs["K"]].T if "K" in attrs else rows


def _input_table(tensor: gs.Tensor) -> Array | None:
    while tensor.inputs and tensor.inputs[0].op in _MOVES:
        tensor = tensor.inputs[0].inputs[0]
    table = tensor.inputs[0].inputs[0] if tensor.inputs and tensor.inputs[0].op == "GatherElements" else None
    return values_of(table) if isinstance(table, gs.Constant) and tuple(table.shape) == (256,) else None
