"""Times `qcompress diff` beside the two files' own inference, and shows its memory with a tenth of the samples."""

import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from compare import timed
from scoring import BATCH, inputs_of, session

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def inference_seconds(path, arrays):
    """Without loading the model or the data."""
    model, count = session(path), len(next(iter(arrays.values())))
    start = time.perf_counter()
    for row in range(0, count, BATCH):
        model.run(None, inputs_of(arrays, slice(row, row + BATCH)))
    return time.perf_counter() - start


@click.command(help=__doc__)
@click.argument("reference", type=FILE)
@click.argument("candidate", type=FILE)
@click.argument("data", type=FILE)
def main(reference, candidate, data):
    arrays = dict(np.load(data))
    own = sum(inference_seconds(path, arrays) for path in (reference, candidate))
    command = [sys.executable, "-m", "qcompress", "diff", reference, candidate, "--min-sqnr", "0", "--data"]
    seconds, memory = timed([*command, data])
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(fewer := Path(scratch, "fewer.npz"), **{name: a[: len(a) // 10] for name, a in arrays.items()})
        _, less_memory = timed([*command, fewer])
    click.echo(
        f"| {reference.parent.name} | {own:.1f} | {seconds:.1f} | {1000 * less_memory:.0f} | {1000 * memory:.0f} |"
    )


if __name__ == "__main__":
    main()
