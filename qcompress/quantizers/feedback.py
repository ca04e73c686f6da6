"""Error-feedback rounding (GPTQ, Frantar et al. 2023, in the one-factorisation form of QuIP's LDLQ).

Columns are rounded one at a time, the most varying input first. Each aims not at its own weight but at the value that
best cancels, at the layer's output, the errors of the columns already rounded.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompress.quantizers.curvature import Curvature
from qcompress.quantizers.scales import nearest_codes

_STRIP = 96
_CELLS = 516
"""Levels are int8, so the nearest one changes only at half steps: a table of those replaces a search."""


def round_with_feedback(
    weights: Tensor,
    scales: Tensor,
    codebooks: Sequence[Tensor],
    curvature: Curvature,
    pruned: Tensor | None = None,
    apart: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Round `weights [groups, rows, columns]` once for each codebook, with `scales [groups, codebooks, rows]`.

    Weights marked in `pruned` take the level zero, and the others make up for that too. Those marked
    `apart` add no error.
    Returns the chosen levels `[groups, codebooks, rows, columns]`, and each row's output error, shaped like `scales`.
    """
    groups, trials, rows = scales.shape
    # The work is in half steps, shifted so that a value's integer part is its place in one table for all codebooks.
    zeros = torch.arange(trials) * _CELLS + _CELLS / 2
    cells = (torch.arange(_CELLS) - _CELLS / 2 + 0.5) / 2
    table = torch.cat(
        [2 * levels[nearest_codes(cells, levels)] + z for levels, z in zip(codebooks, zeros, strict=True)]
    )
    zeros, factors = zeros.repeat_interleave(rows), (2 / scales).flatten(1)[:, None]
    chosen, errors = weights.new_empty(groups, trials * rows, weights.shape[2]), torch.zeros(groups, trials * rows)
    for block in curvature:
        exact = (block.take(weights).mT.repeat(1, 1, trials) * factors).add_(zeros)
        held, free = pruned if apart is None else apart, torch.ones(1, exact.shape[1], 1)
        if held is not None:
            free = ~block.take(held).mT.repeat(1, 1, trials)
        if apart is not None:
            exact = exact.where(free, table[zeros.long()])  # Held on the level that it aims at, it cannot miss.
        rounded, error = _round_block(exact, block.lower, table, zeros, free * (_CELLS / 2 - 1))
        block.put(chosen, rounded.sub_(zeros).div_(2).mT)
        errors += error
    return chosen.unflatten(1, (trials, rows)), errors.view_as(scales) * (scales / 2).square()


def _round_block(exact: Tensor, lower: Tensor, table: Tensor, zeros: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """`exact` is `[groups, columns, rows]`. Columns go from last to first. No aim lies beyond `reach` of zero."""
    pivots = lower.diagonal(dim1=1, dim2=2)
    misses, error = torch.zeros_like(exact), torch.zeros_like(exact[:, 0])
    for end in range(exact.shape[1], 0, -_STRIP):
        strip = slice(max(end - _STRIP, 0), end)
        shares = (lower[:, strip.start :, strip] / pivots[:, None, strip]).mT
        width = shares.shape[1]
        aims = torch.baddbmm(exact[:, strip], shares[:, :, width:], misses[:, end:])
        # Columns yet to come have missed by nothing, so each step can take the strip's whole product.
        done = misses[:, strip]
        bounds = zeros - reach[:, strip], zeros + reach[:, strip]
        parts = (aims, shares[:, :, :width].contiguous(), exact[:, strip], done, *bounds)
        for aim, share, wanted, miss, low, high in reversed(list(zip(*(p.split(1, 1) for p in parts), strict=True))):
            torch.sub(wanted, table.take(aim.baddbmm_(share, done).clamp(low, high).long()), out=miss)
        error += (aims.sub_(exact[:, strip]).add_(done) * pivots[:, strip, None]).square_().sum(1)
    return exact.sub_(misses).round_(), error
