"""Which samples calibrate, and which measure the result."""

import numpy as np

from qcompress.data.dataset import Dataset
from qcompress.data.opening import DataSource, open_dataset
from qcompress.data.options import DataOptions
from qcompress.data.signature import Input
from qcompress.errors import UserError

DEFAULT_SAMPLES = 512
HELD_OUT_SHARE = 8
"""One sample in this many measures the result, where the user sets none aside."""

MAX_HELD_OUT = 256


def split_data(
    data: DataSource | None,
    eval_data: DataSource | None,
    inputs: list[Input],
    options: DataOptions,
    *,
    samples: int | None,
    seed: int,
) -> tuple[Dataset | None, Dataset | None]:
    """Calibration samples are drawn across the whole set, and never measure the result."""
    evaluation = None if eval_data is None else open_dataset(eval_data, inputs, options)
    if data is None:
        return None, evaluation
    whole = open_dataset(data, inputs, options, (samples or DEFAULT_SAMPLES) + MAX_HELD_OUT)
    shuffled = whole.subset(np.random.default_rng(seed).permutation(len(whole)))
    held_out = 0 if evaluation or samples or len(whole) < 2 else max(len(whole) // HELD_OUT_SHARE, 1)
    count = min(samples or DEFAULT_SAMPLES, len(whole) - held_out)
    calibration, rest = shuffled.subset(slice(count)), shuffled.subset(slice(count, count + MAX_HELD_OUT))
    _check_varied(calibration)
    return calibration, evaluation or rest or None


def _check_varied(data: Dataset) -> None:
    """Ranges and statistics from constant data would be wrong for any real input."""
    first: dict[str, object] = {}
    for samples in data.batches():
        data.read(samples)  # A wrong shape or type is the plainer fault.
        for name, array in data.source.read(samples).arrays.items():
            if array.size and (array != first.setdefault(name, array.flat[0])).any():
                return
    raise UserError(f"{data.name} is constant: every value is the same. Calibration needs real samples.")
