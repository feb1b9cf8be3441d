"""PRoPE, the camera attention of HY-WorldPlay: a 4x4 matrix for each row acts on every four values of a head."""

import torch
from torch import Tensor

from .backends import register
from .checks import FLOAT32, FLOATS, INDICES, Arguments, check_width
from .kv_cache import kv_write_torch, rotate
from .norm import rms_norm_torch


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
    """Prepare two attentions as one with twice the heads: store their keys and values, and return q. One launch.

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
    """In place, multiply every four values of x [B, N, H, D] by their row's matrix, float32 [B, N, 4, 4]."""
    _check_heads("x", x, matrices).writes("x")
    torch.ops.specforce.project_heads(x, matrices, backend)


def project(x: Tensor, matrices: Tensor) -> Tensor:
    """The definition of `project_heads`, in float32."""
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
    """For the engine, the caches may have a dtype of their own, and the result has theirs."""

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
