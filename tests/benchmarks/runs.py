"""Which tool runs on which workload, with which settings."""

from pathlib import Path
from typing import NamedTuple

OURS = "qcompress"
FIXED_THRESHOLDS = Path(__file__).with_name("fixed_thresholds.toml")


class Run(NamedTuple):
    tool: str
    settings: str  # The options of `qcompress quantize`, or of the peer's script.

    def __str__(self):
        return f"{self.tool} {self.settings}"

    @property
    def is_int8(self):
        """Any other peer's run asks for 4-bit weights."""
        return self.settings.startswith(("int8", "dynamic"))


def ours(*settings):
    return [Run(OURS, each) for each in settings]


def onnxruntime(*settings):
    return [Run("onnxruntime", each) for each in settings]


WQ, WQ_ALONE = "--method wq --bits 4", "--method wq --bits 4, no data"
STATIC, TOKENS = onnxruntime("int8", "int8 --reduced", "int4"), onnxruntime("dynamic", "dynamic --reduced", "nbits")
RESULTS = {
    "resnet18": [*ours("--bits 4", "--bits 3", WQ, WQ_ALONE), *STATIC],
    "resnet20": [*ours("--bits 4", "--bits 3", "--bits 2", WQ, WQ_ALONE), *STATIC],
    "resnet20_bn": ours("--bits 4", "--bits 3", "--bits 2", WQ),
    "minilm": [*ours("--bits 4", "--format nbits", "--format nbits, no data", WQ, WQ_ALONE), *TOKENS],
    "distilbert": [*ours("--bits 4"), *TOKENS],
    "fastestdet": [*ours("--bits 8", "--bits 4"), *onnxruntime("int8 --reduced")],
}
USUAL = [*ours("--bits 4"), *onnxruntime("int8 --reduced")]
TRAINED = {
    "resnet20": ours(
        "--bits 4 --act-bits 4",
        *(f"--method llt --bits {bits} --act-bits {bits} --augment --epochs 20" for bits in (4, 3, 2)),
        f"--method llt --bits 2 --act-bits 2 --augment --epochs 20 --config {FIXED_THRESHOLDS}",
        "--method wq --bits 4 --act-bits 4 --augment --epochs 20",
    ),
    "resnet18": ours("--method llt --bits 4 --act-bits 4 --epochs 1"),
    "imdn": ours("--method llt --bits 4 --act-bits 4 --augment --epochs 20 --batch-size 8"),
    "pointnet": ours(
        *(f"--method llt --bits {bits} --act-bits {bits} --augment --epochs 15 --batch-size 16" for bits in (4, 2))
    ),
}

CNNS, TRANSFORMERS = ("resnet20", "resnet18"), ("minilm", "distilbert")
AIMET = [Run("AIMET", "seq-mse --float-activations"), Run("AIMET", "adaround --steps 2000")]
ON_CNNS = [*USUAL, Run("NNCF", "int8"), *onnxruntime("int4"), Run("Brevitas", "gptq")]
ON_TRANSFORMERS = [
    *ours("--bits 4"),
    *onnxruntime("dynamic --reduced", *(f"nbits --block {block} --accuracy-level 4" for block in (32, 128))),
    Run("NNCF", "int4"),
]
COMPARISON = {"resnet20": ON_CNNS + AIMET, "resnet18": ON_CNNS, **dict.fromkeys(TRANSFORMERS, ON_TRANSFORMERS)}
SLOW = {"resnet20": [Run("AIMET", "adaround --steps 15000")], "resnet18": AIMET}
