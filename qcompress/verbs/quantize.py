"""`quantize`: load, prepare, plan, emit, verify."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from qcompress.choices import ActBits, Format, Method, Preprocess, Rounding
from qcompress.config import checked, read_config, settle_layers
from qcompress.data.dataset import Dataset, DataSource, check_varied, open_dataset
from qcompress.data.signature import made_up_feed, model_inputs
from qcompress.errors import UserError
from qcompress.files import PathLike, check_outputs, staged
from qcompress.model.archive import archive_bytes, make_archive
from qcompress.model.graph import import_model
from qcompress.model.layers import check_finite, find_layers
from qcompress.model.load import normalized, read_model
from qcompress.passes.emit import emit
from qcompress.passes.prepare import prepare
from qcompress.progress import Progress, silent
from qcompress.settings import Config, Rule, Settings
from qcompress.verify.compare import NamedSession, compare
from qcompress.verify.kernels import open_and_inspect
from qcompress.verify.session import open_user_model
from qcompress.verify.summary import Summary, average_bits, left_in_float, summarize_layers
from qcompress.verify.timing import best_latencies
