"""Useful FLOPs for `torch.utils.flop_counter.FlopCounterMode`. Attention counts real rows times live keys.

Counting reads lengths back from the device. Meta and fake tensors have none, and count as full.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from . import int8_cache, kv_refresh, linear  # noqa: F401 (they define the operators)
from .attention import api  # noqa: F401
from .attention.operators import row_counts
from .attention.reference import host_videos


def _known(x: Tensor | None) -> Tensor | None:
    return None if x is None or x.is_meta or is_fake(x) else x


def _flops(q: Tensor, k: Tensor, kv_len: Tensor | None, q_len: Tensor | None, cache_index: Tensor | None = None) -> int:
    if _known(q_len) is None and _known(kv_len) is None and _known(cache_index) is None:
        return 4 * q.numel() * k.shape[1]
    videos = host_videos(q, k, _known(kv_len), _known(q_len), _known(cache_index))
    return 4 * sum(rows * keys for rows, _, keys in videos) * q.shape[2] * q.shape[3]


def _segment(q: Tensor, k: Tensor, v: Tensor, kv_len: Tensor | None, q_len: Tensor | None, *_: Any) -> int:
    return _flops(q[: len(k)], k, kv_len, q_len)  # q may repeat, once for each split of the keys


def _varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, kv_len: Any, cache_index: Any, *_: Any) -> int:
    return _flops(q[None], k, kv_len, row_counts(cu_seqlens_q, q.shape[0]), cache_index)


def _kv_refresh(k: Tensor, v: Tensor, saved: Tensor, index: Tensor, *rest: Any) -> int:
    down, up, _ = rest[-3:]
    tokens = len(index) if _known(index) is None else int((index >= 0).sum())
    return 2 * tokens * (down.numel() + up.numel())


FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("segment_attention", "int8_attention"), _segment),
    "active_attention": lambda q, k, v, kv_len, q_len, bias, index, *_: _flops(q, k, kv_len, q_len, index),
    "masked_attention": lambda q, k, v, active, kv_len, *_: _flops(q, k, kv_len, active.sum(1)),
    "varlen_attention": _varlen,
    "merge_attention": lambda outs, *_: 2 * len(outs) * outs[0].numel(),
    "kv_refresh": _kv_refresh,
    "scaled_linear": lambda x, x_scales, weight, *_: 2 * x_scales.numel() * weight.numel(),
    "linear_gelu": lambda x, weight, *_: 2 * len(x) * weight.numel(),
}
for name, formula in FORMULAS.items():
    register = register_flop_formula(getattr(torch.ops.specforce, name), get_raw=True)
    register(lambda *args, formula=formula, **_: formula(*args))
