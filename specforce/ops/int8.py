"""8-bit attention for other samplers: on floats, or on keys and values that were quantised once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .attention.api import check_scale
from .attention.operators import as_ranges, check_ranges, on_host
from .backends import like_first, pick_backend, register
from .checks import FLOATS, INDICES, Arguments, check_int, check_type, check_width
from .int8_cache import Int8Store


class Int8KV(Int8Store):
    """Keys and values [B, N, H, D] in 8 bits, in the first N slots. They set the scales of all that come later.

    capacity:  the slots of a cache that `write` may change. Without it the cache is final, and its scales are tighter
    """

    def __init__(self, k: Tensor, v: Tensor, capacity: int | None = None, *, backend: str = "auto") -> None:
        Arguments("B N H D", FLOATS, k=k).add("B N H D", v=v)
        B, N, H, D = k.shape
        check_width("k", H * D)
        if D % 2 or not k.numel():
            raise ValueError(f"k must hold keys of an even head width D; got {list(k.shape)}")
        self.backend = pick_backend(backend, k.device)
        super().__init__(1, (B, N if capacity is None else check_int("capacity", capacity, N), H, D), k.dtype, k.device)
        self.begin_video()
        self.set_scales(0, k.detach(), v.detach(), torch.arange(B, device=k.device), capacity is None)
        self.is_final = False
        self.write(k, v, torch.arange(N, device=k.device).expand(B, N))
        self.is_final = capacity is None
        self.keys[0][:, N:] = 0

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """As `kv_write`. A number beyond its scale is cut, and `saturation()` gives the share of those."""
        if self.is_final:
            raise ValueError("this cache has scales for its first keys alone; make it with a capacity to write others")
        args = self.check(k=k, v=v)
        args.add("B N", INDICES, slots=slots)
        B, S, H, D = self.keys[0].shape
        places = slots + S * torch.arange(B, device=k.device)[:, None]
        places = places.where((slots >= 0) & (slots < S), -1).reshape(1, -1)
        k, v = (x.detach().reshape(1, -1, H, D) for x in (k, v))
        cos, sin = (k.new_full((), x, dtype=torch.float32).expand(*places.shape, D // 2) for x in (1, 0))
        self.store(0, (k, k, v), (places, cos, sin), (None, None, 0.0), self.backend)

    def check(self, **rows: Tensor) -> Arguments:
        args = Arguments("B S H D", (torch.int8,), cache=self.keys[0])
        args.add("B N H D", FLOATS, **rows)
        return args


def int8_attention(
    q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None = None, backend: str = "auto"
) -> Tensor:
    """Quantise k and v [B, S, H, D], and attend to them from q [B, N, H, D]. The error is about 4 %.

    backend:  "triton" is the Hopper kernel, which "auto" takes where it runs. "torch" is its slow definition
    """
    Arguments("B N H D", FLOATS, q=q).add("B S H D", k=k, v=v)
    check_width("q", q.shape[2] * q.shape[3])
    return torch.ops.specforce.int8_attention(q, k, v, check_scale(softmax_scale, q), backend)


def int8_cached_attention(
    q: Tensor,
    cache: Int8KV,
    kv_len: int | Tensor | None = None,
    *,
    key_ranges: Tensor | Sequence[Any] | None = None,
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """The same on a cache. `kv_len` and `key_ranges` are those of `active_attention`."""
    check_type("cache", cache, Int8KV, "an Int8KV")
    args = cache.check(q=q)
    keys, lengths = args.number("kv_len", args.sizes["S"] if kv_len is None else kv_len, INDICES)
    if not 0 <= (keys if type(keys) is int else check_int("kv_len", keys)) <= args.sizes["S"]:
        raise ValueError(f"kv_len must be in [0, S={args.sizes['S']}]; got {keys}")
    key_ranges = as_ranges(key_ranges, args)
    if not torch.compiler.is_compiling():
        check_ranges(on_host(key_ranges))
    out = q.new_empty(q.shape)
    codes = cache.keys[0][:, : keys if lengths is None else None], cache.values[0], lengths, None
    scales = cache.key_scale[0], cache.value_scale[0], check_scale(softmax_scale, q)
    torch.ops.specforce.int8_cached_attention(q, *codes, *scales, backend, out, key_ranges)
    return out


@register(like_first)
def _int8_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
    if not (q.numel() and k.numel()):
        return q.new_zeros(q.shape)
    return int8_cached_attention(q, Int8KV(k, v, backend=backend), softmax_scale=scale, backend=backend)
