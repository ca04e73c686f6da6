"""Packs codes at exactly their width, and builds the standard nodes that unpack them.

Codes are grouped into words: the fewest codes that fill a byte, the first in the lowest bits. A word's low byte goes
into one plane. Its other bits, where the width does not divide 8, are themselves codes, packed the same way.
Unpacking is one Gather from a table with a row for every word, which onnxruntime folds as it loads the model.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from qcompress.passes.builder import Builder
from qcompress.plan import Array


def unpacked(builder: Builder, codes: Array, bits: int, table: Array) -> gs.Tensor:
    """A tensor equal to `table[codes]`, stored at `bits` a code."""
    per_word = -(-8 // bits)
    digits = np.pad(codes.ravel(), (0, -codes.size % per_word)).reshape(-1, per_word)
    words = sum(digits[:, place].astype(np.uint16) << (bits * place) for place in range(per_word))
    assert isinstance(words, np.ndarray)
    index = builder.add("Cast", words.astype(np.uint8), to=TensorProto.INT32)
    if high_bits := bits * per_word - 8:
        high = unpacked(builder, words >> 8, high_bits, np.arange(1 << high_bits, dtype=np.int32) << 8)
        index = builder.add("Add", index, high)
    full_table = np.pad(table, (0, (1 << bits) - len(table)))
    word_digits = builder.once(("digits", bits), lambda: _word_digits(builder, bits, per_word))
    rows = builder.once(
        ("rows", bits, table.dtype.str, table.tobytes()), lambda: builder.add("Gather", full_table, word_digits)
    )
    values = builder.add("Gather", rows, index)
    if digits.size > codes.size:
        flat = builder.add("Reshape", values, np.array([-1], np.int64))
        values = builder.add("Slice", flat, np.array([0], np.int64), np.array([codes.size], np.int64))
    return builder.add("Reshape", values, np.array(codes.shape, np.int64))


def _word_digits(builder: Builder, bits: int, per_word: int) -> gs.Tensor:
    """`[words, per_word]`: the codes of every possible word. It is computed, as storing it could take 128 kB."""
    words = builder.add("Range", *(np.array(value, np.int32) for value in (0, 1 << (bits * per_word), 1)))
    column = builder.add("Reshape", words, np.array([-1, 1], np.int64))
    shifted = builder.add("Div", column, (1 << bits * np.arange(per_word)).astype(np.int32))
    return builder.add("Mod", shifted, np.array(1 << bits, np.int32))
