"""A pass is a list of segments. Products and norms run once over all rows; attention runs segment by segment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..cache import Buffers
from .config import WanConfig

# The engine builds its own arguments, so it calls the registered operators and skips the public checks.
OPS = torch.ops.specforce


@dataclass(frozen=True)
class Segment:
    """Rows that share a timestep and a window, packed video after video."""

    slots: Tensor  # [1, N], in the packed cache; -1 for padding
    cos: Tensor  # [1, N, D/2]
    sin: Tensor
    keys: int | Tensor  # the live slots of each video: a host count, or int32 [B]
    counts: Tensor | None = None  # int32 [B], each video's rows; None if all have as many
    clean: bool = False  # only its keys and values are wanted. Clean segments come first
    before_layer: Callable[[int], None] | None = None  # runs in each layer before the segment touches the cache
    image: Tensor | None = None  # a world model's further input channels, as tokens
    camera: Callable[[int], Tensor] | None = None  # a layer's scale and shift of these rows, [1, N, 2 * width]

    @property
    def rows(self) -> int:
        return self.slots.shape[1]


class Pass:
    """Everything that a block needs beyond its weights: the kernels, the caches and whose rows are whose."""

    def __init__(self, config: WanConfig, segments: Sequence[Segment], buffers: Buffers, backend: str) -> None:
        self.config, self.segments, self.buffers, self.backend = config, segments, buffers, backend
        self.segment_of_row: Tensor | None = None
        self.watch: Callable[[Tensor], object] | None = None  # is shown each branch's output, before its gate
        if len(segments) > 1:
            numbers = [torch.full_like(segment.slots, i) for i, segment in enumerate(segments)]
            self.segment_of_row = torch.cat(numbers, 1)

    def norm(
        self, x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        segments = self.segment_of_row
        if self.watch and update is not None:
            self.watch(update)
        if segments is not None and x.shape[1] < segments.shape[1]:  # the clean rows have left
            segments = segments[:, segments.shape[1] - x.shape[1] :]
        return OPS.residual_norm.default(x, update, gate, weight, bias, segments, self.config.eps, self.backend)

    def steer(self, layer: int, x: Tensor, update: Tensor, gate: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The residual stream after a world model's camera has scaled and shifted it; other models' as it came."""
        if self.segments[0].camera is None:
            return x, update, gate
        total, _ = self.norm(x, update, gate, gate, gate)  # for the sum alone, with each segment's gate
        segments = [segment for segment in self.segments if not self._stops(segment, layer)]
        for segment, rows in zip(segments, _split(total, segments), strict=True):
            assert segment.camera is not None
            scale, shift = segment.camera(layer).chunk(2, 2)
            rows.addcmul_(rows, scale).add_(shift)
        return total, None, None

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        """Self-attention, and the only way to the cache. Each segment attends before the next overwrites any slot."""
        config, outputs = self.config, []
        for segment, rows in zip(self.segments, _split(qkv, self.segments), strict=True):
            q, k, v = rows.view(1, -1, 3, config.num_heads, config.head_dim).unbind(2)
            if (attended := self.attend_segment(layer, segment, q, k, v, q_weight, k_weight)) is not None:
                outputs.append(attended)
        return _join(outputs) if outputs else qkv[:, :0]

    def attend_segment(
        self,
        layer: int,
        segment: Segment,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
    ) -> Tensor | None:
        """Write the segment's keys and attend, unless its rows stop here. Without weights, q and k are not normed."""
        cache = self.buffers.cache
        if segment.before_layer:
            segment.before_layer(layer)
        place = cache.packed_keys[layer], cache.packed_values[layer], segment.slots, segment.cos, segment.sin
        q = OPS.qk_rope_kv_write.default(q, k, v, *place, q_weight, k_weight, self.config.eps, self.backend)
        if self._stops(segment, layer):
            return None
        return self._attention(segment, q, cache.keys[layer], cache.values[layer], segment.keys)

    def attend_text(self, layer: int, q: Tensor, q_weight: Tensor) -> Tensor:
        text, segments = self.buffers.text, [segment for segment in self.segments if not self._stops(segment, layer)]
        q = OPS.rms_norm.default(q, q_weight, self.config.eps, self.backend)
        prompt = text.keys[layer], text.values[layer], text.lengths, text.last_key_bias
        parts = zip(segments, _split(q, segments), strict=True)
        return _join([self._attention(segment, rows, *prompt) for segment, rows in parts])

    def linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        """For the wide products. Like `linear_gelu`'s, the result is valid until the next call of either."""
        out = self.buffers.scratch(x.shape[1], layer.out_features)
        return torch.addmm(layer.bias, x[0], layer.weight.t(), out=out)[None]

    def linear_gelu(self, layer: nn.Linear, x: Tensor) -> Tensor:
        out = self.buffers.scratch(x.shape[1], layer.out_features)
        OPS.linear_gelu.default(x[0], layer.weight, layer.bias, out, self.backend)
        return out[None]

    def _stops(self, segment: Segment, layer: int) -> bool:
        return segment.clean and layer == self.config.num_layers - 1

    def _attention(
        self, segment: Segment, q: Tensor, k: Tensor, v: Tensor, keys: int | Tensor, bias: Tensor | None = None
    ) -> Tensor:
        B, _, H, D = k.shape
        lengths = None if isinstance(keys, int) else keys
        if isinstance(keys, int) and keys < k.shape[1]:
            k, v = k[:, :keys], v[:, :keys]
        if segment.counts is None:
            attention, q = OPS.active_attention.default, q.view(B, -1, H, D)
        else:
            attention, q = OPS.packed_attention.default, q.view(1, -1, H, D)
        return attention(q, k, v, lengths, segment.counts, bias, D**-0.5, self.backend).view(1, -1, H * D)


def _split(rows: Tensor, segments: Sequence[Segment]) -> Sequence[Tensor]:
    return [rows] if len(segments) == 1 else rows.split([segment.rows for segment in segments], 1)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
