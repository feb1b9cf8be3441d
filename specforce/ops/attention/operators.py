"""The registered operators of attention. `segment_attention` is the engine's; the others are behind the public ops.

An operator that is given an optional `out` returns an empty tensor, because operators may not return their arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import kernels, register
from ..checks import INDICES, Arguments, broadcast_axes, check_apart, check_int, check_type
from .call import AttentionCall
from .choice import kernel_for
from .reference import attend_torch, host_lengths
from .registry import KERNELS, AttentionKernel

MAX_RANGES = 16
Integers = Tensor | Sequence[int]


def on_host(values: Tensor | None) -> list[Any] | None:
    return values.tolist() if values is not None and values.is_cpu else None


def as_tensor(
    name: str, values: Integers, device: torch.device, check: Callable[[list[int], int], None], limit: int
) -> Tensor:
    """Return `values` as a tensor.

    A list is checked against `limit` and copied to the device; a tensor is unchanged.
    """
    if isinstance(values, Tensor):
        return values
    check_type(name, values, (list, tuple, range), "a tensor or a list of integers")
    integers = [x if type(x) is int else check_int(f"each of {name}", x) for x in values]
    check(integers, limit)
    return torch.tensor(integers, dtype=torch.int64, device=device)


def check_cache_index(cache_index: list[int] | None, entries: int) -> None:
    for video, entry in enumerate(cache_index or []):
        if not 0 <= entry < entries:
            raise ValueError(
                f"cache_index must be in [0, C={entries}), the batch entries of k_cache; got {entry} at {video}"
            )


def check_offsets(offsets: list[int] | None, total: int) -> None:
    if not offsets:
        return
    if offsets[0] != 0 or offsets[-1] != total:
        raise ValueError(f"cu_seqlens_q must go from 0 to T={total}, the rows of q; got {offsets[0]} to {offsets[-1]}")
    for place in range(1, len(offsets)):
        if offsets[place] < offsets[place - 1]:
            raise ValueError(f"cu_seqlens_q must never fall; got {offsets[place]} after {offsets[place - 1]}")


def as_ranges(key_ranges: Any, args: Arguments) -> Tensor | None:
    """Check `key_ranges` against a call's other arguments, and return a tensor. A list is copied to their device."""
    if isinstance(key_ranges, (list, tuple)):
        try:
            listed = torch.tensor(key_ranges)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"key_ranges must hold integers, with as many ranges for each head: {error}") from None
        check_ranges(key_ranges if listed.shape[3:] == (2,) else None)
        key_ranges = listed.to(args.tensors["q"].device)
    args.add(f"{broadcast_axes(key_ranges, 'B H')} R 2", INDICES, key_ranges=key_ranges)
    if args.sizes.get("R", 0) > MAX_RANGES:
        raise ValueError(f"key_ranges must have at most {MAX_RANGES} ranges for a head; got {list(key_ranges.shape)}")
    return key_ranges


def check_ranges(key_ranges: Sequence[Any] | None) -> None:
    for ranges in [ranges for video in key_ranges or [] for ranges in video]:
        bounds = [bound for start, stop in ranges if start < stop for bound in (start, stop)]
        if bounds != sorted(bounds):
            raise ValueError(f"key_ranges must be ascending and disjoint for each head; got {ranges}")


def row_counts(cu_seqlens_q: Tensor, total: int) -> Tensor:
    """Return each video's count of rows, on the device. Whatever the offsets hold, the counts add up to `total`."""
    offsets = cu_seqlens_q.clamp(0, total)
    offsets[:1].zero_()
    offsets[-1:].fill_(total)
    return offsets.cummax(0).values.diff()


@register(lambda q, *rest: q.new_empty(q.shape if rest[-4] is None else 0), mutates=("out", "lse"))
def _active_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: Tensor | None,
    q_len: Tensor | None,
    last_key_bias: Tensor | None,
    cache_index: Tensor | None,
    key_ranges: Tensor | None,
    out: Tensor | None,
    lse: Tensor | None,
    scale: float,
    backend: str,
) -> Tensor:
    call = AttentionCall(q, k_cache, v_cache, scale, kv_len, q_len, last_key_bias)
    call = call._replace(cache_index=cache_index, key_ranges=key_ranges, out=out, lse=lse)
    _check_memory(call)
    check_ranges(on_host(key_ranges))
    kernel = kernel_for(backend, call)
    for buffer, nothing in ((out, 0), (lse, -torch.inf)):
        if buffer is not None and q_len is not None:  # a kernel leaves the other rows alone
            buffer.fill_(nothing)
    result = kernel.function(call)
    return result if out is None else q.new_empty(0)


