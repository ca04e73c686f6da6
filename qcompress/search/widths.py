"""Spends a small budget of extra bits where they remove the most noise."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

MAX_RAISED_BITS = 7
"""The widest levels that the fastest int8 kernels take."""

TINY = 256
"""A weight this small costs more to unpack than to store, so its extra bits are free."""


@dataclass(frozen=True)
class Candidate:
    size: int
    bits: int
    sensitivity: float
    """Each bit divides it by four."""


def raise_widths(candidates: Mapping[str, Candidate], budget: float) -> dict[str, int]:
    """Greedy by noise removed for each bit stored. `budget` is in bits."""
    widths = {name: candidate.bits for name, candidate in candidates.items()}

    def priority(name: str) -> tuple[float, str]:
        return -candidates[name].sensitivity / 4 ** widths[name] / candidates[name].size, name

    queue = sorted(map(priority, candidates))
    while queue:
        _, name = heapq.heappop(queue)
        cost = 0 if candidates[name].size <= TINY else candidates[name].size
        if widths[name] < MAX_RAISED_BITS and cost <= budget:
            widths[name], budget = widths[name] + 1, budget - cost
            heapq.heappush(queue, priority(name))
    return widths
