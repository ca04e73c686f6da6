"""Judges a workload's rows: qcompress against its targets, and where a peer is ahead."""

from typing import NamedTuple

from runs import CNNS, OURS
from workload import Row

INT8_SMALLER = 4  # No file of 8-bit weights is smaller than this against float32.


class Target(NamedTuple):
    title: str
    peer: Row | None
    ratio: float | None
    wanted: str
    verdict: str


def sides(rows):
    """The float row, qcompress's, and those of the peers that wrote a file."""
    original, *written = (row for row in rows if not row.failure)
    [ours] = (row for row in written if row.run.tool == OURS)
    return original, ours, [row for row in written if row is not ours]


def stores_four_bits(row, original):
    return original.size / row.size > INT8_SMALLER


def target(title, peer, ratio_to, wanted, judge):
    if peer is None:
        return Target(title, None, None, wanted, "no such row")
    return Target(title, peer, ratio_to(peer), wanted, judge(ratio_to(peer)))


def met(condition):
    return "met" if condition else "**missed**"


def targets(name, rows):
    original, ours, peers = sides(rows)
    four_bit = [row for row in peers if not row.run.is_int8]
    packed = [row for row in four_bit if stores_four_bits(row, original)]
    least = 2 if name in CNNS else 1.5
    yield target(
        "Runs faster than the fastest file that stores 4 bits",
        min(packed, key=lambda row: row.latency, default=None),
        lambda peer: peer.latency / ours.latency,
        f"{least} or more",
        lambda ratio: met(ratio >= least),
    )
    if name not in CNNS:
        return
    yield target(
        "Takes the time of onnxruntime's int8 file",
        next((row for row in peers if row.run.tool == "onnxruntime" and row.run.is_int8), None),
        lambda peer: ours.latency / peer.latency,
        "1.1 or less",
        lambda ratio: met(ratio <= 1.1),
    )
    yield target(
        "Quantizes faster than the most accurate 4-bit peer",
        max(four_bit, key=lambda row: row.quality, default=None),
        lambda peer: peer.cost.cpu_seconds / ours.cost.cpu_seconds,
        "5 or more; goal 15",
        lambda ratio: "met, but not the goal" if 5 <= ratio < 15 else met(ratio >= 5),
    )


def leads(peer, ours):
    """Each measure on which the peer is ahead, by however little."""
    ahead = [
        f"{name} +{value - ours.scores[name]:.2g}" for name, value in peer.scores.items() if value > ours.scores[name]
    ]
    ratios = {
        "{:.2f}x smaller": ours.size / peer.size,
        "runs {:.3f}x faster": ours.latency / peer.latency,
        "quantizes {:.1f}x faster": ours.cost.cpu_seconds / peer.cost.cpu_seconds,
    }
    return ahead + [words.format(ratio) for words, ratio in ratios.items() if ratio > 1]
