"""What every emit pass works from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_graphsurgeon as gs

from qcompress.choices import STORED_WIDTHS, Format
from qcompress.model.graph import constants, node_key
from qcompress.passes.builder import Builder
from qcompress.plan import SAFE_LEVEL, Array, Plan, Range, Use, Weight


@dataclass(frozen=True)
class Wiring:
    builder: Builder
    plan: Plan
    format: Format
    nodes: dict[str, gs.Node]
    """By the Plan's keys, found before any pass renames an output."""
    weights: dict[str, gs.Constant]
    """The float tensors of the Plan's weights, which have a type and a shape but no values."""

    @classmethod
    def of(cls, builder: Builder, plan: Plan, format: Format) -> Self:
        weights = {tensor.name: tensor for tensor in constants(builder.graph) if tensor.name in plan.weights}
        return cls(builder, plan, format, {node_key(node): node for node in builder.graph.nodes}, weights)

    def uses(self) -> list[tuple[gs.Node, Use]]:
        return [(self.nodes[key], use) for key, use in self.plan.uses.items()]

    def on_int8(self, use: Use) -> bool:
        """Whether a layer stands between Q/DQ pairs."""
        return self.format in ("packed", "qdq") and use.kernel in ("static", "dynamic")

    def zero_point(self, name: str) -> int:
        """Of a weight. uint8 weights cannot saturate, but int8 ones are faster, so only the widest levels pay."""
        is_wide = np.abs(self.plan.weights[name].grid.levels.astype(int)).max() > SAFE_LEVEL
        return (
            128 if is_wide and any(use.weight == name and self.on_int8(use) for use in self.plan.uses.values()) else 0
        )

    def round_trip(self, tensor: gs.Tensor, grid: Range, output: gs.Tensor | None = None) -> gs.Tensor:
        """tensor --> QuantizeLinear --> DequantizeLinear --> output"""
        parameters = scale_of(grid), np.array(grid.zero, np.uint8)
        codes = self.builder.add("QuantizeLinear", tensor, *parameters)
        return self.builder.add("DequantizeLinear", codes, *parameters, output=output)


def scale_of(grid: Range) -> Array:
    return np.array(grid.scale, np.float32)


def stored_width(weight: Weight, format: Format) -> int | None:
    """The narrowest of a format's plain integers that holds a weight, if any does."""
    levels = np.append(weight.grid.levels, weight.outliers.levels if weight.outliers else 0).astype(int)
    return next((bits for bits in STORED_WIDTHS[format] if max(levels.max() + 1, -levels.min()) <= 1 << bits - 1), None)
