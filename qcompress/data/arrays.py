"""Samples that are arrays already: in files, in a mapping, or in batches from Python."""

import struct
import zipfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from qcompress.data.signature import Input
from qcompress.data.source import LABELS, Chunk
from qcompress.errors import UserError, listed
from qcompress.plan import Array

ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors")
MAX_INFLATED_BYTES = 16 << 30
_ZIP_ENTRY = struct.Struct("<26xHH")
_UNNAMED = ""


@dataclass(frozen=True)
class Shard:
    name: str
    load: Callable[[], Mapping[str, Array]]


def file_shard(path: Path) -> Shard:
    return Shard(str(path), partial(_load, path))


def _load(path: Path) -> Mapping[str, Array]:
    """Mapped, not read, wherever the file allows it."""
    try:
        match path.suffix.lower():
            case ".npy":
                return {_UNNAMED: np.lib.format.open_memmap(path, "r")}
            case ".safetensors":
                with safetensors.safe_open(path, "numpy") as file:
                    return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        with zipfile.ZipFile(path) as archive:
            members = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            if sum(entry.file_size for entry in members if entry.compress_type) > MAX_INFLATED_BYTES:
                raise UserError(f"{path} would unpack to over 16 GiB. Write it with numpy.savez, uncompressed.")
            return {entry.filename.removesuffix(".npy"): _member(path, archive, entry) for entry in members}
    except (UserError, MemoryError):
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except Exception as error:  # zipfile, zlib, numpy and safetensors each have their own.
        raise UserError(f"{path} is damaged or does not hold plain arrays ({error}). Save it again.") from None


def _member(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    with archive.open(entry) as member:
        if entry.compress_type == zipfile.ZIP_STORED and np.lib.format.read_magic(member) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(member)
            if shape and all(shape) and not dtype.hasobject:
                extras = _ZIP_ENTRY.unpack(
                    np.fromfile(path, np.uint8, _ZIP_ENTRY.size, offset=entry.header_offset).data
                )
                start = entry.header_offset + _ZIP_ENTRY.size + sum(extras) + member.tell()
                return np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


class ArraySource:
    classes: int | None = None

    def __init__(self, shards: Sequence[Shard], inputs: list[Input]) -> None:
        self._shards, self._inputs = shards, inputs
        # Only a few files stay open, as a folder may hold more than a process can.
        self._open = lru_cache(maxsize=16)(self._named_arrays)
        self._kinds: list[Hashable] = []
        counts = []
        for index in range(len(shards)):
            arrays = self._open(index)
            self._kinds.append(tuple((name, array.shape[1:], array.dtype) for name, array in arrays.items()))
            counts.append(len(next(iter(arrays.values()))))
        self._starts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def kind(self, sample: int) -> Hashable:
        return self._kinds[self._shard_of(sample)]

    def read(self, samples: Array) -> Chunk:
        places = [(shard := self._shard_of(sample), sample - self._starts[shard]) for sample in samples]
        rows = [{name: np.array(a[row]) for name, a in self._open(shard).items()} for shard, row in places]
        arrays = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        files = dict.fromkeys(self._shards[shard].name for shard, _ in places)
        labels = None if any(spec.name == LABELS for spec in self._inputs) else arrays.pop(LABELS, None)
        return Chunk(arrays, labels, " or ".join(list(files)[:3]) + " and others" * (len(files) > 3))

    def _shard_of(self, sample: int) -> int:
        return int(np.searchsorted(self._starts, sample, side="right")) - 1

    def _named_arrays(self, index: int) -> dict[str, Array]:
        name, stored = self._shards[index].name, dict(self._shards[index].load())
        required = [spec.name for spec in self._inputs if not spec.optional]
        if _UNNAMED in stored and len(required) == 1:
            stored[required[0]] = stored.pop(_UNNAMED)
        if missing := [key for key in required if key not in stored]:
            found = "one array without a name" if _UNNAMED in stored else listed(stored)
            raise UserError(
                f"{name} has no array for the model's input {listed(missing)} (it has {found}). "
                "Name each array after its input, as in numpy.savez(path, **{name: samples})."
            )
        specs = [spec for spec in self._inputs if spec.name in stored]
        arrays = {spec.name: stored[spec.name] for spec in specs}
        if keys := [key for key in stored if key.lower() in (LABELS, "label") and key not in arrays]:
            arrays.setdefault(LABELS, stored[keys[0]])
        if len(self._shards) > 1 and all(_is_one_sample(spec, arrays[spec.name]) for spec in specs):
            arrays = {key: array[None] for key, array in arrays.items()}
        return _with_equal_counts(arrays, name)


def _is_one_sample(spec: Input, array: Array) -> bool:
    return spec.shape is not None and array.ndim == len(spec.shape) - 1


def _with_equal_counts(arrays: dict[str, Array], name: str) -> dict[str, Array]:
    """A lone scalar, such as a sample rate, serves every sample."""
    counts = {key: len(array) for key, array in arrays.items() if array.ndim}
    if len(set(counts.values())) > 1 or not arrays:
        raise UserError(f"{name}: the arrays hold different numbers of samples, {counts}. Put samples on axis 0.")
    count = max(counts.values(), default=1)
    return {key: array if array.ndim else np.broadcast_to(array, count) for key, array in arrays.items()}


def to_array(value: Any) -> Array:
    """A torch tensor too, without importing torch."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
