"""What every peer's command shares: with_PEER.py MODEL CALIBRATION OUTPUT METHOD [OPTION...]"""

import argparse

import numpy as np
import onnx


def command_line(*methods):
    parser = argparse.ArgumentParser()
    for name in ("model", "calibration", "output"):
        parser.add_argument(name)
    parser.add_argument("method", choices=methods)
    return parser


def feeds(path, batch=1):
    """All of the calibration data, without its labels."""
    arrays = {name: array for name, array in np.load(path).items() if name != "labels"}
    starts = range(0, len(next(iter(arrays.values()))), batch)
    return [{name: array[start : start + batch] for name, array in arrays.items()} for start in starts]


def with_int4(path):
    """The model at opset 21, the first with 4-bit tensors."""
    model = onnx.version_converter.convert_version(onnx.load(path), 21)
    model.ir_version = max(model.ir_version, 10)
    return model


def outer_layers(graph):
    """The first and the last layer, which the 4-bit recipes for CNNs keep at 8 bits."""
    layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    return layers[0], layers[-1]
