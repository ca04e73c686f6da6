"""The values that options take. This module is light enough for `--help` to import."""

from numbers import Integral
from typing import Literal, get_args

from qcompress.errors import UserError

Method = Literal["auto", "wq", "kmeans", "uniform", "llt", "bitmixer"]
Rounding = Literal["feedback", "nearest"]
Preprocess = Literal["unit", "imagenet", "raw"]
Format = Literal["packed", "qdq", "nbits", "float"]
ActBits = Literal["auto", 2, 3, 4, 5, 6, 7, 8, "float"]
Precision = Literal["original", "float16"]
Device = Literal["cpu", "cuda"]
Loss = Literal["distill", "labels"]

STORED_WIDTHS: dict[Format, tuple[int, ...]] = {"qdq": (4, 8), "nbits": (2, 4, 8)}
"""Of the formats that hold plain integers."""


def check_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UserError(f"{option} cannot be {value!r}. Give one of {', '.join(map(repr, choices))}.")


def check_count(option: str, value: object, least: int) -> None:
    if value is not None and not (isinstance(value, Integral) and least <= int(value) < 1 << 63):
        raise UserError(f"{option} cannot be {value!r}. Give a whole number from {least}.")


def check_format(format: Format, precision: Precision) -> None:
    check_choice("format", format, get_args(Format))
    check_choice("precision", precision, get_args(Precision))
    if precision != "original" and format != "float":
        raise UserError(f"--precision {precision} is for --format float. Add that, or leave it out.")


def check_holds_tables(format: Format, precision: Precision) -> None:
    if format == "qdq" or precision == "float16":
        option = "--format qdq" if format == "qdq" else "--precision float16"
        raise UserError(
            f"{option} cannot hold activations below 8 bits exactly. "
            "Give --format packed or float, at the original precision, or quantize with --act-bits 8."
        )


def check_holds_switches(format: Format, precision: Precision) -> None:
    if format in STORED_WIDTHS or precision == "float16":
        option = f"--format {format}" if format in STORED_WIDTHS else "--precision float16"
        raise UserError(
            f"{option} cannot change widths at run time. "
            "Give --format packed or float, at the original precision, or fix the widths with `export --bits`."
        )
