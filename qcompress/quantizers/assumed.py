"""The input covariance to assume when there is no data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompress.quantizers.curvature import Curvature, T, factor

NEIGHBOUR_CORRELATION = T("NC", 0.6)
SQUARED_MEAN = T("SM", 0.4)


def assumed_curvature(weights: Tensor, kernel: Sequence[int]) -> Curvature:
    """Neighbouring taps are correlated, and all inputs share a positive mean, as after a ReLU.

    The mean makes rounding cancel each row's summed error, which is bias correction without knowing the mean's size.
    """
    taps = torch.ones(1, 1)
    for size in kernel:
        steps = torch.arange(size)
        taps = torch.kron(taps, NEIGHBOUR_CORRELATION ** (steps[:, None] - steps).abs())

    def covariance(span: slice) -> Tensor:
        columns = torch.arange(span.start, span.stop)
        channel, tap = columns // len(taps), columns % len(taps)
        prior = taps[tap][:, tap].mul_(channel[:, None] == channel).add_(SQUARED_MEAN)
        w = weights[:, :, span]
        w = w / w.norm(dim=2, keepdim=True).clamp(min=1e-30)
        g = w.mT @ w
        g = g / g.diagonal(dim1=1, dim2=2).mean(1)[:, None, None].clamp(min=1e-30)
        return prior + T("WW", 0.25) * g

    return factor(covariance, weights.shape[2], 0.01)
