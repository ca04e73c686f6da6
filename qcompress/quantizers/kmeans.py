"""The levels with the least squared error: k-means in one dimension, by dynamic programming."""

from qcompress.plan import Array
from qcompress.quantizers.partition import Prefixes, best_cuts


def kmeans_levels(values: Array, count: int) -> Array:
    prefixes = Prefixes.of(values)
    # A run's squared error is its sum of squares, whose total is fixed, less this score.
    return prefixes.means(best_cuts(prefixes, count, lambda sums, counts: sums**2 / counts))
