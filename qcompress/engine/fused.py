"""onnxruntime's own operators in decoders. Gradients must pass them, or the probe could not see the scores."""

import torch
from torch import Tensor
from torch.nn import functional as F

from qcompress.engine.arithmetic import layer_norm, rms_norm
from qcompress.engine.table import Op, require


def skip_rms_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _biased(x + skip, bias)
    return _with_sum(rms_norm(total, gain, epsilon=epsilon), total)


def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _biased(x + skip, bias)
    return _with_sum(layer_norm(total, gain, shift, epsilon=epsilon), total)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _with_sum(normed: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    """Between them lie two statistics, which onnxruntime leaves unset on a CPU."""
    return normed, total.new_empty(0), total.new_empty(0), total


def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    require(positions.ndim == 2 and (num_heads or x.ndim == 4 or not rotary_embedding_dim))
    heads = x if x.ndim == 4 else _split_heads(x, num_heads or x.shape[2] // (2 * cosines.shape[1]))
    turned = _rotated(heads, cosines[positions][:, None], sines[positions][:, None], interleaved)
    return turned if x.ndim == 4 else turned.transpose(1, 2).flatten(2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    width = 2 * cos.shape[-1]
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), x[..., width:]], -1)


def _split_heads(x: Tensor, count: int) -> Tensor:
    return torch.unflatten(x, 2, (count, -1)).transpose(1, 2)


def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lengths: Tensor,
    total: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    local_window_size: int = -1,
    softcap: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Tensor, ...]:
    """Of a prompt. Any padding follows it, so causality hides that from the real tokens."""
    tokens, counts = query.shape[1], [num_heads, kv_num_heads, kv_num_heads]
    require(int(total) == tokens and (past_key is None or not past_key.numel()) and all(x is None for x in others))
    require(not softcap and not 0 <= local_window_size < tokens)
    packed = query if key is None or value is None else torch.cat([query, key, value], 2)
    q, k, v = _split_heads(packed, sum(counts)).split(counts, 1)
    if do_rotary:
        assert cosines is not None and sines is not None
        q, k = (_rotated(x, cosines[:tokens], sines[:tokens], rotary_interleaved) for x in (q, k))
    result = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale or None, enable_gqa=True)
    return result.transpose(1, 2).flatten(2), k, v


FUSED_OPS: dict[str, Op] = {
    "SimplifiedLayerNormalization": rms_norm,
    "com.microsoft.BiasGelu": lambda x, bias: F.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: F.gelu(_biased(x, bias), approximate="tanh"),
    "com.microsoft.Gelu": F.gelu,
    "com.microsoft.GroupQueryAttention": group_query_attention,
    "com.microsoft.QuickGelu": lambda x, alpha=1.702: x * (alpha * x).sigmoid(),
    "com.microsoft.RotaryEmbedding": rotary_embedding,
    "com.microsoft.SkipLayerNormalization": skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": skip_rms_norm,
}
