"""Runs two models over the same data and measures how far they part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnxruntime as ort
from msgspec import Struct

from qcompress.data.dataset import Batch, Dataset
from qcompress.data.padding import real_rows, token_mask
from qcompress.errors import UserError
from qcompress.plan import Array
from qcompress.progress import Progress, track
from qcompress.verify.session import run_user_model

MAX_SQNR = 200.0
"""What identical outputs report, as JSON has no infinity."""


class Comparison(Struct, frozen=True):
    """Percentages and decibels. A figure is None where the outputs or the labels do not allow it."""

    samples: int
    sqnr: dict[str, float]
    """For each numeric output."""
    agreement: float | None
    reference_top1: float | None
    candidate_top1: float | None
    drop: float | None
    not_finite: tuple[str, ...]
    """The outputs that hold NaN or infinity where the reference does not."""
    reshaped: tuple[str, ...]
    """The outputs whose shape or type differs on some batch. Those batches count toward no figure."""


@dataclass(frozen=True)
class NamedSession:
    name: str
    session: ort.InferenceSession

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.session.get_outputs()]

    def run(self, feed: dict[str, Array]) -> dict[str, object]:
        return dict(zip(self.output_names, run_user_model(self.session, feed, self.name), strict=True))


@dataclass
class _Tally:
    signal: dict[str, float] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    not_finite: set[str] = field(default_factory=set)
    reshaped: set[str] = field(default_factory=set)

    def add(self, name: str, expected: Array, actual: object, mask: Array | None) -> None:
        if not isinstance(actual, np.ndarray) or (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            self.reshaped.add(name)
        elif expected.dtype.kind in "fiub":
            finite = np.isfinite(expected)
            if not np.isfinite(actual[finite]).all():
                self.not_finite.add(name)
                finite &= np.isfinite(actual)
            if (real := real_rows(mask, expected.shape)) is not None:
                finite &= real[..., None]
            wanted = expected[finite].astype(np.float64)
            self.signal[name] = self.signal.get(name, 0) + float(np.square(wanted).sum())
            self.noise[name] = self.noise.get(name, 0) + float(np.square(wanted - actual[finite]).sum())

    def sqnr(self) -> dict[str, float]:
        return {name: _decibels(self.signal[name], noise) for name, noise in self.noise.items()}


def _decibels(signal: float, noise: float) -> float:
    if not signal or not noise:
        return -MAX_SQNR if noise else MAX_SQNR
    return min(10 * math.log10(signal / noise), MAX_SQNR)


def compare(reference: NamedSession, candidate: NamedSession, data: Dataset, progress: Progress) -> Comparison:
    tally, choices = _Tally(), []
    for samples in track(progress, "Comparing", data.batches()):
        batch = data.read(samples)
        fed, mask = data.batch_size if data.fixed_batch else batch.count, token_mask(batch.feed)
        expected, actual = (_first(model.run(batch.feed), batch.count, fed) for model in (reference, candidate))
        for name, value in expected.items():
            if isinstance(value, np.ndarray):
                tally.add(name, value, actual[name], None if mask is None else mask[: batch.count])
        first = next(iter(expected))
        classes = [_classes(outputs[first], batch.count) for outputs in (expected, actual)]
        choices.append([*classes, None if classes[0] is None else _class_labels(data, batch, expected[first])])
    wanted, given, labels = map(_joined, zip(*choices, strict=True))
    agreement = before = after = drop = None
    if wanted is not None and given is not None:
        agreement = _percent(wanted == given)
        if labels is not None:
            before, after = _percent(wanted == labels), _percent(given == labels)
            drop = 100 * int((wanted == labels).sum() - (given == labels).sum()) / len(labels)
    not_finite, reshaped = tuple(sorted(tally.not_finite)), tuple(sorted(tally.reshaped))
    return Comparison(len(data), tally.sqnr(), agreement, before, after, drop, not_finite, reshaped)


def _joined(parts: Sequence[Array | None]) -> Array | None:
    present = [part for part in parts if part is not None]
    return np.concatenate(present) if len(present) == len(parts) else None


def _percent(hits: Array) -> float:
    return 100 * int(hits.sum()) / len(hits)


def _first(outputs: dict[str, object], count: int, fed: int) -> dict[str, object]:
    """Without the repeats that filled a fixed-size batch."""
    return {k: v[:count] if isinstance(v, np.ndarray) and v.shape[:1] == (fed,) else v for k, v in outputs.items()}


def _classes(output: object, count: int) -> Array | None:
    """One class a sample, from a row of scores or from an integer."""
    if not isinstance(output, np.ndarray) or output.shape[:1] != (count,) or not output.size:
        return None
    rows = output.reshape(count, -1)
    if output.dtype.kind in "iu" and rows.shape[1] == 1:
        return rows[:, 0]
    # `[N, boxes, 1]` is a detector's scores, not classes.
    is_one_row = rows.shape[1] == output.shape[1 if output.ndim == 4 else -1]
    return rows.argmax(1) if output.dtype.kind == "f" and rows.shape[1] > 1 and is_one_row else None


def _class_labels(data: Dataset, batch: Batch, output: object) -> Array | None:
    labels = batch.labels
    classes = output[0].size if isinstance(output, np.ndarray) and output.dtype.kind == "f" else math.inf
    # Folders for only some of the classes say nothing of which those are.
    if labels is None or labels.dtype.kind not in "iuf" or data.source.classes not in (None, classes):
        return None
    if labels.size != batch.count:
        is_one_hot = labels.shape == (batch.count, classes) and ((labels != 0).sum(1) == 1).all()
        return labels.argmax(1) if is_one_hot else None
    if (wrong := labels[(labels < 0) | (labels >= classes) | (labels != np.round(labels))]).size:
        raise UserError(
            f"{data.name} has the label {wrong[0]}, but the model has {classes} classes. "
            "Give class indices that start at 0, or no labels."
        )
    return labels.ravel()
