"""Compares the ways to choose widths, at one average."""

import tempfile
import time
from pathlib import Path

import click
from scoring import predict, quality, read_tests

import qcompress


def runs(bits):
    """Each with its options and its config."""
    return {
        "even": ({"bits": bits}, "extra_bits = 0"),
        "output": ({"avg_bits": bits}, ""),
        "hessian": ({"avg_bits": bits}, "sensitivity = 'hessian'"),
        "paper": ({"avg_bits": bits}, "sensitivity = 'paper'"),
        "bits": ({"bits": bits}, ""),
        "output-as-large": ({"avg_bits": bits + 0.3}, ""),
    }


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.argument("names", nargs=-1, type=click.Choice(list(runs(0))))
@click.option("--bits", default=3)
def main(folder, names, bits):
    tests, model = read_tests(folder), folder / "model.onnx"
    reference = predict(model, tests)
    with tempfile.TemporaryDirectory() as work:
        for name in names or runs(bits):
            options, text = runs(bits)[name]
            (config := Path(work, "config.toml")).write_text(text)
            began = time.process_time()
            made = qcompress.quantize(model, Path(work, "o.onnx"), data=folder / "calib.npz", config=config, **options)
            cost = f"{made.output_bytes:,} bytes, {made.average_bits:.2f} bits, {time.process_time() - began:.0f} CPU s"
            print(name, quality(tests, reference, predict(made.output, tests)), cost, sep="; ", flush=True)


if __name__ == "__main__":
    main()
