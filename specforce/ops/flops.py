"""Useful FLOPs for torch's `FlopCounterMode`. Attention counts real rows times the keys that they read.

Counting reads lengths back from the device. Meta and fake tensors have none, and count as full.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from . import int8_cache, kv_refresh, library, linear  # noqa: F401 (they define the operators)
from .attention import api, cross  # noqa: F401
from .attention.call import AttentionCall
from .attention.operators import row_counts
from .attention.reference import host_parts


def _known(x: Tensor | None) -> Tensor | None:
    return None if x is None or x.is_meta or is_fake(x) else x


def _flops(q: Tensor, k: Tensor, kv_len: Any, q_len: Any, cache_index: Any = None, key_ranges: Any = None) -> int:
    kv_len, q_len, cache_index, key_ranges = map(_known, (kv_len, q_len, cache_index, key_ranges))
    if all(x is None for x in (kv_len, q_len, cache_index, key_ranges)):
        return 4 * q.numel() * k.shape[1]
    packed = q_len is not None and len(q_len) > len(q)
    call = AttentionCall(q, k, k, 1, kv_len, q_len, packed=packed, cache_index=cache_index, key_ranges=key_ranges)
    return 4 * sum(q[part.queries].numel() * (x.stop - x.start) for part in host_parts(call) for x in part.ranges)


def _segment(q: Tensor, k: Tensor, v: Tensor, kv_len: Tensor | None, q_len: Tensor | None, *rest: Any) -> int:
    return _flops(q, k, kv_len, q_len, key_ranges=rest[-2])


def _varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, kv_len: Any, cache_index: Any, *_: Any) -> int:
    return _flops(q[None], k, kv_len, row_counts(cu_seqlens_q, q.shape[0]), cache_index)


def _kv_refresh(k: Tensor, v: Tensor, saved: Tensor, index: Tensor, *rest: Any) -> int:
    down, up, _ = rest[-3:]
    tokens = len(index) if _known(index) is None else int((index >= 0).sum())
    return 2 * tokens * (down.numel() + up.numel())


FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("segment_attention", "int8_cached_attention"), _segment),
    "int8_attention": lambda q, k, *_: _flops(q, k, None, None),
    "active_attention": lambda q, k, v, kv_len, q_len, bias, *rest: _flops(q, k, kv_len, q_len, *rest[:2]),
    "masked_attention": lambda q, k, v, active, kv_len, *_: _flops(q, k, kv_len, active.sum(1)),
    "varlen_attention": _varlen,
    "cross_attention": lambda q, q_weight, k, v, kv_len, q_len, *_: _flops(q, k, kv_len, q_len),
    "merge_attention": lambda outs, *_: 2 * len(outs) * outs[0].numel(),
    "frame_attention": lambda q, k, v: 4 * q.numel() * k.shape[2],
    "kv_refresh": _kv_refresh,
    "scaled_linear": lambda x, x_scales, weight, *_: 2 * x_scales.numel() * weight.numel(),
    "linear_gelu": lambda x, weight, *_: 2 * len(x) * weight.numel(),
}
for name, formula in FORMULAS.items():
    register = register_flop_formula(getattr(torch.ops.specforce, name), get_raw=True)
    register(lambda *args, formula=formula, **_: formula(*args))
