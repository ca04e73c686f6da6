"""onnxruntime's quantizers: static with a scale a channel, dynamic, and MatMulNBits with embeddings."""

import onnx
from common import command_line, feeds, with_int4
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


class Reader(quantization.CalibrationDataReader):
    def __init__(self, path):
        self._feeds = iter(feeds(path))

    def get_next(self):
        return next(self._feeds, None)


def static(args):
    onnx.save(with_int4(args.model), args.output)
    quantization.quant_pre_process(args.output, args.output, skip_symbolic_shape=True)
    types = quantization.QuantType
    quantization.quantize_static(
        args.output,
        args.output,
        Reader(args.calibration),
        per_channel=True,
        activation_type=types.QUInt8,
        weight_type=types.QInt4 if args.method == "int4" else types.QInt8,
        reduce_range=args.reduced,
    )


def dynamic(args):
    quantization.quantize_dynamic(args.model, args.output, per_channel=True, reduce_range=args.reduced)


def nbits(args):
    quantizer = MatMulNBitsQuantizer(
        with_int4(args.model),
        block_size=args.block,
        accuracy_level=args.accuracy_level,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(args.output)


if __name__ == "__main__":
    methods = {"int8": static, "int4": static, "dynamic": dynamic, "nbits": nbits}
    parser = command_line(*methods)
    parser.add_argument("--reduced", action="store_true", help="7-bit weights, which do not overflow without VNNI")
    parser.add_argument("--block", type=int, default=32)
    parser.add_argument("--accuracy-level", type=int, help="4 lets MatMulNBits compute in int8")
    args = parser.parse_args()
    methods[args.method](args)
