"""Results and progress, for people or for programs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import click
import msgspec
import rich.progress
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from qcompress.errors import listed, printable
from qcompress.progress import Progress

if TYPE_CHECKING:
    from qcompress.verbs.diff import Diff
    from qcompress.verbs.export import Exported
    from qcompress.verify.compare import Comparison
    from qcompress.verify.summary import Summary

Result = TypeVar("Result")
Row = tuple[str, str]

_COLOURS = {"Passed": "green", "Failed": "red", "Differs": "red", "Note": "yellow"}
_LOG_LINES = 4
_OUTPUTS_SHOWN = 4


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Bars on a terminal; in a log, a few plain lines a stage."""
    console = Console(stderr=True)
    tasks: dict[str, rich.progress.TaskID] = {}
    logged: dict[str, int] = {}
    bars = rich.progress.Progress(console=console, transient=True, disable=not console.is_interactive)

    def draw(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    def log(stage: str, done: int, total: int) -> None:
        if logged.get(stage) != (part := _LOG_LINES * done // max(total, 1)):
            logged[stage] = part
            click.echo(f"{stage}: {done}/{total}", err=True)

    with bars:
        yield draw if console.is_interactive else log


def show(result: Result, rows: Callable[[Result], Iterable[Row]], as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(result)))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows(result):
        table.add_row(Text(label, _COLOURS.get(label, "")), Text(printable(value)))
    console = Console()
    if console.is_terminal:
        console.print(table)
    else:
        for label, value in rows(result):
            click.echo(f"{label:<11}{printable(value)}")


def summary_rows(summary: "Summary") -> Iterator[Row]:
    yield "Wrote", f"{summary.output}, and the archive {summary.archive} ({decimal(summary.archive_bytes)})"
    yield "Size", _sizes(summary.original_bytes, summary.output_bytes)
    widths = Counter(layer.bits for layer in summary.layers if layer.bits)
    spread = ", ".join(f"{count} at {bits}" for bits, count in sorted(widths.items()))
    yield "Layers", f"{summary.average_bits:.2f} bits a weight ({spread}); {summary.int8_layers} on int8 kernels"
    if summary.original_ms and summary.output_ms:
        ratio = _ratio(summary.original_ms, summary.output_ms, "faster", "slower")
        yield "Latency", f"{summary.original_ms:.3g} ms -> {summary.output_ms:.3g} ms a sample, {ratio}"
    if summary.comparison:
        yield from _comparison_rows(summary.comparison)
    by_reason = defaultdict(list)
    for left in summary.left_in_float:
        by_reason[left.part, left.reason].append(left.name)
    for (part, reason), names in by_reason.items():
        yield "In float", f"the {part} of {listed(names, 3)}: {reason}"
    for note in summary.notes:
        yield "Note", note


def export_rows(exported: "Exported") -> Iterator[Row]:
    yield "Wrote", f"{exported.output} ({decimal(exported.output_bytes)})"


def diff_rows(result: "Diff") -> Iterator[Row]:
    yield "Size", _sizes(result.reference_bytes, result.candidate_bytes)
    yield from _comparison_rows(result.comparison)
    for gate in result.gates:
        yield "Passed" if gate.passed else "Failed", f"--{gate.name} {gate.limit:g}: measured {gate.measured:.4g}"


def _comparison_rows(comparison: "Comparison") -> Iterator[Row]:
    yield "Samples", f"{comparison.samples} compared"
    if comparison.drop is not None:
        before, after = comparison.reference_top1, comparison.candidate_top1
        yield "Top-1", f"{before:.2f}% -> {after:.2f}%, a drop of {comparison.drop:.2f} points"
    if comparison.agreement is not None:
        yield "Agreement", f"{comparison.agreement:.2f}%"
    for name, decibels in sorted(comparison.sqnr.items(), key=lambda item: item[1])[:_OUTPUTS_SHOWN]:
        yield "SQNR", f"{decibels:.1f} dB at {name!r}"
    if comparison.not_finite:
        yield "Failed", f"NaN or infinity appears in {listed(comparison.not_finite)}"
    if comparison.reshaped:
        yield "Differs", f"the shape or type of {listed(comparison.reshaped)} is not always the same"


def _sizes(before: int, after: int) -> str:
    return f"{decimal(before)} -> {decimal(after)}, {_ratio(before, after, 'smaller', 'larger')}"


def _ratio(before: float, after: float, better: str, worse: str) -> str:
    return f"{before / after:.2f}x {better}" if before >= after else f"{after / before:.2f}x {worse}"
