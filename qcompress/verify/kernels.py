"""Reads onnxruntime's optimised graph, to report what really runs and not what was meant to."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort

from qcompress.verify.session import open_session

INT8_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "MatMulInteger"}


@dataclass(frozen=True)
class Kernels:
    int8_layers: int
    unfolded_decodes: int
    """Nodes that compute a constant again on every call."""


def open_and_inspect(path: Path) -> tuple[ort.InferenceSession, Kernels]:
    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder, "optimized.onnx")
        session = open_session(path, save_optimized=optimized)
        return session, _count(onnx.load(optimized).graph)


def _count(graph: onnx.GraphProto) -> Kernels:
    fixed = {"", *(tensor.name for tensor in graph.initializer)} - {value.name for value in graph.input}
    decodes = [n for n in graph.node if n.op_type in ("Gather", "Cast", "DequantizeLinear") and set(n.input) <= fixed]
    return Kernels(sum(node.op_type in INT8_KERNELS for node in graph.node), len(decodes))
