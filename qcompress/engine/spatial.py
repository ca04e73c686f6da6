"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from qcompress.engine.table import op, require


@dataclass(frozen=True)
class Window:
    """A sliding window's geometry, with every default filled in."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, x: Tensor, kernel: Sequence[int], attrs: dict[str, Any]) -> Self:
        rank, auto_pad = len(kernel), attrs.get("auto_pad", "NOTSET")
        strides, dilations = attrs.get("strides", [1] * rank), attrs.get("dilations", [1] * rank)
        pads = attrs.get("pads", [0] * 2 * rank)
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
            totals = [max((-(-size // s) - 1) * s + (k - 1) * d + 1 - size, 0) for size, k, s, d in axes]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            pads = less + more if auto_pad == "SAME_UPPER" else more + less
        return cls(list(kernel), strides, dilations, pads[:rank], pads[rank:])

    def pad(self, x: Tensor, value: float = 0, sign: int = 1) -> Tensor:
        """A `sign` of -1 cuts the margins off."""
        pairs = reversed(list(zip(self.before, self.after, strict=True)))
        return (
            F.pad(x, [sign * size for pair in pairs for size in pair], value=value)
            if any([*self.before, *self.after])
            else x
        )

    def patches(self, x: Tensor) -> Tensor:
        """`[batch, channels, *positions, *kernel]`, as a view of the padded input."""
        x = self.pad(x)
        for axis, (size, stride, dilation) in enumerate(zip(self.kernel, self.strides, self.dilations, strict=True), 2):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return x

    @property
    def torch_can_pad(self) -> bool:
        return self.before == self.after and all(p <= k // 2 for p, k in zip(self.before, self.kernel, strict=True))


@op("Conv")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any) -> Tensor:
    require(3 <= x.ndim <= 5)
    window = Window.of(x, weight.shape[2:], attrs)
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    x, padding = (x, window.before) if window.torch_can_pad else (window.pad(x), 0)
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](x, weight, bias, window.strides, padding, window.dilations, group)


@op("ConvTranspose")
def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any) -> Tensor:
    require(3 <= x.ndim <= 5 and "output_shape" not in attrs and not attrs.get("auto_pad", "").startswith("SAME"))
    window, spread = (
        Window.of(x, weight.shape[2:], attrs),
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3],
    )
    whole: Tensor = spread(x, weight, bias, window.strides, 0, attrs.get("output_padding", 0), group, window.dilations)
    return window.pad(whole, sign=-1)


@op("MaxPool")
def max_pool(x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **attrs: Any) -> Tensor:
    window = Window.of(x, kernel_shape, attrs)
    require(3 <= x.ndim <= 5 and x.is_floating_point() and (window.torch_can_pad or not ceil_mode))
    x, padding = (x, window.before) if window.torch_can_pad else (window.pad(x, -torch.inf), 0)
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
    pooled: Tensor = pool(x, kernel_shape, window.strides, padding, window.dilations, bool(ceil_mode))
    return pooled


@op("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Tensor:
    window = Window.of(x, kernel_shape, attrs)
    require(3 <= x.ndim <= 5 and window.torch_can_pad and set(window.dilations) == {1})
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
    return pool(x, kernel_shape, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(tuple(range(2, x.ndim)), keepdim=True)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    by_channel: Tensor = F.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2))
    return by_channel.transpose(1, 2).flatten(1, 2)


@op("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    require(mode in ("linear", "bilinear"))
    return F.grid_sample(x, grid, "bilinear", padding_mode, bool(align_corners))
