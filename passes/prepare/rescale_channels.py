import numpy as np

from qcompress.model.bundles import Bundle
from qcompress.model.graph import values_of
from qcompress.passes.builder import Builder
from qcompress.passes.prepare.fold_affine import rescale_outputs
from qcompress.plan import Array


def rescale_channels(builder: Builder, bundle: Bundle, factors: Array) -> None:
    """Multiply each channel of a bundle by its positive factor, and leave the model's outputs as they were.

    before:  Conv(a, bias) ---------------------> Relu --> Conv(b)
    after:   Conv(a * factor, bias * factor) --> Relu --> Conv(b / factor)
    """
    for maker in bundle.makers:
        rescale_outputs(builder, maker, factors)
    for reader in bundle.readers:
        view, weight = reader.view, values_of(reader.weight)
        by_column = np.repeat(factors, view.size // view.rows * view.groups // len(factors))
        rescaled = view.matrices(weight) / by_column.reshape(view.groups, 1, -1)
        reader.weight.values = np.ascontiguousarray(view.tensor(rescaled), weight.dtype)
