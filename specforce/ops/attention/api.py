"""Attention of the active rows against the cache of committed and active keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import like_first, register
from ..checks import (
    BOOL,
    FLOAT32,
    FLOATS,
    INDICES,
    Arguments,
    check_groups,
    check_int,
    check_shape,
    check_type,
    check_width,
)
from ..tuning import AttentionChoice
from .call import AttentionCall
from .choice import auto_choice
from .operators import Integers, as_ranges, as_tensor, check_cache_index, check_offsets

MAX_PARTS = 32  # each is an argument of the kernel


def active_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: int | Tensor | None = None,
    *,
    q_len: Tensor | None = None,
    last_key_bias: Tensor | float | None = None,
    softmax_scale: float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    cache_index: Integers | None = None,
    key_ranges: Tensor | Sequence[Any] | None = None,
    backend: str = "auto",
) -> Any:
    """Attend from each video's query rows to its first `kv_len` cache slots. Return [B, N, H, D], or `(out, lse)`.

    q:                 [B, N, H, D], the active rows only
    k_cache, v_cache:  [B, S, Hkv, D], where Hkv divides H; slots at and past `kv_len` may hold anything, NaN too
    kv_len:            an int, or integers [B] that are read on the device and clamped to [0, S]; no keys give zeros
    q_len:             integers [B]; rows at and past it cost nothing and are zero
    last_key_bias:     a float or float32 [B], added to the logit of key `kv_len - 1`; log(n) makes it count as n keys
    softmax_scale:     1 / sqrt(D) by default
    return_lse:        also return the logits' log-sum-exp: float32 [B, H, N], in the natural log, -inf without keys
    out:               [B, N, H, D] with any strides, to hold the result. It must share no memory with an input
    cache_index:       integers [B], each video's batch entry in caches [C, S, Hkv, D]. An index outside [0, C) raises;
                       but a tensor on the GPU is not read back, and there such a video has no keys
    key_ranges:        integers [B or 1, H or 1, R, 2]: a head reads only these R <= 16 ranges [start, stop) of slots.
                       They ascend, are disjoint, and are clamped to [0, kv_len). Other slots may hold NaN
    backend:           "auto", "triton", "hopper" or "torch". Also "cudnn" or a registered name, which take no tensor
                       lengths, bias, `return_lse`, `cache_index`, `key_ranges` or fewer heads in the caches
    """
    args = _check_queries(q, "B N H D")
    k_cache, v_cache, lengths, cache_index = _check_caches(args, k_cache, v_cache, kv_len, cache_index)
    last_key_bias = _bias(last_key_bias, q)
    args.add("B", INDICES, q_len=q_len)
    args.add("B", FLOAT32, last_key_bias=last_key_bias)
    args.add("B N H D", out=out)
    key_ranges = as_ranges(key_ranges, args)
    args.writes("out")
    if out is None and torch.compiler.is_compiling():  # Inductor fails on an operator that may write, but does not
        out = q.new_empty(q.shape)
    lse = _new_lse(q) if return_lse else None
    arguments = q, k_cache, v_cache, lengths, q_len, last_key_bias, cache_index, key_ranges, out, lse
    result = torch.ops.specforce.active_attention(*arguments, check_scale(softmax_scale, q), backend)
    out = result if out is None else out
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Integers,
    kv_len: int | Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    cache_index: Integers | None = None,
    backend: str = "auto",
) -> Any:
    """Attend from packed query rows, one video after another, to a KV cache. Return [T, H, D], or `(out, lse)`.

    q:                 [T, H, D]; video b has the rows from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`
    k_cache, v_cache:  [B, S, Hkv, D], where Hkv divides H
    cu_seqlens_q:      integers [B + 1] that go from 0 to T and never decrease. Others raise; but a tensor on the GPU is
                       not read back: its first counts as 0, its last as T, and each other is clamped to [previous, T]
    return_lse:        also return the log-sum-exp, float32 [H, T]
    out:               [T, H, D], to hold the result

    `active_attention` describes the other arguments.
    """
    args = _check_queries(q, "T H D")
    sizes = args.sizes
    cu_seqlens_q = as_tensor("cu_seqlens_q", cu_seqlens_q, q.device, check_offsets, sizes["T"])
    args.add("B+1", INDICES, cu_seqlens_q=cu_seqlens_q)
    if sizes["B+1"] < (2 if sizes["T"] else 1):
        raise ValueError(f"cu_seqlens_q must be [B+1], with a video for the rows of q; got {list(cu_seqlens_q.shape)}")
    sizes["B"] = sizes["B+1"] - 1
    check_shape(sizes, "C S Hkv D", k_cache=k_cache)
    if cache_index is None and sizes["C"] != sizes["B"]:
        raise ValueError(f"cu_seqlens_q must be [B+1] for the B={sizes['C']} videos of k_cache; got [{sizes['B+1']}]")
    k_cache, v_cache, lengths, cache_index = _check_caches(args, k_cache, v_cache, kv_len, cache_index)
    args.add("T H D", out=out)
    args.writes("out")
    out = q.new_empty(q.shape) if out is None else out
    lse = _new_lse(q) if return_lse else None
    arguments = q, k_cache, v_cache, cu_seqlens_q, lengths, cache_index, out, lse
    torch.ops.specforce.varlen_attention(*arguments, check_scale(softmax_scale, q), backend)
    return (out, lse) if return_lse else out


def masked_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    active: Tensor,
    kv_len: int | Tensor | None = None,
    *,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend from the rows of a dense q that a mask selects to a KV cache, and return [B, N, H, D].

    This is `active_attention` for samplers that keep dense tensors. Work follows the active count, with no host sync.

    q:                 [B, N, H, D]
    k_cache, v_cache:  [B, S, Hkv, D], of which the first `kv_len` slots are read
    active:            bool [B, N], the rows of q to compute
    out:               [B, N, H, D], whose other rows are left as they were; without it they are zero. It may be q
    """
    args = _check_queries(q, "B N H D")
    k_cache, v_cache, lengths, _ = _check_caches(args, k_cache, v_cache, kv_len, None)
    args.add("B N", BOOL, active=active)
    args.add("B N H D", out=out)
    if out is q:  # in place: a row is read before it is written
        del args.tensors["q"]
    args.writes("out")
    out = q.new_zeros(q.shape) if out is None else out
    torch.ops.specforce.masked_attention(
        q, k_cache, v_cache, active, lengths, out, check_scale(softmax_scale, q), backend
    )
    return out


def attention_choice(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: int | Tensor | None = None,
    *,
    q_len: Tensor | None = None,
    last_key_bias: Tensor | float | None = None,
    return_lse: bool = False,
    cache_index: Integers | None = None,
    key_ranges: Tensor | Sequence[Any] | None = None,
) -> AttentionChoice:
    """Return the kernel that `active_attention(backend="auto")` would run for these arguments, without running it.

    q is [B, N, H, D], and the caches are [B, S, Hkv, D]. The result has `.backend`, cuDNN's `.splits`, and a `.reason`.
    """
    args = _check_queries(q, "B N H D")
    k_cache, v_cache, lengths, cache_index = _check_caches(args, k_cache, v_cache, kv_len, cache_index)
    call = AttentionCall(q, k_cache, v_cache, check_scale(None, q), lengths, q_len, _bias(last_key_bias, q))
    lse = _new_lse(q) if return_lse else None
    return auto_choice(call._replace(cache_index=cache_index, lse=lse, key_ranges=as_ranges(key_ranges, args)))


def _new_lse(q: Tensor) -> Tensor:
    *batch, N, H, _ = q.shape
    return q.new_empty((*batch, H, N), dtype=torch.float32)


def _bias(last_key_bias: Tensor | float | None, q: Tensor) -> Tensor | None:
    if isinstance(last_key_bias, (int, float)):
        return torch.full((len(q),), last_key_bias, dtype=torch.float32, device=q.device)
    return last_key_bias


def check_scale(softmax_scale: float | None, q: Tensor) -> float:
    if softmax_scale is not None and not -math.inf < softmax_scale < math.inf:
        raise ValueError(f"softmax_scale must be finite; got {softmax_scale}")
    return q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale


def _check_queries(q: Tensor, pattern: str) -> Arguments:
    args = Arguments(pattern, FLOATS, q=q)
    if q.shape[-1] == 0:
        raise ValueError(f"q must have a head width D of at least 1; got {list(q.shape)}")
    return args


def _check_caches(
    args: Arguments, k_cache: Tensor, v_cache: Tensor, kv_len: int | Tensor | None, cache_index: Integers | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Check the cache's arguments, and return `(k_cache, v_cache, kv_len, cache_index)` as the operator takes them.

    An int `kv_len` is applied by slicing the caches, and comes back as None.
    """
    sizes = args.sizes
    args.add("B S Hkv D" if cache_index is None else "C S Hkv D", k_cache=k_cache, v_cache=v_cache)
    check_groups("k_cache", k_cache, sizes["H"])
    if cache_index is not None:
        cache_index = as_tensor("cache_index", cache_index, k_cache.device, check_cache_index, sizes["C"])
    lengths = kv_len if isinstance(kv_len, Tensor) else None
    args.add("B", INDICES, kv_len=lengths, cache_index=cache_index)
    if kv_len is None or lengths is not None:
        return k_cache, v_cache, lengths, cache_index
    keys = kv_len if type(kv_len) is int else check_int("kv_len", kv_len)
    if not 0 <= keys <= sizes["S"]:
        raise ValueError(f"kv_len must be in [0, S={sizes['S']}]; got {keys}")
    return k_cache[:, :keys], v_cache[:, :keys], None, cache_index


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor], *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Combine partial results over disjoint keys. Return the `(out, lse)` of attention over all of those keys.

    outs:  1 to 32 results of the same queries: each [B, N, H, D], or each [T, H, D] as from `varlen_attention`
    lses:  their natural log-sum-exps, float32 [B, H, N] or [H, T]. Where one is -inf, its result may hold anything
    """
    check_type("outs", outs, (list, tuple), "a list or tuple of tensors")
    check_type("lses", lses, (list, tuple), "a list or tuple of tensors")
    if not 1 <= len(outs) <= MAX_PARTS:
        raise ValueError(f"outs must have 1 to {MAX_PARTS} parts; got {len(outs)}")
    if len(lses) != len(outs):
        raise ValueError(f"lses must have as many parts as outs, {len(outs)}; got {len(lses)}")
    named_outs = {f"outs[{i}]": out for i, out in enumerate(outs)}
    named_lses = {f"lses[{i}]": lse for i, lse in enumerate(lses)}
    for name, part in {**named_outs, **named_lses}.items():
        check_type(name, part, Tensor, "a tensor")
    is_packed = outs[0].ndim == 3
    args = Arguments()
    for dtypes in (FLOATS, None):
        args.add("T H D" if is_packed else "B N H D", dtypes, **named_outs)
    args.add("H T" if is_packed else "B H N", FLOAT32, **named_lses)
    check_width("outs", args.sizes["D"])
    if not is_packed:
        return torch.ops.specforce.merge_attention(list(outs), list(lses), backend)
    out, lse = torch.ops.specforce.merge_attention([x[None] for x in outs], [x[None] for x in lses], backend)
    return out[0], lse[0]


@register(lambda outs, lses, backend: (like_first(outs[0]), like_first(lses[0])), kernel="merge_parts")
def merge_attention_torch(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute `merge_attention` in PyTorch, as its reference implementation: a float32 sum, rounded once."""
    stacked = torch.stack(list(lses))
    weights = stacked.softmax(0).mT[..., None]
    is_empty = stacked.isneginf().mT[..., None]
    total = outs[0].new_zeros(outs[0].shape, dtype=torch.float32)
    for part, out in enumerate(outs):
        total += (out * weights[part]).masked_fill(is_empty[part], 0)
    return total.to(outs[0].dtype), stacked.logsumexp(0).contiguous()
