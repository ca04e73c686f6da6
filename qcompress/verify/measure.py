"""Loads a file that `quantize` has just written, and measures it against the original."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from qcompress.data.dataset import Dataset, Feed
from qcompress.progress import Progress
from qcompress.verify.compare import Comparison, NamedSession, compare
from qcompress.verify.kernels import Kernels, open_and_inspect
from qcompress.verify.timing import best_latencies


@dataclass(frozen=True)
class Measured:
    kernels: Kernels
    original_ms: float | None
    output_ms: float | None
    comparison: Comparison | None


def check_standard(path: Path, original: Path | bytes) -> None:
    """onnxruntime takes some models that onnx's checker does not, such as one without output shapes."""
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError:
        try:
            onnx.checker.check_model(original)
        except onnx.checker.ValidationError:
            return
        raise


def measure(
    original: NamedSession, path: Path, data: Dataset | None, timed_feed: Feed | None, progress: Progress
) -> Measured:
    session, kernels = open_and_inspect(path)
    comparison = compare(original, NamedSession("The compressed model", session), data, progress) if data else None
    before, after = (None, None) if timed_feed is None else best_latencies([original.session, session], timed_feed)
    return Measured(kernels, before, after, comparison)
