"""RoPE's angles, and the writes to a KV cache."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .attention.operators import Integers, as_tensor, check_cache_index, on_host
from .backends import register
from .checks import FLOAT32, FLOATS, INDICES, Arguments, broadcast_axes, check_groups, check_width
from .norm import rms_norm_torch

BASE = 10000.0  # Wan's


def rope_angles(
    positions: Tensor, head_dim: int, *, base: float = BASE, split: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines, float32 [B, N, D/2], for positions [B, N, 3]: frame, y and x.

    split:  how many of a head's values follow each axis. By default it is Wan's: 2 * (D // 6) each for y and
            x, and the rest for the frame. Pair n of a part d wide turns by `position * base ** (-2n / d)`

    Positions may be fractional. Angles are computed in float64, so a late frame is as exact as the first.
    """
    Arguments("B N 3", (*INDICES, *FLOATS, torch.float64), positions=positions)
    if not isinstance(head_dim, int) or head_dim < 2 or head_dim % 2:
        raise ValueError(f"head_dim must be a positive even integer; got {head_dim!r}")
    if not isinstance(base, Real) or not 0 < float(base) < math.inf:
        raise ValueError(f"base must be a positive number; got {base!r}")
    split = None if split is None else check_split("split", split, head_dim)
    return torch.ops.specforce.rope_angles(positions, head_dim, float(base), split)


def check_split(name: str, split: Sequence[int], head_dim: int) -> tuple[int, ...]:
    is_three = isinstance(split, Sequence) and len(split) == 3
    if not is_three or any([type(part) is not int or part < 0 or part % 2 for part in split]) or sum(split) != head_dim:
        raise ValueError(f"{name} must be three even widths that add up to a head's {head_dim}; got {split!r}")
    return tuple(split)


