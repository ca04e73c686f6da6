"""From a layer's matrices to the Plan's Weight."""

import numpy as np
import torch
from torch import Tensor

from qcompress.model.layers import Layer
from qcompress.plan import SAFE_LEVEL, Grid, Weight
from qcompress.quantizers.assumed import assumed_curvature
from qcompress.quantizers.curvature import Curvature
from qcompress.quantizers.fit import Problem, fit_layer
from qcompress.settings import Settings

MIN_SCALE = 1e-20


def level_limit(settings: Settings, on_int8_kernel: bool) -> int:
    return SAFE_LEVEL if on_int8_kernel and settings.bits < 8 else 127


def curvature_without_data(layer: Layer, matrices: Tensor, settings: Settings) -> Curvature | None:
    # An embedding's row is an output, not a sum, so its errors cannot cancel.
    if settings.rounding == "nearest" or layer.node.op in ("Gather", "ConvTranspose"):
        return None
    return assumed_curvature(matrices, layer.view.shape[2:] if layer.node.op == "Conv" else ())


def fit_weight(layer: Layer, problem: Problem, settings: Settings) -> Weight:
    fit = fit_layer(problem, settings)
    codes = np.ascontiguousarray(layer.view.tensor(fit.codes.to(torch.uint8).numpy()))
    grid = Grid(fit.codebook.levels.astype(np.int8), fit.scales.flatten().numpy())
    return Weight(layer.view, fit.codebook.method, codes, {settings.bits: grid})


def weight_without_data(layer: Layer, settings: Settings, min_scales: Tensor | None = None) -> Weight:
    """`min_scales` is given for a weight that an int8 kernel reads."""
    matrices = torch.from_numpy(layer.matrices())
    floor = torch.full(matrices.shape[:2], MIN_SCALE) if min_scales is None else min_scales
    curvature = curvature_without_data(layer, matrices, settings)
    return fit_weight(
        layer, Problem(matrices, curvature, floor, level_limit(settings, min_scales is not None)), settings
    )
