"""NNCF: static int8, which has no 4-bit mode, and 4-bit matrix products with scale estimation."""

import nncf
import onnx
from common import command_line, feeds, with_int4
from nncf.quantization.range_estimator import RangeEstimatorParametersSet


def int8(args, samples):
    """On resnet20's calibration data, the default ranges and bias correction have three times this error."""
    return nncf.quantize(
        onnx.load(args.model),
        nncf.Dataset(samples),
        subset_size=len(samples),
        preset=nncf.QuantizationPreset.MIXED,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE,
            activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
            disable_bias_correction=True,
        ),
    )


def int4(args, samples):
    return nncf.compress_weights(
        with_int4(args.model),
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=32,
        dataset=nncf.Dataset(samples),
        subset_size=len(samples),
        scale_estimation=True,
    )


if __name__ == "__main__":
    methods = {"int8": int8, "int4": int4}
    args = command_line(*methods).parse_args()
    onnx.save(methods[args.method](args, feeds(args.calibration)), args.output)
