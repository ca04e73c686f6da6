from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from qcompress.passes.builder import Builder
from qcompress.passes.emit.decode_weights import as_type
from qcompress.passes.emit.packing import int64s
from qcompress.passes.emit.scale_rows import row_peaks
from qcompress.passes.emit.wiring import Wiring, scale_of
from qcompress.plan import Array, Table


def look_up_activations(wiring: Wiring) -> None:
    """Narrow a layer's input below 8 bits, by a table of the 256 uint8 codes.

    before:  Q -------------------------> DQ --> int8 layer      x --------------------------------> float layer
    after:   Q --> GatherElements(table) --> DQ --> int8 layer   x --> Round --> GatherElements(table) --> float layer

    Layers with the same input and table share the lookup.
    """
    for node, use in wiring.uses():
        if use.table:
            key = node.inputs[0].name, use.kernel, use.table.source, use.table.values().tobytes()
            make = _on_codes if wiring.on_int8(use) else partial(_in_float, by_row=use.kernel == "dynamic")
            node.inputs[0] = wiring.builder.once(
                key, partial(make, wiring.builder, node, use.table, wiring.weights[use.weight])
            )


def _on_codes(builder: Builder, node: gs.Node, table: Table, weight: gs.Constant) -> gs.Tensor:
    codes, rank = node.inputs[0].inputs[0].inputs[0], len(weight.shape)
    if node.op == "Conv":
        # The int8 kernels work channels-last. These two cancel the Transposes that onnxruntime puts around them.
        last = builder.add("Transpose", codes, perm=[0, *range(2, rank), 1])
        narrowed = builder.add(
            "Transpose", _gathered(builder, table.entries, last), perm=[0, rank - 1, *range(1, rank - 1)]
        )
    else:
        narrowed = _gathered(builder, table.entries, codes)
    return builder.add("DequantizeLinear", narrowed, scale_of(table.output), np.array(table.output.zero, np.uint8))


def _in_float(builder: Builder, node: gs.Node, table: Table, weight: gs.Constant, by_row: bool) -> gs.Tensor:
    source = node.inputs[0] if weight.dtype == np.float32 else builder.add("Cast", node.inputs[0], to=TensorProto.FLOAT)
    if peaks := row_peaks(builder, source) if by_row else None:
        source = builder.add("Div", source, peaks)
    steps = builder.add("Round", builder.add("Div", source, scale_of(table.source)))
    zero, low, high = (np.array(value, np.float32) for value in (table.source.zero, 0, 255))
    codes = builder.add("Clip", builder.add("Add", steps, zero), low, high)
    narrowed = _gathered(builder, table.values(), codes)
    return as_type(builder, builder.add("Mul", narrowed, peaks) if peaks else narrowed, weight.dtype)


def _gathered(builder: Builder, entries: Array, codes: gs.Tensor) -> gs.Tensor:
    """On a flat tensor, GatherElements is several times faster than Gather, which copies value by value."""
    flat = builder.add("Cast", builder.add("Reshape", codes, int64s(-1)), to=TensorProto.INT32)
    return builder.add("Reshape", builder.add("GatherElements", entries, flat), builder.add("Shape", codes))
