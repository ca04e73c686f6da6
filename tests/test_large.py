"""Models over 2 GB, with that limit and the size of a layer's parts scaled down."""

import gc
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, kernels, mixed_net, run, save, sqnr

import qcompress
from qcompress.calibrate import streams
from qcompress.model import disk
from qcompress.quantizers import fit


@pytest.fixture
def large(tmp_path, monkeypatch):
    """An embedding, a transposed weight, outliers, and an affine to fold: all that rewrites or patches a weight."""
    monkeypatch.setattr(disk, "LARGE_BYTES", 1 << 20)
    monkeypatch.setattr(fit, "PART_SIZE", 1 << 15)
    net = Net()
    ids = net.input("ids", "N", 5, make=lambda size: net.random.integers(1100, size=size))
    spiky = net.normal(512, 256, scale=0.06)
    spiky[::37, 3] = 1.5
    hidden = net.Tanh(net.MatMul(net.Gather(net.normal(1100, 256, scale=1), ids), net.Transpose(spiky)))
    pooled = net.ReduceMean(hidden, axes=[1], keepdims=0)
    model = net.model(net.Mul(net.Gemm(pooled, net.normal(512, 300), net.normal(300)), 1 + net.normal(300)), opset=12)
    onnx.save(model, tmp_path / "large.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return net, tmp_path / "large.onnx"


@pytest.mark.parametrize(("has_data", "format"), [(False, "packed"), (True, "packed"), (False, "nbits"), (True, "qdq")])
def test_weights_come_from_and_go_to_side_files(large, has_data, format, tmp_path):
    (net, path), feed = large, large[0].data(32)
    before = (tmp_path / "weights").read_bytes()
    summary = qcompress.quantize(path, tmp_path / "o.onnx", data=net.data(300) if has_data else None, format=format)
    sizes = [(tmp_path / name).stat().st_size for name in ("o.onnx", "o.onnx.data")]
    assert sum(sizes) == summary.output_bytes < summary.original_bytes / 4
    assert sizes[0] < sizes[1]
    assert sqnr(run(path, feed)[0], run(tmp_path / "o.onnx", feed)[0]) > 14
    assert (summary.comparison is None, summary.int8_layers is None) == (not has_data, not has_data)
    assert format != "packed" or not {"Range", "Mod", "DequantizeLinear"} & kernels(tmp_path / "o.onnx").keys()
    assert (tmp_path / "weights").read_bytes() == before
    (tmp_path / "again").mkdir()
    qcompress.export(summary.archive, tmp_path / "again/o.onnx", format=format)
    for name in ("o.onnx", "o.onnx.data"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / name).read_bytes()
    gc.collect()
    assert not disk._maps


def test_rounding_in_parts_is_as_good_as_rounding_whole(large, monkeypatch):
    path, data, feed, levels = large[1], large[0].data(300), large[0].data(64), []
    monkeypatch.setattr(disk, "LARGE_BYTES", 1 << 30)
    for size in (1 << 15, 1 << 30):
        monkeypatch.setattr(fit, "PART_SIZE", size)
        levels.append(sqnr(run(path, feed)[0], run(Path(qcompress.quantize(path, data=data).output), feed)[0]))
    assert levels[0] == pytest.approx(levels[1], abs=0.5)


def test_a_side_file_that_is_an_input_or_cut_short_is_refused(large, tmp_path):
    _, path = large
    onnx.save(onnx.load(path), tmp_path / "in.onnx", save_as_external_data=True, location="o.onnx.data")
    with pytest.raises(qcompress.UserError, match="would be overwritten"):
        qcompress.quantize(tmp_path / "in.onnx", tmp_path / "o.onnx")
    (tmp_path / "o.onnx.data").write_bytes((tmp_path / "o.onnx.data").read_bytes()[:1_500_000])
    with pytest.raises(qcompress.UserError, match="cut short"):
        qcompress.quantize(tmp_path / "in.onnx", tmp_path / "p.onnx")


def test_parked_arrays_keep_their_values(tmp_path):
    (tmp_path / "file").write_bytes(b"open")
    held, random = disk.mapped(tmp_path / "file"), np.random.default_rng(0)
    arrays = [random.normal(size=(333, 101)).T, random.integers(9, size=70_001, dtype=np.uint8), random.random(9001)]
    parked = list(map(disk.parked, arrays))
    assert all(np.array_equal(a, b) and not np.shares_memory(a, b) for a, b in zip(arrays, parked, strict=True))
    assert bytes(held) == b"open"


def test_samples_on_disk_give_the_same_bytes(tmp_path, monkeypatch):
    net, output = mixed_net()
    path, options = save(net.model(output), tmp_path), {"data": net.data(64), "samples": 64, "batch_size": 16}
    qcompress.quantize(path, tmp_path / "memory.onnx", act_bits=4, **options)
    stowed = []
    monkeypatch.setattr(streams, "MAX_STREAM_BYTES", 1 << 20)
    monkeypatch.setattr(streams, "stowed", lambda array: stowed.append(array.nbytes) or disk.stowed(array))
    qcompress.quantize(path, tmp_path / "disk.onnx", act_bits=4, **options)
    assert max(stowed) >= disk.BIG_TENSOR_BYTES
    assert (tmp_path / "disk.onnx").read_bytes() == (tmp_path / "memory.onnx").read_bytes()
