"""Samples checked against a model's inputs, and cut into the batches that it takes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qcompress.data.options import DataOptions
from qcompress.data.preprocess import converted
from qcompress.data.signature import Input
from qcompress.data.source import Source
from qcompress.plan import Array

Feed = dict[str, Array]


@dataclass(frozen=True)
class Batch:
    feed: Feed
    labels: Array | None
    count: int
    """Without the repeats that fill a batch of fixed size."""


@dataclass(frozen=True)
class Dataset:
    name: str
    source: Source
    inputs: list[Input]
    options: DataOptions
    indices: Array
    """The samples in use."""
    batch_size: int
    fixed_batch: bool

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, positions: Array | slice) -> Self:
        return replace(self, indices=self.indices[positions])

    def batches(self) -> list[Array]:
        """Each batch's samples."""
        kinds = defaultdict(list)
        for sample in self.indices.tolist():
            kinds[self.source.kind(sample)].append(sample)
        size = self.batch_size
        return [np.array(kind[start : start + size]) for kind in kinds.values() for start in range(0, len(kind), size)]

    def read(self, samples: Array) -> Batch:
        filled = np.resize(samples, self.batch_size) if self.fixed_batch else samples
        chunk, feed = self.source.read(filled), {}
        for spec in self.inputs:
            if (array := chunk.arrays.get(spec.name)) is not None:
                values = converted(spec, array, filled, self.options, f"{chunk.where}: {spec.name!r}")
                feed[spec.name] = values[0, ...] if spec.takes_whole_feeds(array) else values
        return Batch(feed, None if chunk.labels is None else chunk.labels[: len(samples)], len(samples))

    def feeds(self) -> Iterator[Feed]:
        return (self.read(samples).feed for samples in self.batches())
