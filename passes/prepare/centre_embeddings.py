import numpy as np

from qcompress.model.graph import Model, values_of
from qcompress.model.layers import find_layers, is_row_lookup
from qcompress.passes.builder import Builder
from qcompress.quantizers.zeros import is_pruned

_WORTHWHILE_SHARE = 0.1


def centre_embeddings(model: Model) -> None:
    """Take what all rows of an embedding share out of the table, so that its bits go to how they differ.

    before:  Gather(table) -------------------->
    after:   Gather(table - mean) --> Add(mean) -->

    Left alone: a shared or pruned table, and one whose mean holds little of its power.
    """
    builder, top_level = Builder(model.graph), {id(node) for node in model.graph.nodes}
    for layer in find_layers(model.graph):
        if not is_row_lookup(layer.node) or len(layer.weight.outputs) > 1 or id(layer.node) not in top_level:
            continue
        table = values_of(layer.weight)
        mean = table.mean(0, np.float64).astype(table.dtype)
        shared_power = np.square(mean, dtype=np.float32).mean() / (np.square(table, dtype=np.float32).mean() + 1e-30)
        # A row of zeros is often padding, which the model may rely on.
        if len(table) >= 64 and shared_power > _WORTHWHILE_SHARE and table.any(1).all() and not is_pruned(table):
            layer.weight.values = table - mean
            rows, result = builder.reroute_output(layer.node)
            builder.add("Add", rows, mean, output=result)
