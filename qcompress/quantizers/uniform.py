"""Evenly spaced levels."""

import numpy as np

from qcompress.quantizers.codebook import Codebook


def uniform_codebooks(bits: int, limit: int) -> list[Codebook]:
    """The symmetric grid, which has no zero and spans twice the integers, and the two's-complement grid."""
    count = 1 << bits
    symmetric = [np.arange(1 - count, count, 2)] if count - 1 <= limit else []
    with_zero = [np.arange(-count // 2, count // 2)] if bits > 1 else []
    return [Codebook("uniform", levels[np.abs(levels) <= limit]) for levels in symmetric + with_zero]
