"""Which samples calibrate, and which measure the result."""

import numpy as np

from qcompress.data.dataset import Dataset, check_varied

DEFAULT_SAMPLES = 512
HELD_OUT_SHARE = 8
"""One sample in this many measures the result, where the user sets none aside."""

MAX_HELD_OUT = 512


def split_data(
    data: Dataset | None = None, eval_data: Dataset | None = None, *, samples: int | None, seed: int
) -> tuple[Dataset | None, Dataset | None]:
    """Calibration samples are drawn across the whole set, and never measure the result."""
    if data is None:
        return None, eval_data
    shuffled = data.subset(np.random.default_rng(seed).permutation(len(data)))
    held_out = 0 if eval_data or len(data) < 2 else max(len(data) // HELD_OUT_SHARE, 1)
    count = min(samples or DEFAULT_SAMPLES, len(data) - (0 if samples else held_out))
    calibration, rest = shuffled.subset(slice(count)), shuffled.subset(slice(count, count + MAX_HELD_OUT))
    check_varied(calibration)
    return calibration, eval_data or rest or None
