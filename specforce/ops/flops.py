"""Useful FLOPs for `torch.utils.flop_counter.FlopCounterMode`. Attention counts real rows times live keys.

Counting reads lengths back from the device. Meta and fake tensors have none, and count as full.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from . import attention, int8_cache, kv_refresh, linear  # noqa: F401 (they define the operators)
from .attention.offsets import row_counts
from .attention.reference import host_videos

OPS = torch.ops.specforce


def _known(x: Tensor | None) -> Tensor | None:
    return None if x is None or x.is_meta or is_fake(x) else x


def _flops(q: Tensor, k: Tensor, kv_len: Tensor | None, q_len: Tensor | None, cache_index: Tensor | None = None) -> int:
    if _known(q_len) is None and _known(kv_len) is None and _known(cache_index) is None:
        return 4 * q.numel() * k.shape[1]
    videos = host_videos(q, k, _known(kv_len), _known(q_len), _known(cache_index))
    return 4 * sum(rows * keys for rows, _, keys in videos) * q.shape[2] * q.shape[3]


@register_flop_formula(OPS.active_attention, get_raw=True)
def _active(q: Tensor, k: Tensor, v: Tensor, kv_len: Tensor | None, q_len: Tensor | None, *_: Any, **__: Any) -> int:
    return _flops(q, k, kv_len, q_len)


@register_flop_formula(OPS.active_attention_into, get_raw=True)
def _active_into(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **__: Any) -> int:
    kv_len, q_len, _, cache_index = rest[:4]
    return _flops(q, k, kv_len, q_len, cache_index)


@register_flop_formula(OPS.varlen_attention, get_raw=True)
def _varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, *rest: Any, **__: Any) -> int:
    kv_len, cache_index = rest[:2]
    return _flops(q[None], k, kv_len, row_counts(cu_seqlens_q, q.shape[0]), cache_index)


@register_flop_formula(OPS.merge_attention, get_raw=True)
def _merge(outs: list[Tensor], *_: Any, **__: Any) -> int:
    return 2 * len(outs) * outs[0].numel()


@register_flop_formula(OPS.masked_attention, get_raw=True)
def _masked(q: Tensor, k: Tensor, v: Tensor, active: Tensor, kv_len: Tensor | None, *_: Any, **__: Any) -> int:
    return _flops(q, k, kv_len, active.sum(1))


@register_flop_formula([OPS.segment_attention, OPS.segment_attention_into, OPS.int8_attention], get_raw=True)
def _segment(q: Tensor, k: Tensor, v: Tensor, kv_len: Tensor | None, q_len: Tensor | None, *_: Any, **__: Any) -> int:
    return _flops(q[: len(k)], k, kv_len, q_len)  # q may repeat, once for each split of the keys


@register_flop_formula(OPS.scaled_linear, get_raw=True)
def _scaled_linear(x: Tensor, x_scales: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return 2 * x_scales.numel() * weight.numel()


@register_flop_formula(OPS.kv_refresh, get_raw=True)
def _kv_refresh(k: Tensor, v: Tensor, saved: Tensor, index: Tensor, *rest: Any, **__: Any) -> int:
    down, up, _ = rest[-3:]
    tokens = len(index) if _known(index) is None else int((index >= 0).sum())
    return 2 * tokens * (down.numel() + up.numel())


@register_flop_formula(OPS.linear_gelu, get_raw=True)
def _linear_gelu(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return 2 * len(x) * weight.numel()
