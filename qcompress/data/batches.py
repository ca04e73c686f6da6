"""Batches from Python: a DataLoader, or any other iterable."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from qcompress.data.arrays import ArraySource, Shard, to_array
from qcompress.data.signature import Input
from qcompress.data.source import LABELS, Chunk, Source
from qcompress.errors import UserError, listed
from qcompress.plan import Array

MAX_HELD_BYTES = 8 << 30
MAX_BATCHES = 1_000_000


def batch_shard(batch: Any, inputs: list[Input], name: str) -> Shard:
    try:
        arrays = _named(batch, [spec.name for spec in inputs if not spec.optional], name)
    except (ValueError, TypeError) as error:
        raise UserError(f"{name} does not hold plain arrays ({error}). Give arrays or tensors.") from None
    return Shard(name, lambda: arrays)


def _named(batch: Any, names: list[str], where: str) -> dict[str, Array]:
    """A batch is a mapping, an array, or a sequence of the inputs in order. Labels may follow in a sequence."""
    if isinstance(batch, Mapping):
        return {str(key): to_array(value) for key, value in batch.items()}
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if len(parts) == 2 and isinstance(parts[0], Mapping):
        return _named({**parts[0], LABELS: parts[1]}, names, where)
    if len(parts) == len(names) + 1 and isinstance(parts[-1], Mapping | list | tuple):
        parts.pop()  # Such as a detector's targets.
    if not len(names) <= len(parts) <= len(names) + 1:
        raise UserError(f"{where} has {len(parts)} parts. Give the inputs {listed(names)} in order, then any labels.")
    return dict(zip([*names, LABELS], map(to_array, parts), strict=False))


def open_batches(batches: Iterable[Any], inputs: list[Input], enough: int | None) -> Source:
    """Given `enough`, an iterable that must be held in memory keeps only about that many samples, evenly spread."""
    if hasattr(getattr(batches, "dataset", None), "__len__") and hasattr(
        getattr(batches, "batch_sampler", None), "__len__"
    ):
        return _LoaderSource(batches, inputs)
    kept: list[tuple[Shard, int, int]] = []
    stride, samples, size = 1, 0, 0
    for index, batch in enumerate(batches):
        if index >= MAX_BATCHES or size > MAX_HELD_BYTES:
            raise UserError("The data gives over a million batches or 8 GiB. Cut it short, or give a DataLoader.")
        if index % stride:
            continue
        # An iterable may fill one buffer again and again.
        arrays = {key: array.copy() for key, array in batch_shard(batch, inputs, f"Batch {index}").load().items()}
        shard = batch_shard(arrays, inputs, f"Batch {index}")
        kept.append((shard, len(ArraySource([shard], inputs)), sum(array.nbytes for array in arrays.values())))
        samples, size = samples + kept[-1][1], size + kept[-1][2]
        if enough and samples > 2 * enough + 2 * kept[-1][1]:
            kept, stride = kept[::2], 2 * stride
            samples, size = sum(entry[1] for entry in kept), sum(entry[2] for entry in kept)
    return ArraySource([entry[0] for entry in kept], inputs)


class _LoaderSource:
    """Reads only the wanted samples of a DataLoader, through its own dataset, sampler and collate function."""

    classes: int | None = None

    def __init__(self, loader: Any, inputs: list[Input]) -> None:
        self._loader, self._inputs = loader, inputs
        # Sorted, so that a shuffling loader gives the same bytes for the same seed.
        self._keys = sorted(key for batch in loader.batch_sampler for key in batch)

    def __len__(self) -> int:
        return len(self._keys)

    def kind(self, sample: int) -> Hashable:
        return sample if self._loader.batch_size == 1 else None

    def read(self, samples: Array) -> Chunk:
        batch = self._loader.collate_fn([self._loader.dataset[self._keys[sample]] for sample in samples])
        source = ArraySource([batch_shard(batch, self._inputs, "The DataLoader")], self._inputs)
        return source.read(np.arange(len(source)))
