"""Quantizes one layer's matrices: levels, then scales, then rounding."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qcompress.plan import Array
from qcompress.quantizers.blocks import block_scales
from qcompress.quantizers.codebook import Codebook, integer_codebook, on_integers
from qcompress.quantizers.curvature import Curvature, importance
from qcompress.quantizers.feedback import Exceptions, round_evenly, round_with_feedback
from qcompress.quantizers.kmeans import kmeans_levels
from qcompress.quantizers.llt import weight_levels
from qcompress.quantizers.scales import RowHistograms, nearest_codes
from qcompress.quantizers.uniform import uniform_codebooks
from qcompress.quantizers.wq import wq_quantizer
from qcompress.quantizers.zeros import with_zero
from qcompress.settings import Settings

STRETCHES = (0.92, 1.0, 1.08, 1.17, 1.28)
"""Feedback moves the values that get rounded, so the best scale lies off the one for nearest rounding."""

NUDGES = (0.94, 1.0, 1.06)
TRIAL_ROWS = 48
MAX_CLUSTERED = 1 << 17


@dataclass(frozen=True)
class Problem:
    weights: Tensor
    """`[groups, rows, columns]`"""
    curvature: Curvature | None
    """None rounds each weight by itself."""
    min_scales: Tensor
    """`[groups, rows]`"""
    limit: int
    """The largest size of a level."""
    exceptions: Exceptions


@dataclass(frozen=True)
class Fit:
    codebook: Codebook
    codes: Tensor
    scales: Tensor
    block_factors: Tensor | None = None


def fit_layer(problem: Problem, settings: Settings) -> Fit:
    if settings.grouped:
        return _fit_blocks(problem, settings)
    zeros, outliers = problem.exceptions.zeros, problem.exceptions.outliers
    held = zeros if outliers is None else outliers
    weights = problem.weights if held is None else problem.weights * ~held
    norms = _rows(weights, settings).square().mean(-1, keepdim=True).sqrt()
    normalized = (weights / norms.clamp(min=torch.finfo(torch.float32).tiny)).numpy()
    if settings.method == "wq" and settings.rounding == "nearest" and zeros is None:
        return _paper_wq(problem, normalized, norms[..., 0], settings)
    if settings.method == "llt":
        mirrored = settings.llt_levels == "mirrored" or zeros is not None
        codebooks = [Codebook("llt", weight_levels(settings.bits, problem.limit, mirrored))]
    elif zeros is None:
        codebooks = _codebooks(_live_sample(normalized), settings, problem.limit)
    else:
        survivors = normalized[~zeros.numpy()][None]
        codebooks = [with_zero(b, settings.bits) for b in _codebooks(_live_sample(survivors), settings, problem.limit)]
    costs = torch.ones(1, 1, 1) if problem.curvature is None else importance(problem.curvature)
    histograms = RowHistograms(_rows(weights, settings), _rows(costs.expand_as(weights), settings))
    scales = [histograms.best_scales(_levels(book)).expand(weights.shape[:2]) for book in codebooks]
    trials = list(zip(codebooks, scales, strict=True))
    if problem.curvature is None:
        fits = (_round_nearest(weights, book, scale.maximum(problem.min_scales)) for book, scale in trials)
        return min(fits, key=lambda fit: float((weights - _values(fit)).square().sum()))
    return _round_best(problem, problem.curvature, trials, settings)


def _fit_blocks(problem: Problem, settings: Settings) -> Fit:
    weights, zeros, half = problem.weights, problem.exceptions.zeros, 1 << (settings.bits - 1)
    live = weights if zeros is None else weights * ~zeros
    costs = torch.ones(weights.shape[2]) if problem.curvature is None else importance(problem.curvature)[0, 0]
    scales, factors = block_scales(live[0], costs, settings.group_size, half)
    steps = (factors * scales[:, None]).repeat_interleave(settings.group_size, 1)[None, :, : weights.shape[2]]
    if problem.curvature is not None:
        live = round_evenly(weights, steps if zeros is None else steps * ~zeros, -half, half - 1, problem.curvature)
    codes = (live / steps).round_().clamp_(-half, half - 1).add_(half)
    return Fit(Codebook("uniform", np.arange(-half, half)), codes, scales, factors)


def _rows(matrices: Tensor, settings: Settings) -> Tensor:
    """The sets of values that share a scale."""
    return matrices if settings.scales == "channel" else matrices.reshape(1, 1, -1)


def _levels(codebook: Codebook) -> Tensor:
    return torch.from_numpy(codebook.levels).float()


def _values(fit: Fit) -> Tensor:
    return _levels(fit.codebook)[fit.codes] * fit.scales[..., None]


def _live_sample(normalized: Array) -> Array:
    """Of the rows that are not all zero."""
    live = normalized.any(-1)
    return order_statistics(normalized[live] if live.any() else normalized)


def order_statistics(weights: Array) -> Array:
    """A sample to cluster. Evenly spaced ranks keep the tails' true weight."""
    values = np.sort(weights, axis=None)
    if len(values) <= MAX_CLUSTERED:
        return values
    sample: Array = values[((np.arange(MAX_CLUSTERED) + 0.5) * len(values) / MAX_CLUSTERED).astype(int)]
    return sample


