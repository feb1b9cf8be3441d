"""The 8-bit KV cache of `attention="int8"`, and how it gets its scales. `ops/int8_cache.py` describes its tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.fp8 import E4M3, E4M3_MAX
from ..ops.int8_cache import INT8_MAX, VALUE_GROUP, live_values, saturate
from ..ops.kv_cache import qk_rope_torch
from ..ops.rope import frame_channels
from .cache import AttentionCache, Norm, Shape, rotated_sink
from .segments import OPS, Segment, SinkRotation

# How far later numbers may exceed those that set the scales. It costs int8 precision, and e4m3 next to nothing.
KEY_HEADROOM = 1.5
VALUE_HEADROOM = 16
LEAST_PEAK = 1e-12


class Int8Cache(AttentionCache):
    """A slot is never written again for a new scale. So only a pass that writes every live slot sets the scales."""

    has_scales = True

    def __init__(
        self, layers: int, shape: Shape, dtype: torch.dtype, device: torch.device, sink_slots: int = 0
    ) -> None:
        B, S, H, D = shape
        self.dtype = dtype
        keys = torch.empty((layers, B, H, S, D), dtype=torch.int8, device=device).transpose(2, 3)
        self._value_bytes = keys.new_empty((layers, B, H, D, -(-S // VALUE_GROUP) * VALUE_GROUP), dtype=torch.uint8)
        self._all_keys = keys
        self.keys = list(keys)
        self.values = list(self._value_bytes.view(E4M3).permute(0, 1, 4, 2, 3))
        self._sink = keys[:, :, :sink_slots]
        self._saved_sink = keys.new_empty(self._sink.shape)

        self.key_mean = keys.new_empty((layers, B, H, D), dtype=torch.float32)
        self.key_scale = self.key_mean.new_empty((layers, B, H))
        self.value_scale = torch.empty_like(self.key_mean)
        self.counts = keys.new_empty(2, dtype=torch.int64)
        # The extremes of all the video's passes that have set scales, which differ from one timestep to the next.
        self._key_low = torch.empty_like(self.key_mean)
        self._key_high = torch.empty_like(self.key_mean)
        self._value_peak = torch.empty_like(self.key_mean)

    def begin_video(self, row: int | None = None) -> None:
        rows = slice(None) if row is None else row
        self._value_bytes[:, rows].zero_()  # the kernel gives up to 15 slots past the live ones a weight of 0
        self._key_low[:, rows].fill_(torch.inf)
        self._key_high[:, rows].fill_(-torch.inf)
        self._value_peak[:, rows].zero_()
        if row is None:
            self.counts.zero_()

    def write(self, layer: int, segment: Segment, qkv: Sequence[Tensor], norm: Norm, backend: str) -> Tensor:
        q, k, v = qkv
        q_weight, k_weight, eps = norm
        if segment.sets_scales is not None:
            rotated = qk_rope_torch(k.float(), segment.cos, segment.sin, k_weight, eps)
            self.set_scales(layer, rotated, v, segment.sets_scales)
        return OPS.int8_write.default(
            q, k, v, self.keys[layer], self.values[layer],
            self.key_mean[layer], self.key_scale[layer], self.value_scale[layer], self.counts,
            segment.slots, segment.cos, segment.sin, q_weight, k_weight, eps, backend,
        )  # fmt: skip

    def set_scales(self, layer: int, k: Tensor, v: Tensor, rows: Tensor) -> None:
        """From rotated keys and values [1, N, H, D] that hold as many tokens for each of the cache's `rows`."""
        H, D = self.key_mean.shape[2:]
        k = k.reshape(len(rows), -1, H, D)
        mean = k.mean(1)
        low, high = k.aminmax(dim=1)

        # RoPE turns some pairs with the frame. In a long video they point every way, so they have no mean to
        # remove, and each can grow to its pair's length.
        turning = frame_channels(D)
        lengths = torch.hypot(k[..., 0:turning:2], k[..., 1:turning:2]).amax(1)
        lengths = torch.stack([lengths, lengths], -1).flatten(-2)
        mean[..., :turning].zero_()
        low[..., :turning] = -lengths
        high[..., :turning] = lengths

        low = torch.minimum(self._key_low[layer][rows], low)
        high = torch.maximum(self._key_high[layer][rows], high)
        key_peak = torch.maximum(high - mean, mean - low).amax(2)
        value_peak = torch.maximum(self._value_peak[layer][rows], v.reshape(k.shape).abs().amax(1).float())
        for table, values in (
            (self._key_low, low),
            (self._key_high, high),
            (self._value_peak, value_peak),
            (self.key_mean, mean),
            (self.key_scale, key_peak.clamp_min(LEAST_PEAK) * (KEY_HEADROOM / INT8_MAX)),
            (self.value_scale, value_peak.clamp_min(LEAST_PEAK) * (VALUE_HEADROOM / E4M3_MAX)),
        ):
            table[layer].index_copy_(0, rows, values)

    def attend(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None, backend: str) -> Tensor:
        B, _, H, D = self.keys[layer].shape
        shape = (B, q.shape[1] // B, H, D) if segment.counts is None else q.shape
        out = q.new_empty(q.shape).flatten(2) if out is None else out
        OPS.int8_attention.default(
            q.view(shape), self.keys[layer], self.values[layer], segment.attention.kv_len, segment.counts,
            self.key_scale[layer], self.value_scale[layer], backend, out.view(shape),
        )  # fmt: skip
        return out

    def read(self, layer: int, slots: int) -> tuple[Tensor, Tensor]:
        keys = self.keys[layer][:, :slots] * self.key_scale[layer][:, None, :, None] + self.key_mean[layer][:, None]
        values = live_values(self.values[layer], slots) * self.value_scale[layer][:, None]
        return keys.to(self.dtype), values.to(self.dtype)

    def state(self, row: int, slots: int) -> dict[str, Tensor]:
        return {
            "keys": self._all_keys[:, row, :slots],
            "values": self._value_bytes[:, row, ..., : -(-slots // VALUE_GROUP) * VALUE_GROUP],
            "key_mean": self.key_mean[:, row],
            "key_scale": self.key_scale[:, row],
            "value_scale": self.value_scale[:, row],
            "key_low": self._key_low[:, row],
            "key_high": self._key_high[:, row],
            "value_peak": self._value_peak[:, row],
        }

    def rotate_sink(self, layer: int, rotation: SinkRotation) -> None:
        """The pairs that turn have no mean and share a scale, so the integers themselves are rotated."""
        turned = rotated_sink(self._saved_sink[layer], self._sink[layer], rotation).round()
        self._sink[layer].copy_(saturate(turned, INT8_MAX, self.counts))

    def saturation(self) -> Tensor:
        return self.counts[0] / self.counts[1].clamp_min(1)
