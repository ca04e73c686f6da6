import numpy as np
import onnx_graphsurgeon as gs
from graphs import run
from hypothesis import given
from hypothesis import strategies as st

from qcompress.passes.builder import Builder
from qcompress.passes.emit.packing import unpacked


def decoder(codes, bits, table, picks=None):
    builder = Builder(gs.Graph(opset=13))
    result = unpacked(builder, codes, bits, table, None if picks is None else builder.constant(picks))
    result.dtype = table.dtype
    builder.graph.outputs = [result]
    model = gs.export_onnx(builder.graph)
    model.ir_version = 7
    return model


@given(st.integers(1, 8), st.tuples(st.integers(1, 9), st.integers(1, 40)), st.booleans())
def test_onnxruntime_unpacks_what_was_packed(bits, shape, by_rows):
    random = np.random.default_rng(bits)
    codes = random.integers(1 << bits, size=shape).astype(np.uint8)
    table = random.integers(-128, 128, 1 << bits).astype(np.int8)
    picks = random.integers(-shape[0], shape[0], 5) if by_rows else None
    [values] = run(decoder(codes, bits, table, picks), {})
    np.testing.assert_array_equal(values, table[codes[picks] if by_rows else codes], strict=True)


@given(st.integers(1, 8))
def test_a_code_takes_exactly_its_bits(bits):
    model = decoder(np.zeros((1000, 800), np.uint8), bits, np.zeros(1 << bits, np.int8))
    assert 0 < model.ByteSize() - 100_000 * bits < 2500
