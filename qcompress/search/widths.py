"""Spends a small budget of extra bits where they remove the most noise."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

MAX_RAISED_BITS = 7
"""The widest levels that the fastest int8 kernels take."""

TINY = 256
"""A weight this small costs more to unpack than to store, so its extra bits are free."""


FRAGILE_NOISE, MAX_BONUS_BITS = 10 ** (-16 / 10), 8 * 32_000
"""A model this noisy gets up to one more bit a weight. The cap keeps that to small models."""


@dataclass(frozen=True)
class Candidate:
    size: int
    asked: int
    least: int
    sensitivity: float
    """Each bit divides it by four."""
    rank: float
    """Its claim on the budget: the sensitivity, as far as that is believed. At 0 it keeps its least width."""
    stored_widths: tuple[int, ...] = ()
    """The only widths that the format holds, if it does not hold all."""

    def stored(self, bits: int) -> int:
        return next((width for width in self.stored_widths if width >= bits), bits)


def choose_widths(candidates: Mapping[str, Candidate], extra_bits: float, spent: int) -> dict[str, int]:
    """`extra_bits` is for each weight, and `spent` is the bits of that budget which outliers have taken."""
    budget = max(
        sum((c.stored(c.asked) + extra_bits - c.stored(c.least)) * c.size for c in candidates.values()) - spent, 0
    )
    widths = _raise_widths(candidates, budget)
    # Judged as if 4 bits had been asked for, so that a lower width still gives a smaller file.
    if sum(c.sensitivity / 4 ** (widths[name] - c.asked + 4) for name, c in candidates.items()) > FRAGILE_NOISE:
        return _raise_widths(candidates, budget + min(sum(c.size for c in candidates.values()), MAX_BONUS_BITS))
    return widths


def _raise_widths(candidates: Mapping[str, Candidate], budget: float) -> dict[str, int]:
    """Greedy by noise removed for each bit stored."""
    widths = {name: c.least if c.least == c.asked else c.stored(c.least) for name, c in candidates.items()}

    def priority(name: str) -> tuple[float, str]:
        return -candidates[name].rank / 4 ** widths[name] / candidates[name].size, name

    queue = sorted(priority(name) for name, candidate in candidates.items() if candidate.rank)
    while queue:
        _, name = heapq.heappop(queue)
        candidate, wider = candidates[name], candidates[name].stored(widths[name] + 1)
        cost = 0 if candidate.size <= TINY else candidate.size * (wider - candidate.stored(widths[name]))
        if widths[name] < MAX_RAISED_BITS and cost <= budget:
            widths[name], budget = wider, budget - cost
            heapq.heappush(queue, priority(name))
    return widths
