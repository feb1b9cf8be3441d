"""The engine's cross-attention to the prompt, which includes the query's RMS norm."""

import torch
from torch import Tensor

from ..backends import register
from ..norm import rms_norm_torch
from .call import AttentionCall
from .reference import attention_torch


def cross_attention(
    q: Tensor,
    q_weight: Tensor,
    k: Tensor,
    v: Tensor,
    kv_len: Tensor,
    last_key_bias: Tensor,
    *,
    q_len: Tensor | None = None,
    eps: float = 1e-6,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """RMS-norm q over all its heads, and attend to each video's first `kv_len` keys. No argument is checked.

    q, out:         [B, N, H, D]; or with `q_len` [B], [1, N, H, D] that holds video after video. `out` is contiguous
    q_weight:       [H * D]
    k, v:           [B, S, H, D], with equal strides and a last stride of 1
    last_key_bias:  float32 [B], added to the logit of key `kv_len - 1`
    """
    out = q.new_empty(q.shape) if out is None else out
    torch.ops.specforce.cross_attention.default(q, q_weight, k, v, kv_len, q_len, last_key_bias, eps, out, backend)
    return out


@register(mutates=("out",), kernel="cross_attention")
def cross_attention_torch(
    q: Tensor,
    q_weight: Tensor,
    k: Tensor,
    v: Tensor,
    kv_len: Tensor,
    q_len: Tensor | None,
    last_key_bias: Tensor,
    eps: float,
    out: Tensor,
) -> None:
    normed = rms_norm_torch(q.flatten(2), q_weight, eps).view(q.shape)
    call = AttentionCall(normed, k, v, q.shape[3] ** -0.5, kv_len, q_len, last_key_bias, packed=q_len is not None)
    attention_torch(call._replace(out=out))
