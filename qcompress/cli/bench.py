from typing import Any

import click

import qcompress
from qcompress.cli import options
from qcompress.cli.options import PATH


@click.command()
@click.argument("files", type=PATH, nargs=-1, required=True)
@click.option("--data", type=PATH, help="Its first samples are the input.  [default: made-up values]")
@options.widths
@click.option("--threads", type=int, metavar="N", help="[default: onnxruntime's, one a core]")
@click.option("--seconds", type=float, default=1, metavar="S", help="How long each file runs.  [default: 1]")
@options.provider
@options.data_reading
@options.as_json
def bench(files: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Time FILES in turns: latency, throughput, load time and peak memory, with ratios to the first.

    The input is one sample, or --batch-size of them.
    """
    from qcompress.cli import render
    from qcompress.reports.rows import bench_parts

    with render.progress_display() as progress:
        result = qcompress.bench(*files, **arguments, progress=progress)
    render.show(result, bench_parts, as_json)
