"""An 8-bit KV cache: its storage, its operators, and their reference implementations.

Q and K are int8, and P and V are e4m3. A layer has these:
keys:         int8 [B, S, H, D]. A key is `keys * key_scale + key_mean`. A softmax ignores what all keys share
values:       e4m3 [B, S rounded up to 16, H, D], stored channel by channel and in the order of `value_places`.
              A value is `values * value_scale`. None may be NaN, not even past the live ones
key_mean, key_scale, value_scale:  float32 [B, H, D], which follow the video as `int8_scales.py` describes
counts:       int64 [2]: how many numbers did not fit, as they were not finite, and how many have been written
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.arithmetic import round_up
from .attention import choice, int8
from .attention.api import check_scale
from .attention.builtin import INT8_ON_GPU
from .attention.call import AttentionCall
from .attention.operators import as_ranges, check_ranges, on_host
from .attention.reference import MAX_LOGITS, host_parts
from .backends import kernels, like_first, pick_backend, register
from .checks import FLOATS, INDICES, Arguments, check_int, check_type, check_width
from .int8_scales import (
    INT8_MAX,
    KEY_HEADROOM,
    LEAST_SCALE,
    VALUE_HEADROOM,
    rescale_keys,
    rescale_values,
    widen_extremes,
)
from .kv_cache import frame_channels, is_per_head, qk_rope_torch
from .linear import E4M3, E4M3_MAX, OPS

VALUE_GROUP = 16  # values are permuted within groups of this many slots
LARGEST_WEIGHT = 256  # softmax weights are scaled up to this before rounding, so that small ones survive
BLOCK = 128  # the weights of this many keys are rounded relative to their own largest


class Int8Store:
    """The layers of an 8-bit cache, whose scales grow to fit every write.

    spare_slots:  further slots of keys, which attention never reads, but which are rescaled with the others
    """

    is_final = False  # if no keys will follow the first write, the scales need no headroom

    def __init__(
        self,
        layers: int,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        spare_slots: int = 0,
    ) -> None:
        B, S, H, D = shape
        self.dtype = dtype
        codes = torch.empty((layers, B, H, S + spare_slots, D), dtype=torch.int8, device=device).transpose(2, 3)
        self._key_codes = list(codes)
        self.all_keys, self.spare_keys = codes.split([S, spare_slots], 2)
        self._value_bytes = codes.new_empty((layers, B, H, D, round_up(S, VALUE_GROUP)), dtype=torch.uint8)
        self.keys = list(self.all_keys)
        self.values = list(self._value_bytes.view(E4M3).permute(0, 1, 4, 2, 3))
        self.counts = codes.new_empty(2, dtype=torch.int64)
        self._scales, self._extremes = codes.new_empty((2, layers, 3, B, H, D), dtype=torch.float32)
        self.key_mean, self.key_scale, self.value_scale = self._scales.unbind(1)
        self._key_low, self._key_high, self._value_peak = self._extremes.unbind(1)

    def begin_video(self, entry: int | None = None) -> None:
        """Reset the scales and values of one batch entry, or of all, for a new video."""
        entries = slice(None) if entry is None else entry
        self._value_bytes[:, entries].zero_()  # the kernel gives up to 15 slots past the live ones a weight of 0
        self.key_mean[:, entries].zero_()
        self.key_scale[:, entries].fill_(LEAST_SCALE)
        self.value_scale[:, entries].fill_(LEAST_SCALE)
        self._key_low[:, entries].fill_(torch.inf)
        self._key_high[:, entries].fill_(-torch.inf)
        self._value_peak[:, entries].zero_()
        if entry is None:
            self.counts.zero_()

    def store(
        self,
        layer: int,
        qkv: Sequence[Tensor],
        places: Sequence[Tensor],
        norm: tuple[Tensor | None, Tensor | None, float],
        backend: str,
    ) -> Tensor:
        """Run `int8_write` on a layer, and return the rotated q. `places` are its slots, cos and sin."""
        slots = self.all_keys.shape[2]
        return OPS.int8_write.default(*qkv, *self.tensors(layer), *places, *norm, slots, self.is_final, backend)

    def tensors(self, layer: int) -> tuple[Tensor, ...]:
        """Return what `int8_write` writes to in a layer: keys, values, scales, extremes and counts."""
        return self._key_codes[layer], self.values[layer], self._scales[layer], self._extremes[layer], self.counts

    def attention(
        self,
        layer: int,
        q: Tensor,
        kv_len: Tensor,
        q_len: Tensor | None,
        out: Tensor | None,
        backend: str,
        key_ranges: Tensor | None = None,
        block_lists: Tensor | None = None,
    ) -> Tensor:
        """Attend from q [1, N, H, D] to one layer, and return [1, N, H*D].

        The videos follow each other in q, with `q_len` rows each, or else with equally many.
        """
        B, _, H, D = self.keys[layer].shape
        shape = (B, q.shape[1] // B, H, D) if q_len is None else q.shape
        out = q.new_empty(q.shape).flatten(2) if out is None else out
        cache = self.keys[layer], self.values[layer], kv_len, q_len, self.key_scale[layer], self.value_scale[layer]
        ranges = key_ranges, block_lists
        OPS.int8_cached_attention.default(q.view(shape), *cache, D**-0.5, backend, out.view(shape), *ranges)
        return out

    def read(self, layer: int, slots: int) -> tuple[Tensor, Tensor]:
        """Dequantise a layer's first `slots` keys and values, each [B, slots, H, D].

        Return them in the cache's dtype.
        """
        keys = self.keys[layer][:, :slots] * self.key_scale[layer][:, None] + self.key_mean[layer][:, None]
        values = (
            read_values(self.values[layer], torch.arange(slots, device=keys.device)) * self.value_scale[layer][:, None]
        )
        return keys.to(self.dtype), values.to(self.dtype)

    def state(self, entry: int, slots: int) -> dict[str, Tensor]:
        """Return views of one batch entry's first `slots` slots and its scales, for saving or restoring a stream."""
        return {
            "keys": self.all_keys[:, entry, :slots],
            "values": self._value_bytes[:, entry, ..., : round_up(slots, VALUE_GROUP)],
            "key_mean": self.key_mean[:, entry],
            "key_scale": self.key_scale[:, entry],
            "value_scale": self.value_scale[:, entry],
            "key_low": self._key_low[:, entry],
            "key_high": self._key_high[:, entry],
            "value_peak": self._value_peak[:, entry],
        }

    def saturation(self) -> Tensor:
        """Return the share of written numbers that did not fit and were stored as zero, as a tensor on the device."""
        return self.counts[0] / self.counts[1].clamp_min(1)


