"""How much an error in each value of an output counts."""

from collections.abc import Iterable

import numpy as np

from qcompress.data.padding import real_rows
from qcompress.plan import Array

_MIN_VALUES_A_CHANNEL = 16
_ORDINARY_SPREAD = 4
_MAX_LIFT = 1e3
_LEAST_DETAIL = 0.01


def output_weights(output: Array, mask: Array | None) -> Array:
    """Weights for which `sum((error * weights)^2)` is the relative noise power.

    Padding counts for nothing, and channels far smaller than the rest, as scores are beside pixel boxes, are lifted.
    """
    sizes = np.abs(np.nan_to_num(output.astype(np.float64), posinf=0, neginf=0))
    weights = (sizes < 1e30).astype(np.float64)  # Masks use the largest float in place of infinity.
    if (real := real_rows(mask, output.shape)) is not None:
        weights *= real[..., None]
    for axis in {1, output.ndim - 1} if output.ndim > 1 else ():
        if output.size >= _MIN_VALUES_A_CHANNEL * output.shape[axis]:
            power = np.square(sizes * weights).mean(tuple(set(range(output.ndim)) - {axis}), keepdims=True)
            weights *= (np.sqrt(power.mean() / (power + 1e-60)) / _ORDINARY_SPREAD).clip(1, _MAX_LIFT)
    power = min(np.square(sizes * weights).sum(), _detail_power(output, weights))
    return np.asarray(weights / max(np.sqrt(power), 1e-12), np.float32)


def relative_noise(expected: Iterable[object], actual: Iterable[Array], mask: Array | None, most: float) -> float:
    """Summed over a model's float outputs, each counting for at most `most`."""
    total = 0.0
    for before, after in zip(expected, actual, strict=True):
        if isinstance(before, np.ndarray) and before.dtype.kind == "f" and before.size and before.shape == after.shape:
            with np.errstate(invalid="ignore", over="ignore"):
                total += min(np.nansum(np.square((after - before) * output_weights(before, mask))), most)
    return float(total)


def _detail_power(output: Array, weights: Array) -> float:
    """Errors compete with what varies: not with a picture's smooth areas, nor with an offset that all scores share."""
    values = np.nan_to_num(output * weights, posinf=0, neginf=0)
    if output.ndim == 2 and output.shape[1] > 2:
        detail = np.square(values - values.mean(1, keepdims=True)).sum()
    elif output.ndim == 4 and min(output.shape[1], output.shape[3]) <= 4 and output.shape[2] >= _MIN_VALUES_A_CHANNEL:
        detail = np.square(np.diff(values, axis=2)).sum() / 2
    else:
        return np.inf
    return float(max(detail, np.square(values).sum() * _LEAST_DETAIL))
