"""Pruned weights keep their zeros exact."""

import math

import numpy as np

from qcompress.plan import Array
from qcompress.quantizers.codebook import Codebook

PRUNED_SHARE = 0.1


def is_pruned(matrices: Array) -> bool:
    """Dead rows do not count: their scale makes them zero."""
    live = matrices.any(-1).sum() * matrices.shape[-1]
    return bool(np.count_nonzero(matrices) < (1 - PRUNED_SHARE) * live)


def smallest(matrices: Array, share: float, by_row: bool) -> Array:
    """A mask of this share of the weights, and of any other zeros. `by_row` judges each against its row's size."""
    sizes = np.abs(matrices)
    if by_row:
        sizes /= sizes.mean(-1, keepdims=True).clip(np.finfo(np.float32).tiny)
    mask: Array = sizes == 0
    count = min(math.ceil(share * sizes.size), sizes.size - 1)
    mask.flat[np.argpartition(sizes, count, axis=None)[:count]] = True
    return mask


def with_zero(codebook: Codebook, bits: int) -> Codebook:
    """Where no code is spare, the two closest levels become one."""
    levels = codebook.levels
    if 0 not in levels and len(levels) == 1 << bits:
        closest = int(np.diff(levels).argmin())
        levels = np.concatenate([levels[:closest], [levels[closest : closest + 2].sum() // 2], levels[closest + 2 :]])
    return Codebook(codebook.method, np.union1d(levels, [0]))
