"""From a layer's matrices to the Plan's Weight."""

import numpy as np
import torch
from torch import Tensor

from qcompress.model.layers import Layer
from qcompress.plan import SAFE_LEVEL, Grid, Weight
from qcompress.quantizers.assumed import assumed_curvature
from qcompress.quantizers.curvature import Curvature
from qcompress.quantizers.fit import Problem, fit_layer
from qcompress.quantizers.zeros import is_pruned
from qcompress.settings import Settings

MIN_SCALE = 1e-20


def make_problem(
    layer: Layer, settings: Settings, weights: Tensor, curvature: Curvature | None, min_scales: Tensor | None
) -> Problem:
    """`min_scales` is given for a weight that an int8 kernel reads."""
    original = layer.matrices()
    zeros = torch.from_numpy(original == 0) if settings.bits > 1 and is_pruned(original) else None
    if min_scales is None:
        return Problem(weights, curvature, torch.full(weights.shape[:2], MIN_SCALE), 127, zeros)
    return Problem(weights, curvature, min_scales, SAFE_LEVEL if settings.bits < 8 else 127, zeros)


def fit_weight(layer: Layer, problem: Problem, settings: Settings) -> Weight:
    fit = fit_layer(problem, settings)
    codes = np.ascontiguousarray(layer.view.tensor(fit.codes.to(torch.uint8).numpy()))
    grid = Grid(fit.codebook.levels.astype(np.int8), fit.scales.flatten().numpy())
    return Weight(layer.view, fit.codebook.method, codes, {settings.bits: grid})


def weight_without_data(layer: Layer, settings: Settings, on_int8: bool, min_scales: Tensor | None = None) -> Weight:
    matrices, curvature = torch.from_numpy(layer.matrices()), None
    if on_int8 and min_scales is None:
        min_scales = torch.full(matrices.shape[:2], MIN_SCALE)
    # An embedding's row is an output, not a sum, so its errors cannot cancel.
    if settings.rounding == "feedback" and layer.rows_are_sums:
        curvature = assumed_curvature(matrices, layer.kernel)
    return fit_weight(layer, make_problem(layer, settings, matrices, curvature, min_scales), settings)
