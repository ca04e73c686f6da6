"""From 8-bit pixels to the range that a model was trained on. The range is never guessed."""

import numpy as np

from qcompress.choices import Preprocess
from qcompress.errors import UserError
from qcompress.plan import Array

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def preprocessed(pixels: Array, preset: Preprocess, where: str) -> Array:
    if preset == "raw":
        return pixels
    unit: Array = pixels.astype(np.float32) / np.float32(255)
    if preset == "unit":
        return unit
    axis = next((axis for axis in (-3, -1) if pixels.ndim >= 3 and pixels.shape[axis] == 3), None)
    if axis is None:
        raise UserError(f"{where} is not RGB images, which --preprocess imagenet needs. Scale the values yourself.")
    shape = (3, 1, 1) if axis == -3 else (3,)
    normalized: Array = (unit - _IMAGENET_MEAN.reshape(shape)) / _IMAGENET_STD.reshape(shape)
    return normalized
