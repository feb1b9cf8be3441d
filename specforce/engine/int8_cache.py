"""The 8-bit KV cache of `attention="int8"`. `ops/int8_cache.py` has its tensors and scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.int8_cache import INT8_MAX, Int8Store, saturate
from .cache import AttentionCache, Norm, Shape, rotated_sink
from .segments import Segment, SinkRotation


class Int8Cache(Int8Store, AttentionCache):
    has_scales = True

    def __init__(
        self, layers: int, shape: Shape, dtype: torch.dtype, device: torch.device, sink_slots: int = 0
    ) -> None:
        super().__init__(layers, shape, dtype, device)
        self._sink = self.all_keys[:, :, :sink_slots]
        self._saved_sink = self._sink.new_empty(self._sink.shape)

    def write(self, layer: int, segment: Segment, qkv: Sequence[Tensor], norm: Norm, backend: str) -> Tensor:
        return self.store(layer, qkv, (segment.slots, segment.cos, segment.sin), norm, backend, segment.sets_scales)

    def attend(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None, backend: str) -> Tensor:
        kv_len = segment.attention.kv_len
        assert isinstance(kv_len, Tensor)
        return self.attention(layer, q, kv_len, segment.counts, out, backend)

    def rotate_sink(self, layer: int, rotation: SinkRotation) -> None:
        """The pairs that turn have no mean and share a scale, so the integers themselves are rotated."""
        turned = rotated_sink(self._saved_sink[layer], self._sink[layer], rotation).round()
        self._sink[layer].copy_(saturate(turned, INT8_MAX, self.counts))
