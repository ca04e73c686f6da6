"""AIMET-ONNX on a CNN: 4-bit weights with a scale a channel, by sequential MSE or AdaRound."""

import aimet_onnx
import numpy as np
import onnx
import torch
from aimet_onnx.quantsim import set_param_type
from common import command_line, feeds, outer_layers, with_int4
from onnx import numpy_helper

BATCH = 32  # What AdaRound takes of a batch in one step.


def without_overflow(model):
    """The same values with uint8 in place of int8 weights, whose products overflow on x86 without VNNI."""
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:  # Codes and their zero points move together.
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    return model


def main(args):
    torch.manual_seed(0)
    model, batches = with_int4(args.model), feeds(args.calibration, BATCH)
    outer = {node.name for node in outer_layers(model.graph)}
    scheme = "tf_enhanced" if args.method == "adaround" else "min_max"  # Sequential MSE searches from the full range.
    sim = aimet_onnx.QuantizationSimModel(
        model, param_type="int4", activation_type="int8", quant_scheme=scheme, dummy_input=batches[0]
    )
    set_param_type(sim, "int8", nodes_to_include=outer)
    if args.float_activations:
        for name in sim.activation_names:
            sim.qc_quantize_op_dict[name].enabled = False
    if args.method == "adaround":
        sim.compute_encodings(batches)
        aimet_onnx.apply_adaround(sim, batches, args.steps)
    else:
        aimet_onnx.apply_seq_mse(sim, batches)
    sim.compute_encodings(batches)
    exported = sim.to_onnx_qdq(prequantize_constants=True)  # Otherwise the weights stay float.
    onnx.save(exported if args.float_activations else without_overflow(exported), args.output)


if __name__ == "__main__":
    parser = command_line("seq-mse", "adaround")
    parser.add_argument("--steps", type=int, default=15_000, help="of AdaRound, for each layer")
    parser.add_argument("--float-activations", action="store_true")
    main(parser.parse_args())
