"""onnxruntime and onnxruntime-gpu write the same files, so an install must ask for exactly one. Extras can only add."""

import os
import tomllib
from pathlib import Path

from setuptools import setup

groups = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text("utf-8"))["dependency-groups"]
runtime = os.environ.get("QCOMPRESS_RUNTIME", "").lower() or "cpu"
if runtime not in ("cpu", "cuda"):
    raise SystemExit(f"QCOMPRESS_RUNTIME cannot be {runtime!r}. Give cpu or cuda.")
setup(install_requires=groups["base"] + groups[runtime])
