"""The `.qcz` archive: a Plan and the graph without its float weights. docs/formats.md gives the layout."""

import hashlib
import math
import struct
import zlib
from pathlib import Path

import constriction
import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qcompress.errors import UserError
from qcompress.files import read_bytes
from qcompress.model.graph import Model, export_model, proto_graphs
from qcompress.model.load import MAX_MODEL_BYTES
from qcompress.plan import Array, Plan

MAGIC = b"\x89QCZ"
VERSION = 3
"""Each version only added fields. A release that lacks them would misread the archive, and must refuse it."""

_HEADER = struct.Struct("<4sI32s")


class Archive(msgspec.Struct, frozen=True):
    skeleton: bytes
    """A serialized ONNX model, in which each weight of the Plan has a name, type and shape but no data."""
    plan: Plan


class _StoredArray(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes
    counts: tuple[int, ...] = ()
    """How often each code occurs, where `data` is entropy-coded."""


def make_archive(model: Model, plan: Plan) -> Archive:
    proto = export_model(model)
    for graph in proto_graphs(proto.graph):
        for tensor in graph.initializer:
            if tensor.name in plan.weights:
                tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    return Archive(proto.SerializeToString(deterministic=True), plan)


def archive_bytes(archive: Archive) -> bytes:
    payload = msgspec.msgpack.encode(Archive(zlib.compress(archive.skeleton, 9), archive.plan), enc_hook=_store)
    return _HEADER.pack(MAGIC, VERSION, hashlib.sha256(payload).digest()) + payload


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".qcz" or read_bytes(path, MAX_MODEL_BYTES, len(MAGIC)) == MAGIC


def read_archive(path: Path) -> Archive:
    content = read_bytes(path, MAX_MODEL_BYTES)
    if not content.startswith(MAGIC):
        raise UserError(f"{path} is not a qcompress archive. Give the .qcz file that `qcompress quantize` wrote.")
    damaged = UserError(f"{path} is damaged or cut short. Copy it again, or run `qcompress quantize` again.")
    if len(content) < _HEADER.size:
        raise damaged
    _, version, checksum = _HEADER.unpack_from(content)
    if version > VERSION:
        raise UserError(f"{path} has format version {version}, and this release reads {VERSION}. Upgrade qcompress.")
    payload = content[_HEADER.size :]
    if version < 1 or hashlib.sha256(payload).digest() != checksum:
        raise damaged
    try:
        stored = msgspec.msgpack.decode(payload, type=Archive, dec_hook=_restore)
        skeleton = zlib.decompressobj().decompress(stored.skeleton, MAX_MODEL_BYTES)
        onnx.ModelProto.FromString(skeleton)
    except (msgspec.DecodeError, zlib.error, DecodeError):
        raise damaged from None
    return Archive(skeleton, stored.plan)


def _store(array: Array) -> _StoredArray:
    if array.dtype != np.uint8:
        little_endian = array.astype(array.dtype.newbyteorder("<"))
        return _StoredArray(little_endian.dtype.str, array.shape, little_endian.tobytes())
    counts = tuple(np.bincount(array.ravel(), minlength=2).tolist())
    coder = constriction.stream.stack.AnsCoder()
    coder.encode_reverse(array.ravel().astype(np.int32), _entropy_model(counts))
    return _StoredArray(array.dtype.str, array.shape, coder.get_compressed().astype("<u4").tobytes(), counts)


def _restore(kind: type, fields: object) -> Array:
    stored = msgspec.convert(fields, _StoredArray)
    if not stored.counts:
        return np.frombuffer(stored.data, stored.dtype).reshape(stored.shape)
    if math.prod(stored.shape) > MAX_MODEL_BYTES:
        raise ValueError("more codes than any model has weights")
    coder = constriction.stream.stack.AnsCoder(np.frombuffer(stored.data, "<u4").astype(np.uint32))
    codes: Array = coder.decode(_entropy_model(stored.counts), math.prod(stored.shape))
    return codes.astype(np.uint8).reshape(stored.shape)


def _entropy_model(counts: tuple[int, ...]) -> object:
    return constriction.stream.model.Categorical(np.array(counts, np.float64), perfect=False)
