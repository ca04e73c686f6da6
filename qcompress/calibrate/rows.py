"""Samples a layer's inputs and outputs as rows of a linear regression."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qcompress.engine.spatial import Window
from qcompress.model.layers import Layer
from qcompress.quantizers.curvature import T

MAX_ROWS = T("MR", 32768)
_MAX_VALUES = T("MV", 48) << 20


class RowSampler:
    """Picks output positions at random, and reads the same ones from any tensor."""

    def __init__(self, layer: Layer, outputs: Sequence[Tensor], random: torch.Generator) -> None:
        self._layer = layer
        counts = [output.numel() // layer.view.rows for output in outputs]
        columns = layer.view.size // layer.view.rows
        wanted = min(MAX_ROWS, max(_MAX_VALUES // (columns * layer.view.groups), 2 * columns))
        share = min(wanted / max(sum(counts), 1), 1)
        self._picks = [torch.randperm(n, generator=random)[: math.ceil(n * share)].sort().values for n in counts]
        self.count = sum(map(len, self._picks))

    def outputs(self, batches: Sequence[Tensor]) -> Tensor:
        """`[groups, samples, rows]`"""
        return self._gather([torch.atleast_2d(batch).movedim(self._layer.channel_axis, -1) for batch in batches], 1)

    def inputs(self, batches: Sequence[Tensor]) -> Tensor:
        """`[groups, samples, columns]`"""
        node, kernel = self._layer.node, self._layer.view.shape[2:]
        if node.op != "Conv":
            return self.outputs(batches)
        patches = (Window.of(batch, kernel, node.attrs).patches(batch).movedim(1, 1 + len(kernel)) for batch in batches)
        return self._gather(patches, 1 + len(kernel))

    def _gather(self, batches: Iterable[Tensor], row_rank: int) -> Tensor:
        """Each batch has positions on its first axes and one row on its last `row_rank`."""
        rows, start = None, 0
        for batch, picks in zip(batches, self._picks, strict=True):
            if rows is None:
                rows = torch.empty(self.count, *batch.shape[-row_rank:])
            rows[start : start + len(picks)] = batch[torch.unravel_index(picks, batch.shape[:-row_rank])]
            start += len(picks)
        assert rows is not None
        return rows.view(self.count, self._layer.view.groups, -1).transpose(0, 1)


def channel_means(layer: Layer, batches: Sequence[Tensor]) -> Tensor:
    rows = [batch.movedim(layer.channel_axis, -1).reshape(-1, layer.view.rows) for batch in batches]
    return torch.stack([part.sum(0, dtype=torch.float32) for part in rows]).sum(0) / max(sum(map(len, rows)), 1)