def frame_channels(head_dim: int) -> int:
    """Return how many of a head's first channels RoPE rotates by the frame index."""
    return head_dim - 4 * (head_dim // 6)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the adjacent pairs of float32 x [B, N, H, D] by angles that broadcast to [B, N, D/2]."""
    if torch.compiler.is_compiling():  # complex numbers are the quickest in eager mode, but Inductor cannot fuse them
        even = x[..., 0::2]
        odd = x[..., 1::2]
        cos = cos.unsqueeze(-2)
        sin = sin.unsqueeze(-2)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    if x.storage_offset() % 2 or not x.is_contiguous():  # a complex view needs aligned pairs
        x = x.clone(memory_format=torch.contiguous_format)
    pairs = torch.view_as_complex(x.view(-1, 2)).view(*x.shape[:-1], x.shape[-1] // 2)
    return torch.view_as_real(pairs * torch.complex(cos, sin).unsqueeze(-2)).flatten(-2).contiguous()


def _fake(positions: Tensor, head_dim: int, *_: object) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty((*positions.shape[:2], head_dim // 2), dtype=torch.float32)
    return cos, torch.empty_like(cos)


@register(_fake)
def _rope_angles(
    positions: Tensor, head_dim: int, base: float = BASE, split: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    spatial = 2 * (head_dim // 6)
    parts = []
    for axis, width in enumerate(split or (frame_channels(head_dim), spatial, spatial)):
        pairs = width // 2
        exponents = torch.arange(pairs, dtype=torch.float64, device=positions.device) / pairs
        parts.append(positions[..., axis, None] * base**-exponents)
    angles = torch.cat(parts, -1).contiguous()
    return angles.cos().float(), angles.sin().float()


def rotate_keys(k: Tensor, cos: Tensor, sin: Tensor, *, out: Tensor | None = None, backend: str = "auto") -> Tensor:
    """Move keys that RoPE has rotated already to other positions, by the `rope_angles` of the difference.

    k:         [B, N, H, D], usually some slots of a cache
    cos, sin:  float32 [B or 1, N or 1, D/2]
    out:       like k, and may be k itself. Each call rounds once, so keep a copy of keys that move many times
    """
    args = Arguments("B N H D", FLOATS, k=k)
    B, N, H, D = k.shape
    check_width("k", H * D)
    if D % 2:
        raise ValueError(f"k must have an even head width D, as pairs are rotated; got {D}")
    args.sizes["D/2"] = D // 2
    args.add(f"{broadcast_axes(cos, 'B N')} D/2", FLOAT32, cos=cos, sin=sin)
    args.add("B N H D", out=out)
    if out is k:  # in place: a row is read before it is written
        del args.tensors["k"]
    args.writes("out")
    out = k.new_empty(k.shape) if out is None else out
    torch.ops.specforce.rotate_keys(k, cos.expand(B, N, -1), sin.expand(B, N, -1), out, backend)
    return out


@register(mutates=("out",), kernel="rotate_keys")
def rotate_keys_torch(k: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    out.copy_(rotate(k.float(), cos, sin))


def kv_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *, backend: str = "auto") -> None:
    """Store each row's key and value in its cache slot, in place.

    k, v:              [B, N, H, D]
    k_cache, v_cache:  [B, S, H, D], with the dtype and device of k
    slots:             integers [B, N], distinct within a video; one outside [0, S) writes nothing
    """
    args = Arguments("B N H D", FLOATS, k=k)
    args.add("B N H D", v=v)
    args.add("B S H D", k_cache=k_cache, v_cache=v_cache)
    args.add("B N", INDICES, slots=slots)
    check_width("k", k.shape[2] * k.shape[3])
    args.writes("k_cache", "v_cache")
    torch.ops.specforce.kv_write(k, v, k_cache, v_cache, slots, backend)


def qk_rope_kv_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    cache_index: Integers | None = None,
    backend: str = "auto",
) -> Tensor:
    """RMS-norm q and k, rotate both, store k and v as `kv_write` does, and return q [B, N, H, D], in one launch.

    q, k, v:             [B, N, H, D]. k, v and the caches may have fewer heads, Hkv, which divides H
    k_cache, v_cache:    [B, S, Hkv, D], written in place
    slots:               integers [B, N], distinct within a video; one outside [0, S) writes nothing
    cos, sin:            float32 [B, N, D/2], as from `rope_angles`; they rotate the adjacent pairs of every head
    q_weight, k_weight:  [H*D] and [Hkv*D] to norm over all heads, or both [D] to norm each head alone.
                         Without its weight a tensor is not normalised (pass ones for a plain norm)
    cache_index:         integers [B], each video's batch entry in caches [C, S, Hkv, D], as for `active_attention`
    """
    args = Arguments("B N H D", FLOATS, q=q)
    args.add("B N Hkv D", k=k, v=v)
    args.add("B S Hkv D" if cache_index is None else "C S Hkv D", k_cache=k_cache, v_cache=v_cache)
    _, _, H, D = q.shape
    check_width("q", H * D)
    check_groups("k", k, H)
    if D % 2:
        raise ValueError(f"k must have an even head width D, as pairs are rotated; got {D}")
    if cache_index is not None:
        cache_index = as_tensor("cache_index", cache_index, q.device, check_cache_index, len(k_cache))
    args.sizes.update({"D/2": D // 2, "H*D": H * D, "Hkv*D": k.shape[2] * D})
    args.add("B N", INDICES, slots=slots)
    args.add("B", INDICES, cache_index=cache_index)
    args.add("B N D/2", FLOAT32, cos=cos, sin=sin)
    per_head = is_per_head(q, q_weight) or is_per_head(k, k_weight)
    args.add("D" if per_head else "H*D", FLOATS, q_weight=q_weight)
    args.add("D" if per_head else "Hkv*D", FLOATS, k_weight=k_weight)
    args.writes("k_cache", "v_cache")
    if not torch.compiler.is_compiling():
        check_cache_index(on_host(cache_index), len(k_cache))
    arguments = q, k, v, k_cache, v_cache, slots, cos, sin, q_weight, k_weight, eps
    return torch.ops.specforce.qk_rope_kv_write(*arguments, cache_index, 1, backend)


@register(mutates=("k_cache", "v_cache"), kernel="kv_write")
def kv_write_torch(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Compute `kv_write` in PyTorch. This syncs with the host, so a CUDA graph cannot capture it."""
    for b, its_slots in enumerate(slots.long()):
        written = (its_slots >= 0) & (its_slots < k_cache.shape[1])
        rows = slice(None) if written.all() else written  # a slice spares the gather
        k_cache[b].index_copy_(0, its_slots[rows], k[b, rows])
        v_cache[b].index_copy_(0, its_slots[rows], v[b, rows])


def qk_rope_torch(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Norm and rotate q or k as `qk_rope_kv_write` does: all in float32, and rounded once."""
    wide = x.float()
    if weight is not None:
        wide = rms_norm_torch(wide if is_per_head(x, weight) else wide.flatten(2), weight, eps).view(x.shape)
    return rotate(wide, cos, sin).to(x.dtype)


def is_per_head(x: Tensor, *weights: Tensor | None) -> bool:
    """Return whether these weights norm each of the heads of x [B, N, H, D] alone."""
    return x.shape[2] > 1 and any([getattr(weight, "shape", None) == x.shape[3:] for weight in weights])


def _fake_queries(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, *arguments: Any) -> Tensor:
    copies = arguments[-2]
    return k_cache.new_empty((copies * q.shape[0], *q.shape[1:]))


@register(_fake_queries, mutates=("k_cache", "v_cache"), kernel="qk_rope_kv_write")
def qk_rope_kv_write_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    cache_index: Tensor | None,
    copies: int,
) -> Tensor:
    """Compute `qk_rope_kv_write` in PyTorch, with two options that only the engine uses.

    The caches may have a dtype of their own, which the result then has. The result holds `copies` of q one after
    another, because cuDNN reads one for each split of the keys.
    """
    q = qk_rope_torch(q, cos, sin, q_weight, eps).to(k_cache.dtype)
    k = qk_rope_torch(k, cos, sin, k_weight, eps).to(k_cache.dtype)
    entries = range(len(k)) if cache_index is None else cache_index.tolist()
    for b, entry in enumerate(entries):
        if 0 <= entry < len(k_cache):
            caches = k_cache[None, entry], v_cache[None, entry]
            kv_write_torch(k[None, b], v[None, b].to(v_cache.dtype), *caches, slots[None, b])
    return q if copies == 1 else q.repeat(copies, 1, 1, 1)


def prope_kv_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    matrices: Tensor,
    inverses: Tensor,
    *,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float = 1e-6,
    backend: str = "auto",
) -> Tensor:
    """Prepare HY-WorldPlay's two attentions as one with twice the heads: store keys and values, and return q.

    q and k are RMS-normed over each head. The first H heads get RoPE. With a row's matrix P, the others get
    `P^T q`, `P^-1 k` and `P^-1 v`; their part of attention's result then needs `project_heads` with P.

    q, k, v:             [B, N, H, D], where D is a multiple of 4
    k_cache, v_cache:    [B, S, 2H, D]. The result is [B, N, 2H, D]
    slots, cos, sin:     as for `qk_rope_kv_write`
    matrices, inverses:  float32 [B, N, 4, 4]
    q_weight, k_weight:  [D]
    """
    args = _check_heads("q", q, matrices)
    args.sizes.update({"2H": 2 * q.shape[2], "D/2": q.shape[3] // 2})
    args.add("B N H D", k=k, v=v)
    args.add("B S 2H D", k_cache=k_cache, v_cache=v_cache)
    args.add("B N", INDICES, slots=slots)
    args.add("B N D/2", FLOAT32, cos=cos, sin=sin)
    args.add("B N 4 4", FLOAT32, inverses=inverses)
    args.add("D", FLOATS, q_weight=q_weight, k_weight=k_weight)
    args.writes("k_cache", "v_cache")
    return torch.ops.specforce.prope_kv_write(
        q, k, v, k_cache, v_cache, slots, cos, sin, matrices, inverses, q_weight, k_weight, eps, backend
    )


def project_heads(x: Tensor, matrices: Tensor, *, backend: str = "auto") -> None:
    """Multiply every four values of x [B, N, H, D] by their row's matrix, float32 [B, N, 4, 4], in place."""
    _check_heads("x", x, matrices).writes("x")
    torch.ops.specforce.project_heads(x, matrices, backend)


def project(x: Tensor, matrices: Tensor) -> Tensor:
    B, N, H, D = x.shape
    return (x.float().reshape(B, N, H * D // 4, 4) @ matrices.mT).view(x.shape)


def _check_heads(name: str, x: Tensor, matrices: Tensor) -> Arguments:
    args = Arguments("B N H D", FLOATS, **{name: x})
    args.add("B N 4 4", FLOAT32, matrices=matrices)
    if x.shape[3] % 4:
        raise ValueError(f"{name} must have a head width D that is a multiple of 4; got {x.shape[3]}")
    check_width(name, x.shape[3])
    return args


@register(lambda q, k, v, x, *_: x.new_empty(q.shape[:2] + x.shape[2:]), ("k_cache", "v_cache"), "prope_kv_write")
def prope_kv_write_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    matrices: Tensor,
    inverses: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
) -> Tensor:
    """Compute `prope_kv_write` in PyTorch. The engine's caches may have their own dtype, which the result then has."""

    def both(plain: Tensor, camera: Tensor) -> Tensor:
        return torch.cat([plain.to(k_cache.dtype), camera.to(k_cache.dtype)], 2)

    q = rms_norm_torch(q.float(), q_weight, eps)
    k = rms_norm_torch(k.float(), k_weight, eps)
    keys = both(rotate(k, cos, sin), project(k, inverses))
    kv_write_torch(keys, both(v, project(v, inverses)), k_cache, v_cache, slots)
    return both(rotate(q, cos, sin), project(q, matrices.mT)).contiguous()


@register(mutates=("x",), kernel="project_heads")
def project_heads_torch(x: Tensor, matrices: Tensor) -> None:
    x.copy_(project(x, matrices))
