"""Times qcompress itself, in float passes: the time that onnxruntime takes for the calibration samples."""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from processes import cost
from scoring import BATCH, inputs_of, session

COMMAND = [sys.executable, "-m", "qcompress"]


def float_pass(model, arrays):
    runner, count, times = session(model), len(next(iter(arrays.values()))), []
    for _ in range(2):
        began = time.perf_counter()
        for start in range(0, count, BATCH):
            runner.run(None, inputs_of(arrays, slice(start, start + BATCH)))
        times.append(time.perf_counter() - began)
    return min(times)


def conv_stack(layers, path):
    random, names = np.random.default_rng(0), [f"x{index}" for index in range(layers + 1)]
    weights = [numpy_helper.from_array(random.normal(0, 0.06, (64, 64, 3, 3)).astype("f"), f"{n}w") for n in names[1:]]
    nodes = []
    for before, after in pairwise(names):
        nodes.append(helper.make_node("Conv", [before, f"{after}w"], [f"{after}c"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"{after}c"], [after]))
    ends = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", 64, 12, 12])] for n in (names[0], names[-1])]
    graph = helper.make_graph(nodes, "stack", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), path)
    np.savez(path.with_suffix(".npz"), x0=random.normal(size=(64, 64, 12, 12)).astype("f"))
    return path, "--data", path.with_suffix(".npz")


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--scaling", is_flag=True, help="Also take ten times the samples, and ten times the layers.")
def main(folder, scaling):
    model, data, arrays = folder / "model.onnx", folder / "calib.npz", dict(np.load(folder / "calib.npz"))
    unit, count = float_pass(model, arrays), len(next(iter(arrays.values())))
    print(f"A float pass over {count} samples: {unit:.2f} s")

    def report(title, *arguments):
        taken = cost([*COMMAND, *map(str, arguments)])
        print(f"{title}: {taken.seconds:.2f} s, {taken.seconds / unit:.1f} passes, {taken.peak_gb:.2f} GB", flush=True)

    with tempfile.TemporaryDirectory() as work:
        output = Path(work, "o.onnx")
        report("--help", "--help")
        report("quantize --method wq, no data", "quantize", model, "--method", "wq", "-o", output)
        report("quantize", "quantize", model, "--data", data, "-o", output)
        report("export", "export", output.with_suffix(".qcz"), "-o", output)
        report("inspect", "inspect", output)
        if scaling:
            np.savez(more := Path(work, "more.npz"), **{name: np.concatenate([a] * 10) for name, a in arrays.items()})
            report("Ten times the samples", "quantize", model, "--data", more, "--samples", 10 * count, "-o", output)
            for layers in (10, 100):
                report(f"{layers} Conv layers", "quantize", *conv_stack(layers, Path(work, "stack.onnx")), "-o", output)


if __name__ == "__main__":
    main()
