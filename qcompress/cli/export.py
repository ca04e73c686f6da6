from typing import Any

import click

import qcompress
from qcompress.cli import options
from qcompress.cli.options import PATH


@click.command()
@click.argument("source", type=PATH)
@click.option("-o", "--output", type=PATH, help="The ONNX file to write.  [default: SOURCE's name, with .onnx]")
@options.file_format("packed", "packed")
@options.widths
@click.option("--avg-bits", type=float, metavar="X", help="Or the best widths with at most this average over weights.")
@options.pytorch
@options.as_json
def export(as_json: bool, **arguments: Any) -> None:
    """Write the ONNX file of SOURCE, a .qcz archive or a PyTorch model."""
    from qcompress.cli import render
    from qcompress.reports.rows import export_parts

    render.show(qcompress.export(**arguments), export_parts, as_json)
