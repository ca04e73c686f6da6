"""Generates a model over 2 GB, and measures the time and peak memory of quantizing it."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from qcompress.verify.kernels import open_and_inspect


def generate(folder, width, layers):
    """A stack of residual layers, written one at a time."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "large.onnx.data").open("wb") as file:
        for index in range(layers):
            weight = TensorProto(name=f"w{index}", dims=[width, width], data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "large.onnx.data", "offset": file.tell(), "length": 4 * width**2}.items():
                weight.external_data.add(key=key, value=str(value))
            (random.standard_normal((width, width), np.float32) * np.float32((width * layers) ** -0.5)).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{index}", weight.name], [f"p{index}"]))
            nodes.append(helper.make_node("Tanh", [f"p{index}"], [f"t{index}"]))
            nodes.append(helper.make_node("Add", [f"x{index}", f"t{index}"], [f"x{index + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, ["N", width])] for index in (0, layers)]
    graph = helper.make_graph(nodes, "large", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    onnx.save(model, folder / "large.onnx")
    np.savez(folder / "large.npz", x0=random.standard_normal((288, width), np.float32))


def measured(*arguments):
    """The command's result, its seconds and CPU seconds, and its peak bytes with mapped files counted."""
    command, began = [sys.executable, "-m", "qcompress", *map(str, arguments), "--json"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        result, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    return result, time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It needs about 6 GB.")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--data", action="store_true", help="Calibrate on samples.")
    args = parser.parse_args()
    generate(args.folder, args.width, args.layers)
    options = ["--data", args.folder / "large.npz"] if args.data else []
    summary, seconds, cpu, peak = measured("quantize", args.folder / "large.onnx", *options)
    size = summary["original_bytes"]
    print(f"{size / 1e9:.2f} GB to {summary['output_bytes'] / 1e9:.3f} GB in {seconds:.0f} s ({cpu:.0f} CPU s)")
    print(f"Peak {peak / 1e9:.2f} GB, {peak / size:.2f} of the model")
    print(open_and_inspect(Path(summary["output"]), "cpu")[1])
    compared = measured("diff", args.folder / "large.onnx", summary["output"], "--data", args.folder / "large.npz")[0]
    print("SQNR", compared["comparison"]["sqnr"])


if __name__ == "__main__":
    main()
