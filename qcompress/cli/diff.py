from typing import Any

import click

import qcompress
from qcompress.cli import options
from qcompress.cli.options import GATE_MISSED, PATH


@click.command()
@click.argument("reference", type=PATH)
@click.argument("candidate", type=PATH)
@click.option("--data", type=PATH, required=True, help="Samples to run both files on, with labels for top-1.")
@click.option("--max-drop", type=float, metavar="POINTS", help="Fail if top-1 falls by more.")
@click.option("--min-agreement", type=float, metavar="PERCENT", help="Fail if fewer samples keep their class.")
@click.option("--min-sqnr", type=float, metavar="DB", help="Fail if an output's signal-to-noise ratio is lower.")
@options.data_reading
@options.as_json
def diff(as_json: bool, **arguments: Any) -> None:
    """Compare CANDIDATE with REFERENCE in onnxruntime, and exit with 1 if it misses a gate."""
    from qcompress.cli import render

    with render.progress_display() as progress:
        result = qcompress.diff(**arguments, progress=progress)
    render.show(result, render.diff_rows, as_json)
    if not result:
        raise click.exceptions.Exit(GATE_MISSED)
