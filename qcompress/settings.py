"""What the user asks for each layer, and which wish wins."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from qcompress.choices import ActBits, Method, Rounding

Bits = Annotated[int, Meta(ge=1, le=8)]
Scales = Literal["channel", "layer"]
WqSearch = Literal["exact", "paper"]
WqSigns = Literal["split", "pooled"]


class Settings(Struct, frozen=True):
    """Everything that is settled for one layer."""

    method: Method = "auto"
    bits: int = 4
    act_bits: ActBits = "auto"
    rounding: Rounding = "feedback"
    scales: Scales = "channel"
    wq_search: WqSearch = "exact"
    wq_signs: WqSigns = "split"
    skip: bool = False
    pinned: bool = False
    """A rule for this layer or its operator names the width, so the width search leaves it alone."""


class Rule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Some settings; the rest fall through to the next rule."""

    method: Method | None = None
    bits: Bits | None = None
    act_bits: ActBits | None = None
    rounding: Rounding | None = None
    scales: Scales | None = None
    wq_search: WqSearch | None = None
    wq_signs: WqSigns | None = None
    skip: bool | None = None

    def over(self, settings: Settings) -> Settings:
        given = {key: value for key in Rule.__struct_fields__ if (value := getattr(self, key)) is not None}
        return msgspec.structs.replace(settings, **given)


class Config(Rule, frozen=True):
    """A config file: defaults at the top, then rules by operator type and by name pattern."""

    extra_bits: Annotated[float, Meta(ge=0, le=7)] = 0.3
    """How far sensitive layers may raise the average width."""
    op: dict[str, Rule] = {}
    layer: dict[str, Rule] = {}

    def settle(self, defaults: Settings, op: str, names: Sequence[str]) -> Settings:
        rules = [rule for key, rule in self.op.items() if is_op(key, op)]
        rules += [rule for pattern, rule in self.layer.items() if matches(pattern, names)]
        for rule in rules:
            defaults = rule.over(defaults)
        return msgspec.structs.replace(defaults, pinned=any(rule.bits for rule in rules))


def is_op(key: str, op: str) -> bool:
    return key.casefold() == op.casefold()


def matches(pattern: str, names: Sequence[str]) -> bool:
    # Exported names hold brackets, which a pattern would read as a character class.
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)
