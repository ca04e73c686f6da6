"""Latency, measured so that a busy machine slows every model alike."""

import math
import time
from collections.abc import Sequence

import onnxruntime as ort

from qcompress.plan import Array

_ROUNDS = 3
_TURN_SECONDS = 0.04


def best_latencies(sessions: Sequence[ort.InferenceSession], feed: dict[str, Array]) -> list[float]:
    """Each session's best time in milliseconds. They take turns, each long enough to warm the caches."""
    best = [math.inf] * len(sessions)
    for _ in range(_ROUNDS):
        for index, session in enumerate(sessions):
            turn_ends = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < turn_ends:
                session.run(None, feed)
                best[index] = min(best[index], 1000 * (time.perf_counter() - start))
    return best
