"""A ResNet's ONNX graph as a torch module of Brevitas layers, since Brevitas reads no ONNX."""

import torch
from brevitas import nn as qnn
from brevitas.quant import Int8WeightPerChannelFloatMSE, ShiftedUint8ActPerTensorFloat
from common import outer_layers
from onnx import helper, numpy_helper
from torch.nn import functional as F

OPERATORS = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Div": torch.div,
    "Relu": torch.relu,
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "GlobalAveragePool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "MaxPool": lambda x, kernel_shape, strides, pads, dilations, ceil_mode: F.max_pool2d(
        x, kernel_shape, strides, pads[:2], dilations, bool(ceil_mode)
    ),
}


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def quantized_layer(node, weight, bias, bits):
    """MSE scales for each channel of the weight, on all of its levels, and an 8-bit input."""
    given, (outputs, inputs, *kernel) = attributes(node), weight.shape
    quantizers = {
        "weight_quant": Int8WeightPerChannelFloatMSE.let(bit_width=bits, narrow_range=False),
        "input_quant": ShiftedUint8ActPerTensorFloat,
    }
    if node.op_type == "Gemm":
        layer = qnn.QuantLinear(inputs, outputs, **quantizers)
    else:
        layer = qnn.QuantConv2d(inputs, outputs, kernel, given["strides"], given["pads"][:2], **quantizers)
    layer.weight.data, layer.bias.data = weight, bias
    return layer


class Network(torch.nn.Module):
    def __init__(self, graph, bits):
        super().__init__()
        stored = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {node.output[0]: attributes(node)["value"] for node in graph.node if node.op_type == "Constant"}
        self.constants = {name: torch.tensor(numpy_helper.to_array(tensor)) for name, tensor in stored.items()}
        self.input, self.output = graph.input[0].name, graph.output[0].name
        self.layers, self.steps, outer = torch.nn.ModuleList(), [], outer_layers(graph)
        for node in graph.node:
            if node.op_type in ("Conv", "Gemm"):
                weight, bias = (self.constants[name] for name in node.input[1:])
                self.layers.append(quantized_layer(node, weight, bias, 8 if node in outer else bits))
                self.steps.append((self.layers[-1], node.input[:1], {}, node.output[0]))
            elif node.op_type != "Constant":
                self.steps.append((OPERATORS[node.op_type], node.input[:], attributes(node), node.output[0]))

    def forward(self, x):
        values = {**self.constants, self.input: x}
        for function, inputs, keywords, output in self.steps:
            values[output] = function(*(values[name] for name in inputs), **keywords)
        return values[self.output]
