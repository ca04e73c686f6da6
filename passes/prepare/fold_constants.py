import math

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from qcompress.model.graph import Model, all_nodes, is_float_constant, output_names, standard_op
from qcompress.model.single_node import NodeRunner
from qcompress.passes.builder import Builder
from qcompress.passes.prepare.lift_constants import replace_with_constant

_LAYOUT = {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Concat", "Cast", "Pad", "Resize"}
_FOLDED = _LAYOUT | {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "ReduceL2", "ReduceMean", "ReduceSum"}
_SMALL = 256
_PLAIN_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64}


def fold_constants(model: Model) -> None:
    """Compute what stands, as a layout change or weight normalisation does, between a stored weight and its layer.

    before:  weight --> Transpose --> MatMul
    after:   weight' ---------------> MatMul

    Left alone: large integer tensors, which are compressed already, and any fold that would make the file larger,
    such as a second copy of a tied weight.
    """
    builder, outputs = Builder(model.graph), output_names(model.graph)
    for node in all_nodes(model.graph):
        if standard_op(node) not in _FOLDED or node.outputs[0].name in outputs:
            continue
        inputs = [tensor for tensor in node.inputs if tensor.name]
        if not all(isinstance(tensor, gs.Constant) for tensor in inputs):
            continue
        large = [tensor for tensor in inputs if math.prod(tensor.shape) > _SMALL]
        if not all(map(is_float_constant, large)) or (node.op == "Cast" and node.attrs["to"] not in _PLAIN_TYPES):
            continue
        [values] = NodeRunner(node, model.header)({}).values()
        freed = sum(math.prod(tensor.shape) for tensor in large if _only_split_or_read_once(tensor))
        if values.size <= max(freed, _SMALL):
            name = large[0].name if len(large) == 1 and len(large[0].outputs) == 1 else builder.name()
            replace_with_constant(node, gs.Constant(name, np.asarray(values)))


def _only_split_or_read_once(tensor: gs.Constant) -> bool:
    return len(tensor.outputs) == 1 or all(reader.op == "Slice" for reader in tensor.outputs)