def value_places(slots: Tensor) -> Tensor:
    """Return where each slot's value is stored.

    Each 16 places hold the slots 0 1 8 9 2 3 10 11..., which is the order in which a wgmma's threads hold the weights.
    """
    return (slots & ~14) | ((slots & 6) << 1) | ((slots & 8) >> 2)


def read_values(values: Tensor, slots: Tensor) -> Tensor:
    """Read these slots of values [..., S, H, D], as float32 without their scale."""
    return values.view(torch.uint8).index_select(-3, value_places(slots)).view(E4M3).float()


def zero_misfits(x: Tensor, limit: float, counts: Tensor) -> Tensor:
    """Return x with NaN and everything beyond ±limit set to zero, and add those to `counts`."""
    fits = x.abs() <= limit
    counts[0] += x.numel() - fits.sum()
    counts[1] += x.numel()
    return x.where(fits, 0)


def int8_attention_torch(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Compute one video's 8-bit attention in float32, as the reference implementation.

    q is [N, H, D], already multiplied by the keys' scales. `keys` and `values` are codes [S, H, D].
    """
    q = q.transpose(0, 1)
    q_scale = q.abs().amax(2, keepdim=True).clamp_min(1e-30) / INT8_MAX
    logits = (q / q_scale).round() @ keys.permute(1, 2, 0) * (q_scale * scale)
    blocks = F.pad(logits, (0, -len(keys) % BLOCK), value=-torch.inf).unflatten(2, (-1, BLOCK))
    block_max = blocks.amax(3, keepdim=True)
    p = blocks.sub_(block_max).exp_().mul_(LARGEST_WEIGHT)
    share = block_max.softmax(2)
    rounded = p.to(E4M3).float().mul_(share).flatten(2)[..., : len(keys)]
    out = rounded @ values.transpose(0, 1) / (p.sum(3, keepdim=True) * share).sum(2)
    return out.transpose(0, 1)


@register(like_first, mutates=("keys", "values", "scales", "extremes", "counts"))
def _int8_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    scales: Tensor,
    extremes: Tensor,
    counts: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    S: int,
    is_final: bool,
    backend: str,
) -> Tensor:
    """Fit the scales to packed rows [1, N, H, D], and then do what `qk_rope_kv_write` does.

    In `slots`, video b's slot s is b * S + s. `keys` may have spare slots after those S.
    """
    if is_per_head(k, q_weight, k_weight):
        raise ValueError("an 8-bit cache norms q and k over all heads; got a weight for each head alone")
    if q.numel() == 0:
        return q.new_empty(q.shape)
    turning = 0 if is_final else frame_channels(k.shape[3])
    headroom = 1.0 if is_final else KEY_HEADROOM
    if backend == "triton":
        slots = slots.contiguous()
        rule = S, turning, headroom, VALUE_HEADROOM
        rows = kernels().fit_int8_scales(k, v, keys, values, scales, extremes, slots, cos, sin, k_weight, eps, *rule)
        cache = keys[:, :S], values, scales, counts
        return kernels().int8_write(q, k, v, *cache, slots, rows, cos, sin, q_weight, k_weight, eps)

    k = qk_rope_torch(k.float(), cos, sin, k_weight, eps)
    for b in range(len(keys)):
        is_own = (slots >= b * S) & (slots < (b + 1) * S)
        own_slots = slots[is_own].long() - b * S
        if len(own_slots) == 0:
            continue
        own_k = k[is_own]
        own_v = v[is_own].float()
        widen_extremes(extremes[:, b], own_k, own_v, turning)
        rescale_keys(keys[b], scales[:, b], extremes[:, b], headroom)
        rescale_values(values[b], scales[:, b], extremes[:, b])

        centre, key_scale, value_scale = scales[:, b]
        keys[b, own_slots] = zero_misfits(((own_k - centre) / key_scale).round(), INT8_MAX, counts).to(torch.int8)
        codes = zero_misfits(own_v / value_scale, E4M3_MAX, counts).to(E4M3)
        values.view(torch.uint8)[b, value_places(own_slots)] = codes.view(torch.uint8)
    return qk_rope_torch(q, cos, sin, q_weight, eps)


def int8_write(*, keys: Tensor, backend: str = "auto", **tensors: Tensor) -> Tensor:
    """Call the engine's operator on a cache without spare slots, for its case in `specforce.bench`."""
    settings = {"eps": 1e-6, "S": keys.shape[1], "is_final": False, "backend": pick_backend(backend, keys.device)}
    return OPS.int8_write(keys=keys, **tensors, **settings)


@register(mutates=("out",))
def _int8_cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    kv_len: Tensor | None,
    q_len: Tensor | None,
    key_scale: Tensor,
    value_scale: Tensor,
    scale: float,
    backend: str,
    out: Tensor,
    key_ranges: Tensor | None,
    block_lists: Tensor | None,
) -> None:
    """Attend to an 8-bit cache. q and out are [B, N, H, D]; or with `q_len`, packed as [1, N, H, D]."""
    check_ranges(on_host(key_ranges))
    call = AttentionCall(q, keys, values, scale, kv_len, q_len, packed=q_len is not None, out=out)
    call = call._replace(key_ranges=key_ranges, block_lists=block_lists, k_scale=key_scale, v_scale=value_scale)
    pick_backend(backend, q.device)  # raises on an unknown backend
    if int8.takes_kernel(backend, q.device):
        choice.check_kernel(INT8_ON_GPU, "attention", q, keys, values)
        int8.run_int8(call)
        return
    out.zero_()
    for b, queries, (_, _, heads), ranges, _ in host_parts(call):
        if ranges:
            slots = torch.cat([torch.arange(x.start, x.stop, device=q.device) for x in ranges])
            codes = keys[b, slots, heads].float(), read_values(values[b, :, heads], slots)
            rows = max(1, MAX_LOGITS // codes[0][..., 0].numel())
            for part, its_out in zip(q[queries][0].split(rows), out[queries][0].split(rows), strict=True):
                its_out.copy_(int8_attention_torch(part * key_scale[b, heads], *codes, scale) * value_scale[b, heads])


class Int8KV(Int8Store):
    """An 8-bit KV cache for `int8_cached_attention`, which starts with k and v [B, N, H, D] in its first N slots.

    capacity:  the slots S of a cache that `write` may change. Without it the cache is read-only, with tighter scales
    """

    def __init__(self, k: Tensor, v: Tensor, capacity: int | None = None, *, backend: str = "auto") -> None:
        Arguments("B N H D", FLOATS, k=k).add("B N H D", v=v)
        B, N, H, D = k.shape
        check_width("k", H * D)
        if D % 2 or not k.numel():
            raise ValueError(f"k must hold keys of an even head width D; got {list(k.shape)}")
        self.backend = pick_backend(backend, k.device)
        if k.is_cuda and int8.takes_kernel(backend, k.device) and (problem := int8.int8_problem(k, k, v)):
            raise RuntimeError(f"an 8-bit cache cannot be used here: {problem}")
        super().__init__(1, (B, N if capacity is None else check_int("capacity", capacity, N), H, D), k.dtype, k.device)
        self.begin_video()
        self.is_final = capacity is None
        self.lengths = torch.zeros(B, dtype=torch.int32, device=k.device)  # each video's last written slot, plus 1
        self._write(k, v, torch.arange(N, device=k.device).expand(B, N))
        self.keys[0][:, N:] = 0

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """Quantise k and v [B, N, H, D] into their `slots` [B, N], in place. A slot outside [0, S) writes nothing.

        The scales grow to fit. NaN and infinity become zero, and `saturation()` counts them.
        """
        if self.is_final:
            raise ValueError("this cache has scales for its first keys alone; make it with a capacity to write others")
        args = self.check(k=k, v=v)
        args.add("B N", INDICES, slots=slots)
        self._write(k, v, slots)

    def _write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        B, S, H, D = self.keys[0].shape
        places = slots + S * torch.arange(B, device=k.device)[:, None]
        exists = (slots >= 0) & (slots < S)
        places = places.where(exists, -1).reshape(1, -1)
        if slots.numel():
            self.lengths.clamp_(min=(slots + 1).where(exists, 0).amax(1).int())
        k, v = (x.detach().reshape(1, -1, H, D) for x in (k, v))
        cos, sin = (k.new_full((), x, dtype=torch.float32).expand(*places.shape, D // 2) for x in (1, 0))
        self.store(0, (k, k, v), (places, cos, sin), (None, None, 0.0), self.backend)

    def check(self, **rows: Tensor) -> Arguments:
        """Check that these tensors are floats [B, N, H, D] that match the cache's shape and device."""
        args = Arguments("B S H D", (torch.int8,), cache=self.keys[0])
        args.add("B N H D", FLOATS, **rows)
        return args


def int8_attention(
    q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None = None, backend: str = "auto"
) -> Tensor:
    """Quantise k and v [B, S, H, D] to 8 bits, attend to them from q [B, N, H, D], and return [B, N, H, D].

    The relative error is about 4 %.

    backend:  "triton" is a kernel for sm_89, sm_90 or sm_120, which "auto" means on any GPU. "torch" is the slow
              reference implementation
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
    """Attend from q [B, N, H, D] to an 8-bit cache of S slots, and return [B, N, H, D].

    By default each video attends to its slots up to the last one that has been written. `active_attention` describes
    `kv_len` and `key_ranges`, and `int8_attention` describes `backend`.
    """
    check_type("cache", cache, Int8KV, "an Int8KV")
    args = cache.check(q=q)
    keys, lengths = args.number("kv_len", cache.lengths if kv_len is None else kv_len, INDICES)
    key_count = keys if type(keys) is int else check_int("kv_len", keys)
    if not 0 <= key_count <= args.sizes["S"]:
        raise ValueError(f"kv_len must be in [0, S={args.sizes['S']}]; got {keys}")
    key_ranges = as_ranges(key_ranges, args)
    out = q.new_empty(q.shape)
    codes = cache.keys[0][:, : keys if lengths is None else None], cache.values[0], lengths, None
    scales = cache.key_scale[0], cache.value_scale[0], check_scale(softmax_scale, q)
    torch.ops.specforce.int8_cached_attention(q, *codes, *scales, backend, out, key_ranges, None)
    return out


@register(like_first)
def _int8_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
    if not (q.numel() and k.numel()):
        return q.new_zeros(q.shape)
    return int8_cached_attention(q, Int8KV(k, v, backend=backend), softmax_scale=scale, backend=backend)
