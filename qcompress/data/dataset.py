"""Arrays checked against a model's inputs, and cut into the batches that it takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, get_args

import numpy as np

from qcompress.choices import Preprocess, check_choice, check_count
from qcompress.data.preprocess import preprocessed
from qcompress.data.signature import Input
from qcompress.errors import UserError, listed
from qcompress.files import PathLike
from qcompress.plan import Array

Feed = dict[str, Array]
DataSource = PathLike | Mapping[str, Array]

_BATCH_BYTES = 4 << 20
_MAX_BATCH = 64


@dataclass(frozen=True)
class Dataset:
    name: str
    arrays: dict[Input, Array]
    labels: Array | None
    preprocess: Preprocess | None
    indices: Array
    """The samples in use."""
    batch_size: int

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def required_batch(self) -> int | None:
        """The only batch size that the model takes, if it has one."""
        for spec, array in self.arrays.items():
            if _holds_whole_feeds(spec, array):
                return 1
            if spec.shape and isinstance(spec.shape[0], int):
                return spec.shape[0]
        return None

    def subset(self, positions: Array | slice) -> Self:
        return replace(self, indices=self.indices[positions])

    def batches(self) -> list[Array]:
        """Each batch's samples."""
        return [self.indices[start : start + self.batch_size] for start in range(0, len(self), self.batch_size)]

    def feed(self, samples: Array) -> Feed:
        """A short last batch repeats samples, where the model's batch size is fixed."""
        samples = np.resize(samples, self.required_batch or len(samples))
        return {spec.name: self._values(spec, array, samples) for spec, array in self.arrays.items()}

    def feeds(self) -> Iterator[Feed]:
        return map(self.feed, self.batches())

    def _values(self, spec: Input, array: Array, samples: Array) -> Array:
        values = array[samples[0]] if _holds_whole_feeds(spec, array) else array[samples]
        if self.preprocess and spec.dtype.kind == "f" and _is_pixels(array):
            values = preprocessed(values, self.preprocess, f"{self.name}: {spec.name!r}")
        return np.asarray(values, spec.dtype)


def _holds_whole_feeds(spec: Input, array: Array) -> bool:
    return spec.shape is not None and array.ndim == len(spec.shape) + 1


def _is_pixels(array: Array) -> bool:
    return array.dtype.kind in "iu" or array.ndim >= 3


def open_dataset(
    source: DataSource, inputs: list[Input], preprocess: Preprocess | None, batch_size: int | None
) -> Dataset:
    check_choice("preprocess", preprocess, (None, *get_args(Preprocess)))
    check_count("batch_size", batch_size, 1)
    name = "The data" if isinstance(source, Mapping) else str(source)
    stored = {key: np.asarray(a) for key, a in source.items()} if isinstance(source, Mapping) else _read(Path(source))
    if missing := [spec.name for spec in inputs if spec.name not in stored and not spec.optional]:
        raise UserError(
            f"{name} has no array for the model's input {listed(missing)} (it has {listed(stored)}). "
            "Name each array after its input, as in numpy.savez(path, **{name: samples})."
        )
    arrays = {spec: stored[spec.name] for spec in inputs if spec.name in stored}
    for spec, array in arrays.items():
        _check_shape(spec, array, f"{name}: {spec.name!r}")
        _check_values(spec, array, preprocess, f"{name}: {spec.name!r}")
    labels = next((array for key, array in stored.items() if key.lower() == "labels"), None)
    counts = {spec.name: len(array) for spec, array in arrays.items()}
    counts |= {} if labels is None else {"labels": len(np.atleast_1d(labels))}
    if len(set(counts.values())) != 1:
        raise UserError(f"{name}: the arrays hold different numbers of samples, {counts}. Put samples on axis 0.")
    count = max(counts.values())
    sample_bytes = sum(array.size * spec.dtype.itemsize for spec, array in arrays.items()) // count
    dataset = Dataset(name, arrays, labels, preprocess, np.arange(count), 1)
    default = min(max(_BATCH_BYTES // max(sample_bytes, 1), 1), _MAX_BATCH)
    return replace(dataset, batch_size=dataset.required_batch or batch_size or default)


def _read(path: Path) -> dict[str, Array]:
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give an .npz file.") from None
    except Exception as error:  # zipfile, zlib and numpy each have their own.
        raise UserError(f"{path} is not an .npz file of plain arrays ({error}). Write it with numpy.savez.") from None


def _check_shape(spec: Input, array: Array, where: str) -> None:
    skip = 0 if _holds_whole_feeds(spec, array) else 1
    if array.ndim and spec.fits(array.shape[1:], skip):
        if not array.size:
            raise UserError(f"{where} holds no samples. Save at least one; a hundred or more calibrate well.")
        return
    advice = "Put samples on axis 0, each in the shape that the model takes."
    if array.ndim == 4 and spec.fits(array.transpose(0, 3, 1, 2).shape[1:], 1):
        advice = "It looks like NHWC; save array.transpose(0, 3, 1, 2)."
    elif array.ndim == 4 and spec.fits(array.transpose(0, 2, 3, 1).shape[1:], 1):
        advice = "It looks like NCHW; save array.transpose(0, 2, 3, 1)."
    raise UserError(f"{where} has shape {list(array.shape)}, but the model takes {spec.describe()}. {advice}")


def _check_values(spec: Input, array: Array, preprocess: Preprocess | None, where: str) -> None:
    found, wanted = array.dtype.kind, spec.dtype.kind
    if wanted == "f" and found in "iu":
        if not preprocess:
            raise UserError(
                f"{where} is {array.dtype}, but the model takes {spec.dtype}. Say which range it was trained on: "
                "--preprocess unit (0..1), imagenet (0..1, then ImageNet's mean and std) or raw (as stored)."
            )
    elif wanted in "iu" and found in "iub":
        if not np.iinfo(spec.dtype).min <= int(array.min()) <= int(array.max()) <= np.iinfo(spec.dtype).max:
            raise UserError(f"{where} holds values that the model's {spec.dtype} cannot. Check the data.")
    elif found != wanted and (found, wanted) != ("U", "O"):
        raise UserError(f"{where} is {array.dtype}, but the model takes {spec.dtype}. Save it as that type.")
    if found != "f":
        return
    peaks = array.max(axis=tuple(range(1, array.ndim)))
    # Minus infinity is how an additive mask is written.
    if not (peaks <= np.finfo(spec.dtype).max).all():
        sample = int(np.argmin(peaks <= np.finfo(spec.dtype).max))
        raise UserError(f"{where} holds NaN or infinity in sample {sample}. Remove or mend that sample.")
    if preprocess in ("unit", "imagenet") and _is_pixels(array) and not (array.min() >= 0 and peaks.max() > 1):
        raise UserError(f"{where} is not pixels from 0 to 255, so it looks scaled already. Leave out --preprocess.")


def check_varied(dataset: Dataset) -> None:
    """Ranges and statistics from constant data would be wrong for any real input."""
    if all(array.dtype.kind != "U" and array.min() == array.max() for array in dataset.arrays.values()):
        raise UserError(f"{dataset.name} is constant: every value is the same. Calibration needs real samples.")
