"""What every emit pass works from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_graphsurgeon as gs

from qcompress.model.graph import node_key
from qcompress.passes.builder import Builder
from qcompress.plan import Array, Kernel, Plan, Range, Use


@dataclass(frozen=True)
class Wiring:
    builder: Builder
    plan: Plan
    nodes: dict[str, gs.Node]
    """By the Plan's keys, found before any pass renames an output."""

    @classmethod
    def of(cls, builder: Builder, plan: Plan) -> Self:
        return cls(builder, plan, {node_key(node): node for node in builder.graph.nodes})

    def uses(self, *kernels: Kernel) -> list[tuple[gs.Node, Use]]:
        return [(self.nodes[key], use) for key, use in self.plan.uses.items() if use.kernel in kernels]

    def round_trip(self, tensor: gs.Tensor, grid: Range, output: gs.Tensor | None = None) -> gs.Tensor:
        """tensor --> QuantizeLinear --> DequantizeLinear --> output"""
        parameters = scale_of(grid), np.array(grid.zero, np.uint8)
        codes = self.builder.add("QuantizeLinear", tensor, *parameters)
        return self.builder.add("DequantizeLinear", codes, *parameters, output=output)


def scale_of(grid: Range) -> Array:
    return np.array(grid.scale, np.float32)
