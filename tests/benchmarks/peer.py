"""onnxruntime's own quantizers as a command: peer.py KIND MODEL CALIBRATION OUTPUT"""

import sys

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


class Reader(quantization.CalibrationDataReader):
    def __init__(self, path):
        arrays = {name: array for name, array in np.load(path).items() if name != "labels"}
        count = len(next(iter(arrays.values())))
        self._feeds = ({name: array[[index]] for name, array in arrays.items()} for index in range(count))

    def get_next(self):
        return next(self._feeds, None)


def main(kind, model, calibration, output):
    reduce_range = kind.endswith("-reduced")
    if kind.startswith("dynamic"):
        quantization.quantize_dynamic(model, output, per_channel=True, reduce_range=reduce_range)
        return
    onnx.save(onnx.version_converter.convert_version(onnx.load(model), 21), output)
    if kind == "nbits":
        quantizer = MatMulNBitsQuantizer(output, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
        quantizer.process()
        quantizer.model.save_model_to_file(output)
        return
    quantization.quant_pre_process(output, output, skip_symbolic_shape=True)
    types = quantization.QuantType
    quantization.quantize_static(
        output,
        output,
        Reader(calibration),
        per_channel=True,
        activation_type=types.QUInt8,
        weight_type=types.QInt4 if kind == "int4" else types.QInt8,
        reduce_range=reduce_range,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
