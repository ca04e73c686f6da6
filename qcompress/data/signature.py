"""What a model takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from qcompress.errors import UserError
from qcompress.plan import Array


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None
    """A name for each size that is free, or None where even the rank is."""
    optional: bool

    def fits(self, sizes: tuple[int, ...], skip: int = 0) -> bool:
        """Whether `sizes` suits the axes after the first `skip`."""
        wanted = sizes if self.shape is None else self.shape[skip:]
        return len(wanted) == len(sizes) and all(
            isinstance(a, str) or a == b for a, b in zip(wanted, sizes, strict=True)
        )

    @property
    def is_mask(self) -> bool:
        return "mask" in self.name.lower()

    def takes_whole_feeds(self, array: Array) -> bool:
        """An array one rank above its input holds a whole feed in each row."""
        return self.shape is not None and array.ndim == len(self.shape) + 1

    def describe(self) -> str:
        return f"{self.dtype} [{', '.join(map(str, self.shape or ()))}]"


def model_inputs(proto: onnx.ModelProto) -> list[Input]:
    defaults = {tensor.name for tensor in proto.graph.initializer}
    return [_input(value, value.name in defaults) for value in proto.graph.input]


def _input(value: onnx.ValueInfoProto, optional: bool) -> Input:
    if not value.type.HasField("tensor_type"):
        raise UserError(
            f"The model's input {value.name!r} is not a tensor, so data cannot feed it. Leave out the data."
        )
    kind = value.type.tensor_type
    shape = tuple(size.dim_value if size.dim_value > 0 else size.dim_param or "?" for size in kind.shape.dim)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return Input(value.name, dtype, shape if kind.HasField("shape") else None, optional)
