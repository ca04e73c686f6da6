"""Each row's scale for given levels."""

import torch
from torch import Tensor

BINS = 1024
_REACHES = torch.logspace(-1.4, 0.1, 96)
"""Where the largest level may lie, as a share of the row's largest weight."""


class RowHistograms:
    """One pass over the weights prices every scale of every codebook."""

    def __init__(self, weights: Tensor, importance: Tensor) -> None:
        self._peaks = weights.abs().amax(-1).clamp(min=torch.finfo(torch.float32).tiny)
        bins = (weights / self._peaks[..., None]).add_(1).mul_(BINS / 2).round_().long()
        self._mass = weights.new_zeros(*self._peaks.shape, BINS + 1).scatter_add_(-1, bins, importance.expand_as(bins))

    def best_scales(self, levels: Tensor) -> Tensor:
        """The scales at which nearest rounding has the least weighted squared error."""
        ends = levels[[0, -1]].abs().clamp(min=1)
        steps = torch.cat([_REACHES / ends.max(), 1 / ends])
        positions = torch.linspace(-1, 1, BINS + 1)[:, None] / steps
        errors = ((positions - levels[nearest_codes(positions, levels)]) * steps).square()
        return self._peaks * steps[(self._mass @ errors).argmin(-1)]


def nearest_codes(values: Tensor, levels: Tensor) -> Tensor:
    return torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2)