def _codebooks(values: Array, settings: Settings, limit: int) -> list[Codebook]:
    bits, method = settings.bits, settings.method
    if settings.stored_widths:
        return uniform_codebooks(bits, limit)[-1:]
    # With levels this dense, the integer grid leaves clustering nothing to gain.
    clustering_helps = method == "auto" and 1 << bits < limit
    books = uniform_codebooks(bits, limit) if method in ("auto", "uniform") else []
    if method == "kmeans" or clustering_helps:
        books.append(integer_codebook("kmeans", kmeans_levels(values, min(1 << bits, 2 * limit + 1)), bits, limit))
    if method == "wq" or clustering_helps:
        levels = wq_quantizer(values, bits, settings.wq_search, settings.wq_signs).levels
        books.append(integer_codebook("wq", levels, bits, limit))
    return books


def _paper_wq(problem: Problem, normalized: Array, norms: Tensor, settings: Settings) -> Fit:
    quantizer = wq_quantizer(normalized.ravel(), settings.bits, settings.wq_search, settings.wq_signs)
    levels, step = on_integers(quantizer.levels, problem.limit)
    scales = (norms * step).maximum(problem.min_scales)
    return Fit(Codebook("wq", levels), torch.from_numpy(quantizer.codes(normalized)), scales)


def _round_nearest(weights: Tensor, codebook: Codebook, scales: Tensor) -> Fit:
    return Fit(codebook, nearest_codes(weights / scales[..., None], _levels(codebook)), scales)


def _round_best(
    problem: Problem, curvature: Curvature, trials: list[tuple[Codebook, Tensor]], settings: Settings
) -> Fit:
    """Try every codebook and stretch on some rows, and round all rows with the winner."""
    weights = problem.weights
    some = slice(None, None, -(-weights.shape[1] // TRIAL_ROWS))
    books = [book for book, _ in trials for _ in STRETCHES]
    scales = torch.stack([scale * stretch for _, scale in trials for stretch in STRETCHES], 1)
    scales = scales.maximum(problem.min_scales[:, None])
    exceptions = problem.exceptions.of_rows(some)
    _, errors = round_with_feedback(
        weights[:, some], scales[:, :, some], list(map(_levels, books)), curvature, exceptions
    )
    winner = int(errors.sum((0, 2)).argmin())
    levels = _levels(books[winner])
    # Rounding is partly luck, so each row keeps the best of a few scales around the winner's.
    nudges = torch.tensor(NUDGES if settings.scales == "channel" else (1.0,))
    scales = (scales[:, winner, None] * nudges[:, None]).maximum(problem.min_scales[:, None])
    chosen, errors = round_with_feedback(weights, scales, [levels] * len(nudges), curvature, problem.exceptions)
    best = errors.argmin(1, keepdim=True)
    chosen = chosen.take_along_dim(best[..., None], 1)[:, 0]
    return Fit(books[winner], nearest_codes(chosen, levels), scales.take_along_dim(best, 1)[:, 0])
