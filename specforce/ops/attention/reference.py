"""The PyTorch reference implementations of the attention ops."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .call import AttentionCall
from .registry import deliver

MAX_LOGITS = 1 << 26  # the most logits that a reference implementation holds at once
FEW_KEYS = 32  # with fewer keys than a vector register holds, the CPU's fused attention turns NaN into zeros
UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Part(NamedTuple):
    """Neighbouring heads of one video that read the same keys."""

    video: int
    queries: tuple[slice, slice, slice]  # an index into q and the result: the video, its rows and these heads
    cache: tuple[slice, slice, slice]  # an index into the caches: the batch entry, every slot, and these heads
    ranges: list[slice]  # of slots, none of them empty
    has_last_key: bool


def host_parts(call: AttentionCall) -> Iterator[Part]:
    """Split a call into groups of heads that read the same keys. Lengths, indices and ranges are read to the host."""
    cache_entries, S, kv_heads, _ = call.k_cache.shape
    H = call.q.shape[2]
    counts = host_lengths(call.q_len, call.q)
    entries = range(len(counts)) if call.cache_index is None else call.cache_index.tolist()
    lengths = [S] * len(counts) if call.kv_len is None else host_lengths(call.kv_len, call.k_cache)
    given = [[[[0, S]]]] if call.key_ranges is None else call.key_ranges.tolist()
    group = H // max(kv_heads, 1)
    start = 0
    for b, (count, entry, length) in enumerate(zip(counts, entries, lengths, strict=True)):
        rows = (slice(0, 1), slice(start, start + count)) if call.packed else (slice(b, b + 1), slice(0, count))
        start += count
        own = given[b % len(given)]
        # With grouped-query attention and per-head ranges, a run of heads must stay within one KV head.
        keys = [(own[h % len(own)], h // group if group > 1 and len(own) > 1 else 0) for h in range(H)]
        for (pairs, _), run in itertools.groupby(range(H), keys.__getitem__):
            heads = list(run)
            cut = [slice(max(first, 0), min(stop, length)) for first, stop in pairs if 0 <= entry < cache_entries]
            ranges = [slots for slots in cut if slots.start < slots.stop]
            ranges.sort(key=lambda slots: slots.start)  # so that the last key, which has the bias, comes last
            cache = slice(entry, entry + 1), slice(None), slice(heads[0] // group, heads[-1] // group + 1)
            has_last_key = bool(ranges) and ranges[-1].stop == length
            yield Part(b, (*rows, slice(heads[0], heads[-1] + 1)), cache, ranges, has_last_key)


def attention_torch(call: AttentionCall) -> Tensor:
    """Compute any attention call in PyTorch, as the reference implementation. Fill `lse` for the rows that exist."""
    q = call.q
    if all(x is None for x in (call.kv_len, call.q_len, call.cache_index, call.lse, call.key_ranges)):
        return deliver(attend_torch(q, call.k_cache, call.v_cache, call.last_key_bias, call.scale), call.out)
    out = q.new_zeros(q.shape) if call.out is None else call.out.zero_()
    for part in host_parts(call):
        k, v = (_join(x[part.cache], part.ranges) for x in (call.k_cache, call.v_cache))
        bias = call.last_key_bias[None, part.video] if part.has_last_key and call.last_key_bias is not None else None
        out[part.queries] = attend_torch(q[part.queries], k, v, bias, call.scale)
        if call.lse is not None:
            call.lse.mT[part.queries] = _log_sum_exp(q[part.queries], k, bias, call.scale).mT
    return out


def _join(cache: Tensor, ranges: list[slice]) -> Tensor:
    """Return these ranges of slots: a view of a single range, or a copy of several that is stored head by head."""
    pieces = [cache.transpose(1, 2)[:, :, slots] for slots in ranges or [slice(0)]]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)).transpose(1, 2)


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
    """Reshape [B, N, H, D] to [B, kv_heads, rows, D]. Heads that share their keys become rows, so no key is copied."""
    return q.transpose(1, 2).unflatten(1, (kv_heads, -1)).flatten(2, 3)


def attend_torch(q: Tensor, k: Tensor, v: Tensor, last_key_bias: Tensor | None, scale: float) -> Tensor:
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
        with sdpa_kernel(UNPLANNED) if q.is_cuda else nullcontext():  # cuDNN would build a plan per row count
            out = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return out.reshape(B, H, N, D).transpose(1, 2).to(dtype).contiguous()


def host_lengths(lengths: Tensor | None, x: Tensor) -> list[int]:
    B, limit = x.shape[:2]
    return [limit] * B if lengths is None else [min(max(length, 0), limit) for length in lengths.tolist()]
