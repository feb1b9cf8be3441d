"""The plain PyTorch definitions of the attention ops."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .registry import AttentionCall, deliver

MAX_LOGITS = 1 << 26  # that a definition holds at once
FEW_KEYS = 32  # with less than a vector register of them, the CPU's fused attention turns NaN into zeros
UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_torch(call: AttentionCall, out: Tensor | None = None) -> Tensor:
    """The definition of every form. It reads lengths back from the device, and fills the rows' part of `lse`."""
    q = call.q
    if call.kv_len is None and call.q_len is None and call.cache_index is None and call.lse is None:
        return deliver(_attend(q, call.k, call.v, call.last_key_bias, call.scale), out)
    out = q.new_zeros(q.shape) if out is None else out.zero_()
    start = 0
    for b, (rows, cache_row, keys) in enumerate(host_videos(q, call.k, call.kv_len, call.q_len, call.cache_index)):
        video = slice(0, 1) if call.packed else slice(b, b + 1)
        own = slice(start, start + rows)
        k, v = (x[cache_row : cache_row + 1, :keys] for x in (call.k, call.v))
        bias = None if call.last_key_bias is None else call.last_key_bias[b : b + 1]
        out[video, own] = _attend(q[video, own], k, v, bias, call.scale)
        if call.lse is not None:
            call.lse[video, :, own] = _log_sum_exp(q[video, own], k, bias, call.scale)
        if call.packed:
            start += rows
    return out


def active_attention_torch(
    q: Tensor, k: Tensor, v: Tensor, kv_len: Tensor | None, q_len: Tensor | None, bias: Tensor | None, scale: float
) -> Tensor:
    return attention_torch(AttentionCall(q, k, v, scale, kv_len, q_len, bias))


def _log_sum_exp(q: Tensor, k: Tensor, last_key_bias: Tensor | None, scale: float) -> Tensor:
    B, N, H, _ = q.shape
    if q.numel() == 0 or k.shape[1] == 0:
        return q.new_full((B, H, N), -torch.inf, dtype=torch.float32)
    keys = k.float().permute(0, 2, 3, 1)
    parts = []
    for rows in _group_heads(q, k.shape[2]).split(max(1, MAX_LOGITS // k[..., 0].numel()), 2):
        logits = rows.float() @ keys * scale
        if last_key_bias is not None:
            logits[..., -1] += last_key_bias[:, None, None]
        parts.append(logits.logsumexp(3))
    return torch.cat(parts, 2).view(B, H, N)


def _group_heads(q: Tensor, kv_heads: int) -> Tensor:
    """[B, N, H, D] to [B, kv_heads, rows, D]: the heads that share their keys become rows, so no key is copied."""
    return q.transpose(1, 2).unflatten(1, (kv_heads, -1)).flatten(2, 3)


def _attend(q: Tensor, k: Tensor, v: Tensor, last_key_bias: Tensor | None, scale: float) -> Tensor:
    if q.numel() == 0 or k.shape[1] == 0:
        return q.new_zeros(q.shape)
    B, N, H, D = q.shape
    dtype = q.dtype
    bias = None
    if last_key_bias is not None:
        bias = F.pad(last_key_bias[:, None, None, None], (k.shape[1] - 1, 0))
        if not q.is_cpu:  # only the CPU's attention takes a float32 bias beside narrower inputs
            q, k, v = q.float(), k.float(), v.float()
    q = _group_heads(q, k.shape[2])
    k, v = (x.transpose(1, 2) for x in (k, v))
    if k.shape[2] < FEW_KEYS:
        logits = q.float() @ k.float().mT * scale
        out = (logits if bias is None else logits + bias).softmax(-1) @ v.float()
    else:
        with sdpa_kernel(UNPLANNED) if q.is_cuda else nullcontext():  # cuDNN would plan anew for each row count
            out = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return out.reshape(B, H, N, D).transpose(1, 2).to(dtype).contiguous()


def host_lengths(lengths: Tensor | None, x: Tensor) -> list[int]:
    B, limit = x.shape[:2]
    return [limit] * B if lengths is None else [min(max(length, 0), limit) for length in lengths.tolist()]


def host_videos(
    q: Tensor, k_cache: Tensor, kv_len: Tensor | None, q_len: Tensor | None, cache_index: Tensor | None
) -> list[tuple[int, int, int]]:
    """Each video's count of rows, its row of the cache and its count of keys, as the kernel reads them."""
    caches, S = k_cache.shape[:2]
    rows = host_lengths(q_len, q)
    cache_rows = range(len(rows)) if cache_index is None else cache_index.tolist()
    keys = [S] * len(rows) if kv_len is None else host_lengths(kv_len, k_cache)
    videos = zip(rows, cache_rows, keys, strict=True)
    return [(n, row, count) if 0 <= row < caches else (n, 0, 0) for n, row, count in videos]
