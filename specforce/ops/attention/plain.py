"""The backend `triton`: the portable attention kernel's tiles, and its launch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import backends
from ..backends import kernels
from ..tuning import FEW_ROWS, tuning_for
from .registry import AttentionCall

KERNEL_HEADS = range(8, 257, 8)
WIDEST_TUNED_HEAD = 128  # a tuning record's tiles would not fit wider ones into shared memory


def triton_tiles(q: Tensor) -> Any:
    _, N, _, D = q.shape
    tuning = tuning_for(q.device)
    tuned = tuning.few_row_tiles if N <= FEW_ROWS else tuning.many_row_tiles
    if tuned is not None and q.element_size() == 2 and D <= WIDEST_TUNED_HEAD:
        return tuned
    return kernels().pick_tiles(kernels().target.current(), N, q.element_size(), D)


def run_triton(call: AttentionCall, out: Tensor | None) -> Tensor:
    if problem := tuning_for(call.q.device).problem("triton"):
        raise RuntimeError(f"the Triton attention kernel cannot run: {problem}, and backend='torch' does without it")
    return launch_call(kernels().plain_attention, call, out, triton_tiles(call.q))


def launch_call(launcher: Callable[..., None], call: AttentionCall, out: Tensor | None, tiles: object) -> Tensor:
    q = call.q
    if out is None:
        leaves_rows = call.q_len is not None and not call.packed
        out = q.new_zeros(q.shape) if leaves_rows else q.new_empty(q.shape)
    rows = {"q_len": call.q_len, "index": call.row_index, "packed": call.packed, "lse": call.lse}
    keys = {"kv_len": call.kv_len, "last_key_bias": call.last_key_bias, "cache_index": call.cache_index}
    ranges = {"key_ranges": call.key_ranges, "block_lists": call.block_lists}
    launcher(q, call.k, call.v, out, call.scale, **rows, **keys, **ranges, tiles=tiles)
    return out


def triton_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return backends.triton_problem(q.device)
