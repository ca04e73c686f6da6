"""Elementwise ops, matrix products, reductions and normalisation."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from qcompress.engine.table import OPS, op, require

OPS.update(
    Abs=torch.abs,
    Add=torch.add,
    And=torch.logical_and,
    Atan=torch.atan,
    Ceil=torch.ceil,
    Cos=torch.cos,
    Equal=torch.eq,
    Erf=torch.erf,
    Exp=torch.exp,
    Floor=torch.floor,
    Greater=torch.gt,
    GreaterOrEqual=torch.ge,
    IsNaN=torch.isnan,
    Less=torch.lt,
    LessOrEqual=torch.le,
    Not=torch.logical_not,
    Or=torch.logical_or,
    Sign=torch.sign,
    Softsign=F.softsign,
    Mean=lambda *terms: reduce(torch.add, terms) / len(terms),
    HardSwish=F.hardswish,
    Log=torch.log,
    MatMul=torch.matmul,
    Mish=F.mish,
    Mul=torch.mul,
    Neg=torch.neg,
    Reciprocal=torch.reciprocal,
    Relu=torch.relu,
    Sigmoid=torch.sigmoid,
    Sin=torch.sin,
    Softplus=F.softplus,
    Sqrt=torch.sqrt,
    Sub=torch.sub,
    Tanh=torch.tanh,
    Where=torch.where,
    Max=lambda *terms: reduce(torch.maximum, terms),
    Min=lambda *terms: reduce(torch.minimum, terms),
    Sum=lambda *terms: reduce(torch.add, terms),
)


@op("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return a.div(b, rounding_mode=None if a.is_floating_point() else "trunc")


@op("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    require(base.is_floating_point())
    return base ** exponent.to(base.dtype)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.mT if transA else a) @ (b.mT if transB else b))
    return product if c is None else product + beta * c


@op("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else x.clamp(low, high)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return F.elu(x, alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gamma * F.elu(x, alpha)


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1) -> Tensor:
    return x * (alpha * x).sigmoid()


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@op("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    require(not exclusive and not reverse)
    return x.cumsum(int(axis), dtype=x.dtype)


@op("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    q_num_heads: int = 1,
    kv_num_heads: int = 1,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    """Without a cache."""
    require(not softcap and not (is_causal and mask is not None))
    heads = zip((query, key, value), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
    q, k, v = (x if x.ndim == 4 else x.unflatten(2, (count, -1)).transpose(1, 2) for x, count in heads)
    result = F.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=True)
    return result if query.ndim == 4 else result.transpose(1, 2).flatten(2)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@op("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes_input: Tensor | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    axes = axes if axes_input is None else axes_input.tolist()
    require(x.is_floating_point() and x.numel() and (axes or not noop_with_empty_axes))
    return function(x, dim=axes or tuple(range(x.ndim)), keepdim=bool(keepdims))


OPS.update(
    ReduceL2=partial(_reduce, torch.linalg.vector_norm),
    ReduceMax=partial(_reduce, torch.amax),
    ReduceMean=partial(_reduce, torch.mean),
    ReduceMin=partial(_reduce, torch.amin),
    ReduceSum=partial(_reduce, torch.sum),
)


@op("BatchNormalization")
def batch_norm(
    x: Tensor, gain: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **attrs: float
) -> Tensor:
    require(not attrs.get("training_mode"))
    return F.batch_norm(x, mean, variance, gain, shift, eps=epsilon)


@op("InstanceNormalization")
def instance_norm(x: Tensor, gain: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.instance_norm(x, weight=gain, bias=shift, eps=epsilon)


@op("LayerNormalization")
def layer_norm(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    scaled = F.layer_norm(x, x.shape[axis:], eps=epsilon) * gain
    return scaled if shift is None else scaled + shift


@op("RMSNormalization")
def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * gain


@op("GroupNormalization")
def group_norm(
    x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.group_norm(x, num_groups, gain, shift, epsilon)


@op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis, eps=1e-30)
