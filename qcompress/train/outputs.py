"""What training does to a layer's output channels. It all folds back into the layer's scales and bias."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qcompress.model.graph import optional_input, values_of
from qcompress.model.layers import Layer
from qcompress.plan import Array, Use
from qcompress.train.phase import Phase

LEAST_VALUES = 16
"""A channel with fewer values in a batch has no statistics worth using."""

MOMENTUM = 0.1


class TrainedOutput(nn.Module):
    """A learned shift and, where the layer had one folded into it, a batch norm again."""

    correction: Tensor
    spread: Tensor
    centre: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, layer: Layer, use: Use, normed: bool) -> None:
        super().__init__()
        self._layer, self._normed, self._epsilon, rows = layer, normed, 0.0, layer.view.rows
        self._seen: list[tuple[Tensor, Tensor]] | None = []
        self.register_buffer(
            "correction", torch.zeros(rows) if use.correction is None else torch.tensor(use.correction)
        )
        for name in ("spread", "centre", "mean", "variance"):
            self.register_buffer(name, torch.zeros(rows))
        self.shift, self.gain = nn.Parameter(torch.zeros(rows)), nn.Parameter(torch.zeros(rows))

    def start(self) -> None:
        """Ends the measuring of the channels. The norm then starts out by changing nothing."""
        assert self._seen
        variances, means = (torch.stack(part) for part in zip(*self._seen, strict=True))
        self.mean, self.variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        self._epsilon, self._seen = 1e-4 * self.variance.mean().item() + 1e-20, None
        self.spread, self.centre = (self.variance + self._epsilon).sqrt(), self.mean.clone()

    def forward(self, output: Tensor, phase: Phase) -> Tensor:
        axis, rows = self._layer.channel_axis, self._layer.view.rows
        if self._seen is not None:
            self._seen.append(torch.var_mean(output.float().movedim(axis, -1).reshape(-1, rows), 0, correction=0))
        shift = torch.addcmul(self.correction, self.shift, self.spread)
        if self._normed and self._seen is None:
            live = phase.live and output.numel() >= LEAST_VALUES * rows
            gain = self.spread * self.gain.exp()
            return F.batch_norm(
                output, self.mean, self.variance, gain, self.centre + shift, live, MOMENTUM, self._epsilon
            )
        return output + shift.to(output.dtype).view(-1, *[1] * (output.ndim - 2 if axis == 1 else 0))

    def planned(self) -> tuple[Array, Array]:
        """Factors for the weight's scales, and the bias's correction."""
        shift = torch.addcmul(self.correction, self.shift, self.spread).numpy(force=True)
        if not self._normed:
            return np.ones_like(shift), shift
        factors = (self.spread * self.gain.exp() / (self.variance + self._epsilon).sqrt()).numpy(force=True)
        bias = 0 if (stored := optional_input(self._layer.node, 2)) is None else values_of(stored)
        moved = factors * (bias - self.mean.numpy(force=True)) + self.centre.numpy(force=True) - bias
        return factors, (shift + moved).astype(np.float32)
