"""`diff`: compare two ONNX files on data, and gate the result."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

from msgspec import Struct

from qcompress.data.opening import DataSource, open_dataset
from qcompress.data.options import DataArguments, DataOptions
from qcompress.data.signature import model_inputs
from qcompress.errors import UserError, listed
from qcompress.files import PathLike
from qcompress.model.load import read_model
from qcompress.progress import Progress, silent
from qcompress.verify.compare import Comparison, NamedSession, compare
from qcompress.verify.session import open_user_model

_DROP_NEEDS = (
    "--max-drop needs class scores as the first output, and each sample's class index: "
    "a 'labels' array, a 'label' column, a labels.csv, or a folder for every class"
)


class Gate(Struct, frozen=True):
    name: str
    limit: float
    measured: float
    passed: bool


class Diff(Struct, frozen=True):
    """True if the candidate passed."""

    reference: str
    candidate: str
    reference_bytes: int
    candidate_bytes: int
    comparison: Comparison
    gates: tuple[Gate, ...]
    passed: bool

    def __bool__(self) -> bool:
        return self.passed


def diff(
    reference: PathLike,
    candidate: PathLike,
    *,
    data: DataSource,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    min_sqnr: float | None = None,
    progress: Progress = silent,
    **reading: Unpack[DataArguments],
) -> Diff:
    """Run both files over `data`. A missed gate, a new NaN or a changed shape makes the result false."""
    if not all(math.isfinite(limit) for limit in (max_drop, min_agreement, min_sqnr) if limit is not None):
        raise UserError("A gate's limit is NaN or infinity. Give a number.")
    files = [read_model(Path(path)) for path in (reference, candidate)]
    before, after = (NamedSession(file.name, open_user_model(file.loadable, file.name)) for file in files)
    if missing := [name for name in before.output_names if name not in after.output_names]:
        raise UserError(
            f"{after.name} lacks the output {listed(missing)} (it has {listed(after.output_names)}). "
            "Compare two versions of one model."
        )
    dataset = open_dataset(data, model_inputs(files[0].proto), DataOptions.of(**reading))
    comparison = compare(before, after, dataset, progress)
    broken = bool(comparison.not_finite or comparison.reshaped)
    gates = () if broken else tuple(_gates(comparison, max_drop, min_agreement, min_sqnr))
    passed = not broken and all(gate.passed for gate in gates)
    return Diff(before.name, after.name, files[0].size, files[1].size, comparison, gates, passed)


def _gates(
    comparison: Comparison, max_drop: float | None, min_agreement: float | None, min_sqnr: float | None
) -> Iterator[Gate]:
    if max_drop is not None:
        drop = _needed(comparison.drop, _DROP_NEEDS)
        yield Gate("max-drop", max_drop, drop, drop <= max_drop)
    if min_agreement is not None:
        agreement = _needed(comparison.agreement, "--min-agreement needs class scores as the first output")
        yield Gate("min-agreement", min_agreement, agreement, agreement >= min_agreement)
    if min_sqnr is not None:
        worst = _needed(min(comparison.sqnr.values(), default=None), "--min-sqnr needs a numeric output")
        yield Gate("min-sqnr", min_sqnr, worst, worst >= min_sqnr)


def _needed(figure: float | None, need: str) -> float:
    if figure is None:
        raise UserError(f"{need}. Supply that, or choose another gate.")
    return figure
