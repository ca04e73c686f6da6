"""Brevitas on a CNN: 4-bit weights with MSE scales, GPTQ and bias correction, and 8-bit activations."""

import onnx
import torch
from brevitas.export import export_onnx_qcdq
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.graph.gptq import gptq_mode
from brevitas_network import Network
from common import command_line, feeds

BATCH = 32


@torch.no_grad()
def main(args):
    network = Network(onnx.load(args.model).graph, bits=4).eval()
    batches = [torch.from_numpy(feed[network.input]) for feed in feeds(args.calibration, BATCH)]
    example = batches[0][:1]

    def show_data(model):
        for batch in batches:
            model(batch)

    network(example)  # The first call searches for the weights' scales.
    with calibration_mode(network):
        show_data(network)
    with gptq_mode(network, act_order=True, use_quant_activations=False) as gptq:
        for _ in range(gptq.num_layers):
            show_data(gptq.model)
            gptq.update()
    with bias_correction_mode(network):
        show_data(network)
    export_onnx_qcdq(
        network,
        example,
        args.output,
        input_names=[network.input],
        output_names=[network.output],
        dynamic_axes={name: {0: "N"} for name in (network.input, network.output)},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main(command_line("gptq").parse_args())
