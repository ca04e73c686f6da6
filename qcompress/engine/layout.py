"""Ops that move, select or retype values."""

import math

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

from qcompress.engine.table import op, require

_TYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


@op("Identity")
def identity(x: Tensor) -> Tensor:
    return x.view_as(x)


@op("Cast")
def cast(x: Tensor, *, to: TensorProto.DataType, saturate: int = 1) -> Tensor:
    require(to in _TYPES)
    return x.to(_TYPES[to]).view_as(x)


@op("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


@op("Reshape")
def reshape(x: Tensor, sizes: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes.tolist())])


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@op("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes.flatten().tolist())


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axes.flatten() % (x.ndim + axes.numel())).tolist()):
        x = x.unsqueeze(axis)
    return x


@op("Expand")
def expand(x: Tensor, sizes: Tensor) -> Tensor:
    return torch.broadcast_tensors(x, x.new_empty(()).expand(sizes.tolist()))[0]  # type: ignore[no-any-return]


@op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@op("Split")
def split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    return torch.split(x, -(-x.shape[axis] // num_outputs) if sizes is None else sizes.tolist(), axis)


@op("Slice")
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    index = [slice(None)] * x.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        wanted = slice(int(starts[place]), int(ends[place]), None if steps is None else int(steps[place]))
        picks = range(x.shape[axis])[wanted]
        if picks.step > 0:
            index[axis] = slice(picks.start, picks.stop, picks.step)
        else:
            x = x.index_select(axis, torch.tensor(picks, dtype=torch.int64, device=x.device))
    return x[tuple(index)]


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, indices.flatten() + x.shape[axis] * (indices.flatten() < 0))
    return taken.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long() % x.shape[axis])


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).view(-1, *[1] * (indices.ndim - axis - 2))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *indices.unbind(-1))]


@op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"))
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@op("TopK")
def top_k(x: Tensor, count: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    return tuple(part.narrow(axis, 0, int(count)) for part in x.sort(dim=axis, descending=bool(largest), stable=True))


@op("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(repeats.tolist())


@op("Trilu")
def trilu(x: Tensor, diagonal: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if diagonal is None else int(diagonal))


@op("Dropout")
def dropout(x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0) -> Tensor:
    require(training is None or not training)
    return x.view_as(x)


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return x.to(like.dtype).view_as(x)


@op("Pad")
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    sizes = pads.view(2, -1).T.flip(0).flatten().tolist()
    require(axes is None and (mode == "constant" or not any(sizes[-4:])))
    if mode == "constant":
        return F.pad(x, sizes, value=0 if value is None else value.item())
    return F.pad(x, sizes[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


@op("Resize")
def resize(
    x: Tensor, roi: Tensor | None, scales: Tensor | None = None, sizes: Tensor | None = None, **attrs: object
) -> Tensor:
    """The two forms that `torch.nn.Upsample` exports."""
    require(x.ndim == 4 and not {"axes", "keep_aspect_ratio_policy"} & attrs.keys() and not attrs.get("antialias"))
    wanted = shape(x) * scales if scales is not None and scales.numel() else sizes
    assert wanted is not None
    size = wanted.long().tolist()
    require(size == wanted.tolist() and size[:2] == list(x.shape[:2]) and min(size[2:]) > 1)
    mode, mapping = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
    if (mode, mapping, attrs.get("nearest_mode")) == ("nearest", "asymmetric", "floor"):
        return F.interpolate(x, size[2:])
    require(mode == "linear" and mapping in ("half_pixel", "pytorch_half_pixel", "align_corners"))
    return F.interpolate(x, size[2:], mode="bilinear", align_corners=mapping == "align_corners")
