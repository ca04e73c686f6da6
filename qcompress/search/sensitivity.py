"""How much noise each weight's rounding would add to the model's outputs."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

import torch

from qcompress.calibrate.probe import Probe
from qcompress.model.layers import Layer
from qcompress.quantizers.curvature import T

END_LAYER_FACTOR = T("EL", 8.0)
"""Without data, all layers count the same but the first and last, whose errors nothing dilutes."""


def assumed_sensitivities(layers: Sequence[Layer]) -> dict[str, float]:
    ends = {layers[0].weight_name, layers[-1].weight_name}
    return {layer.weight_name: END_LAYER_FACTOR if layer.weight_name in ends else 1.0 for layer in layers}


def measured_sensitivities(layers: Sequence[Layer], probe: Probe) -> dict[str, float]:
    """A row's rounding noise follows its mean square weight and its input's variance; the probe gives its gain."""
    measured: dict[str, float] = defaultdict(float)
    for layer in layers:
        source, result = (probe.tensors.get(name) for name in (layer.node.inputs[0].name, layer.key))
        if layer.linear and source and result:
            matrices, groups = torch.from_numpy(layer.matrices()), layer.view.groups
            if len(source.variance) % groups == 0 and len(result.gain) == layer.view.rows:
                noise = matrices.square().sum(2) * source.variance.view(groups, -1).mean(1, keepdim=True)
                measured[layer.weight_name] += float((noise.flatten() @ result.gain).nan_to_num())
    typical = statistics.median(measured.values()) if measured else 1.0
    return {name: measured.get(name, typical * factor) for name, factor in assumed_sensitivities(layers).items()}
