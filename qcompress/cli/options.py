"""The options that commands share."""

from typing import Any, get_args

import click

from qcompress.choices import Format, Preprocess

PATH = click.Path(readable=False)
"""The library checks paths, so that Python callers get the same messages."""


def one_of(literal: Any) -> click.Choice[Any]:
    return click.Choice(get_args(literal), case_sensitive=False)


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
batch_size = click.option("--batch-size", type=int, metavar="N", help="Samples to run at a time.  [default: by size]")
file_format = click.option("--format", type=one_of(Format), default="packed", help="How the ONNX file holds weights.")
preprocess = click.option(
    "--preprocess",
    type=one_of(Preprocess),
    help="For 0..255 pixels: scale to 0..1, also apply ImageNet's mean and std, or leave as they are.",
)
