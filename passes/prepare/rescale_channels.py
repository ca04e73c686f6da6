import numpy as np

from qcompress.model.bundles import Bundle
from qcompress.model.graph import values_of
from qcompress.model.layers import Layer
from qcompress.passes.builder import Builder
from qcompress.passes.prepare.fold_affine import rescale_outputs
from qcompress.plan import Array


def rescale_channels(builder: Builder, bundle: Bundle, factors: Array) -> None:
    """Multiply each channel of a bundle by its positive factor, and leave the model's outputs as they were.

    before:  Conv(a, bias) ---------------------> Relu --> Conv(b)        x ------------------> MatMul(b)
    after:   Conv(a * factor, bias * factor) --> Relu --> Conv(b / factor)    x --> Mul(factor) --> MatMul(b / factor)

    The second form is for a bundle without makers.
    """
    for maker in bundle.makers:
        rescale_outputs(builder, maker, factors)
    if not bundle.makers:
        [tensor] = bundle.tensors.values()
        scaled = builder.add("Mul", tensor, factors)
        for reader in bundle.readers:
            reader.node.inputs[0] = scaled
    for reader in bundle.readers:
        _divide_columns(reader, factors)


def _divide_columns(layer: Layer, factors: Array) -> None:
    view, weight = layer.view, values_of(layer.weight)
    by_column = np.repeat(factors, view.columns * view.groups // len(factors))
    rescaled = view.matrices(weight) / by_column.reshape(view.groups, 1, -1)
    layer.weight.values = np.ascontiguousarray(view.tensor(rescaled), weight.dtype)