@register(mutates=("out", "lse"))
def _varlen_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_len: Tensor | None,
    cache_index: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scale: float,
    backend: str,
) -> None:
    call = AttentionCall(q[None], k_cache, v_cache, scale, kv_len, packed=True, cache_index=cache_index, out=out[None])
    _check_memory(call)
    check_offsets(on_host(cu_seqlens_q), len(q))
    call = call._replace(q_len=row_counts(cu_seqlens_q, len(q)), lse=None if lse is None else lse[None])
    kernel_for(backend, call).function(call)


def _check_memory(call: AttentionCall) -> None:
    """Run the checks that need addresses or values, which a public op does not have while it is being compiled."""
    if call.out is not None:
        check_apart("out", call.out, {"q": call.q, "k_cache": call.k_cache, "v_cache": call.v_cache})
    check_cache_index(on_host(call.cache_index), len(call.k_cache))


@register(mutates=("out",))
def _masked_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    active: Tensor,
    kv_len: Tensor | None,
    out: Tensor,
    scale: float,
    backend: str,
) -> None:
    call = AttentionCall(q, k_cache, v_cache, scale, kv_len, out=out)
    kernel = kernel_for(backend, call._replace(q_len=active))  # the mask is a row count on the device
    if kernel.host_lengths:
        for b, keys in enumerate(host_lengths(kv_len, k_cache)):
            caches = k_cache[None, b, :keys], v_cache[None, b, :keys]
            out[b, active[b]] = attend_torch(q[None, b, active[b]], *caches, None, scale)[0]
    else:
        _, index, count = kernels().compact(active)
        kernel.function(call._replace(q_len=count, row_index=index))


def attend_segment(backend: str, call: AttentionCall) -> Tensor:
    """Run the engine's call on a kernel that it has chosen and checked already.

    The call passes through a registered operator, so that profilers, FLOP counters and `torch.compile` see it.
    """
    result = torch.ops.specforce.segment_attention.default(
        call.q,
        call.k_cache,
        call.v_cache,
        call.kv_len,
        call.q_len,
        call.q_copies,
        backend,
        call.out,
        call.key_ranges,
        call.block_lists,
    )
    return result if call.out is None else call.out


def segment_call(q: Tensor, k_cache: Tensor, v_cache: Tensor, **fields: Any) -> AttentionCall:
    """Build a call as the engine makes them: with the usual scale, and with packed rows if there is a `q_len`."""
    return AttentionCall(q, k_cache, v_cache, q.shape[3] ** -0.5, packed=fields.get("q_len") is not None, **fields)


@register(lambda q, *rest: q.new_empty(q.shape if rest[-3] is None else 0), mutates=("out",))
def _segment_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: Tensor | None,
    q_len: Tensor | None,
    q_copies: Tensor | None,
    backend: str,
    out: Tensor | None,
    key_ranges: Tensor | None,
    block_lists: Tensor | None,
) -> Tensor:
    call = segment_call(
        q,
        k_cache,
        v_cache,
        kv_len=kv_len,
        q_len=q_len,
        q_copies=q_copies,
        out=out,
        key_ranges=key_ranges,
        block_lists=block_lists,
    )
    result = KERNELS[backend].function(call)
    return result if out is None else q.new_empty(0)


def segment_attention(q: Any, k_cache: Any, v_cache: Any, kv_len: Any, q_len: Any, backend: str = "auto") -> Any:
    """Run the engine's attention call on a ragged batch, for its case in `specforce.bench`."""
    call = segment_call(q, k_cache, v_cache, kv_len=kv_len, q_len=q_len)
    return attend_segment(kernel_for(backend, call).name, call)


def list_key_blocks(
    kernel: AttentionKernel, q: Tensor, k_cache: Tensor, kv_len: Tensor, q_len: Tensor | None, key_ranges: Tensor
) -> Tensor:
    """Cut the ranges [layers, B or 1, H or 1, R, 2] of all layers into the kernel's tiles, in one launch.

    The other arguments are those that `segment_attention` will get. Returns each layer's `block_lists`.
    """
    assert kernel.tiles is not None
    tiles = kernel.tiles(q)
    block_lists = kernels().new_block_lists(tiles, len(key_ranges), len(k_cache), q.shape[2], k_cache)
    torch.ops.specforce.list_key_blocks.default(q, k_cache, kv_len, q_len, key_ranges, tiles, block_lists, "triton")
    return block_lists


@register(mutates=("block_lists",))
def _list_key_blocks(
    q: Tensor,
    k_cache: Tensor,
    kv_len: Tensor,
    q_len: Tensor | None,
    key_ranges: Tensor,
    tiles: Sequence[int],
    block_lists: Tensor,
    backend: str,
) -> None:
    """Fill `block_lists` on the Triton backend. The reference implementation needs none: it reads the ranges."""
    if backend == "triton" and q.numel():
        call = segment_call(q, k_cache, k_cache, kv_len=kv_len, q_len=q_len)
        kernels().list_blocks(call, kernels().Tiles(*tiles), key_ranges, block_lists)
