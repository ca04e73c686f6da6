"""Stock onnxruntime sessions, with its failures turned into ours."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from qcompress.errors import UserError
from qcompress.plan import Array

_FATAL_ONLY = 4


def open_session(
    model: Path | bytes, optimize: bool = True, save_optimized: Path | None = None
) -> ort.InferenceSession:
    """A CPU session. Whatever is measured runs with default graph optimisation."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Sessions here take turns with each other and with torch, and a spinning pool would hold the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if save_optimized:
        options.optimized_model_filepath = str(save_optimized)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def open_user_model(model: Path | bytes, name: str) -> ort.InferenceSession:
    try:
        return open_session(model)
    except Exception as error:  # onnxruntime's exceptions share no base class.
        raise UserError(
            f"onnxruntime cannot load {name}: {runtime_message(error)}. "
            "qcompress needs a model that stock onnxruntime runs; mend it or export it again."
        ) from None


def run_user_model(session: ort.InferenceSession, feed: Mapping[str, Array], name: str) -> list[Any]:
    try:
        return list(session.run(None, dict(feed)))
    except Exception as error:
        shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in feed.items())
        raise UserError(
            f"{name} does not run on the data ({shapes}): {runtime_message(error)}. "
            "Check the data's shapes and values, or try --batch-size 1."
        ) from None


def runtime_message(error: Exception) -> str:
    """onnxruntime's words, without its error codes and C++ source positions."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
    return " ".join(re.sub(r"\S+\.(cc|h):\d+ .*?\)( const)? ", "", text).split()).rstrip(".")
