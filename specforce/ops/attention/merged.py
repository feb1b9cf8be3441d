"""One layer's self-attention in a merged pass: a finished chunk's clean rows, and then the next chunk's rows."""

import torch
from torch import Tensor

from ..checks import FLOAT32, FLOATS, INDICES, Arguments, check_int
from ..kv_cache import qk_rope_kv_write
from .api import active_attention


def merged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    clean_rows: int,
    clean_kv_len: int | Tensor | None = None,
    kv_len: int | Tensor | None = None,
    *,
    q_len: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "auto",
) -> Tensor:
    """Run one layer's self-attention for a merged pass, and return [B, N, H, D].

    A merged pass runs a finished chunk's clean pass together with the next chunk's first step. This op writes the clean
    rows' keys and attends with them, and then does the same for the new chunk. The order matters: in a full window the
    new chunk overwrites slots that the clean rows must still see. Each half is a `qk_rope_kv_write` and an
    `active_attention`, which describe the other arguments.

    q, k, v:                   [B, N, H or Hkv, D]: `clean_rows` rows of the finished chunk, then those of the new one
    slots, cos, sin:           [B, N], and float32 [B, N, D/2], in the same order
    k_cache, v_cache:          [B, S, Hkv, D], written in place
    clean_kv_len, kv_len:      the slots that the clean rows attend to, and those that the new rows attend to
    q_len:                     integers [B]; the new rows at and past it are padding, and should have slot -1
    backend:                   "auto", "torch", "triton" or "hopper"
    """
    args = Arguments("B N H D", FLOATS, q=q)
    args.add("B N Hkv D", k=k, v=v)
    args.add("B S Hkv D", k_cache=k_cache, v_cache=v_cache)
    args.sizes["D/2"] = q.shape[3] // 2
    args.add("B N", INDICES, slots=slots)
    args.add("B N D/2", FLOAT32, cos=cos, sin=sin)
    args.add("B", INDICES, q_len=q_len)
    _check_count("clean_rows", clean_rows, args, "N")
    for name, length in (("clean_kv_len", clean_kv_len), ("kv_len", kv_len)):
        if isinstance(length, Tensor):
            args.add("B", INDICES, **{name: length})
        elif length is not None:
            _check_count(name, length, args, "S")
    write_backend = "triton" if backend == "hopper" else backend

    # The annotations are text, since torch 2.9 cannot compile a union that is built in a traced function.
    def write_and_attend(rows: slice, live: "int | Tensor | None", counts: "Tensor | None") -> Tensor:
        qkv = q[:, rows], k[:, rows], v[:, rows]
        placement = slots[:, rows], cos[:, rows], sin[:, rows]
        rotated = qk_rope_kv_write(
            *qkv, k_cache, v_cache, *placement, q_weight=q_weight, k_weight=k_weight, eps=eps, backend=write_backend
        )
        return active_attention(rotated, k_cache, v_cache, live, q_len=counts, backend=backend)

    if clean_rows == 0:
        return write_and_attend(slice(None), kv_len, q_len)
    clean = write_and_attend(slice(clean_rows), clean_kv_len, None)
    new = write_and_attend(slice(clean_rows, None), kv_len, q_len)
    return torch.cat([clean, new], 1)


def _check_count(name: str, count: int, args: Arguments, axis: str) -> None:
    """Check that `count` is in [0, axis].

    Call this before the first write, so that an error leaves the cache intact.
    """
    if type(count) is not int:
        count = check_int(name, count)
    if not 0 <= count <= args.sizes[axis]:
        raise ValueError(f"{name} must be in [0, {axis}={args.sizes[axis]}]; got {count}")
