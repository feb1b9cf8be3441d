"""A pass is a list of segments. Matmuls and norms run once over all its rows, and attention once per segment."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..ops.fp8 import Fp8Rows
from ..ops.linear import LinearInput, is_plain, linear, linear_gelu, takes_fp8
from .attention import attend_rows
from .generator import Config
from .segments import OPS, Segment, split_rows
from .workspace import Workspace


class Pass:
    """The engine's `PassOps`: the kernels, the caches, and which rows belong to which segment."""

    def __init__(self, config: Config, segments: Sequence[Segment], workspace: Workspace) -> None:
        kernels = workspace.layout.kernels
        self.config = config
        self.segments = segments
        self.workspace = workspace
        self.dtype = workspace.text.keys[0].dtype  # the model's
        self.backend = kernels.backend
        self.cache_backend = kernels.cache_backend
        self.text_kernel = kernels.text_attention.name
        self.watch: Callable[[Tensor], object] | None = None  # is shown each branch's output, before its gate
        self.entry_of_row = _entry_of_row(segments)

    def norm(
        self,
        x: Tensor,
        update: Tensor | None,
        gate: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        *,
        feeds: nn.Module | None = None,
    ) -> tuple[Tensor, LinearInput]:
        if self.watch and update is not None:
            self.watch(update)
        entries = self.entry_of_row
        if entries is not None and x.shape[1] < entries.shape[1]:  # the clean rows have stopped
            entries = entries[:, entries.shape[1] - x.shape[1] :]
        arguments = x, update, gate, weight, bias, entries, self.config.eps, self.backend
        if not takes_fp8(feeds):
            total, normed = OPS.residual_norm.default(*arguments)
            return total, normed.to(self.dtype)  # the residual stream may be wider
        total, values, scales = OPS.residual_norm_fp8.default(*arguments)
        return total, Fp8Rows(values, scales)

    def steer(self, layer: int, x: Tensor, update: Tensor, gate: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.segments[0].steering is None:
            return x, update, gate
        total, _ = self.norm(x, update, gate, gate, gate)  # for the sum alone, with each segment's gate
        segments = self._continuing(layer)
        for segment, rows in zip(segments, split_rows(total, segments), strict=True):
            assert segment.steering is not None
            scale, shift = segment.steering(layer).chunk(2, 2)
            rows.addcmul_(rows, scale).add_(shift)
        return total, None, None

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        """Each segment attends before the next overwrites any slot."""
        continuing = self._continuing(layer)
        cache = self.workspace.cache
        shared, outs = self._output_buffer(qkv, continuing, cache.dtype, cache.attentions)
        attended = qkv[:, :0]
        for segment, rows in zip(self.segments, split_rows(qkv, self.segments), strict=True):
            q = self.write_cache(layer, segment, rows, q_weight, k_weight)
            if not self.stops(segment, layer):
                attended = self.attend_cache(layer, segment, q, outs.pop(0))
        return (attended if shared is None else shared).to(qkv.dtype)

    def write_cache(
        self, layer: int, segment: Segment, qkv: Tensor, q_weight: Tensor | None = None, k_weight: Tensor | None = None
    ) -> Tensor:
        """Write the segment's keys and values, and return its rotated q. Without weights, q and k are not normed."""
        heads = qkv.view(1, -1, 3, self.workspace.layout.heads, self.config.head_dim).unbind(2)
        cache = self.workspace.cache
        if segment.sink_rotation is not None:
            cache.rotate_sink(layer, segment.sink_rotation)
        return cache.write(layer, segment, heads, (q_weight, k_weight, self.config.eps), self.cache_backend)

    def attend_cache(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None = None) -> Tensor:
        return self.workspace.cache.attend(layer, segment, q, out, self.cache_backend)

    def attend_text(self, layer: int, q: Tensor, q_weight: Tensor) -> Tensor:
        text = self.workspace.text
        q = OPS.rms_norm.default(q, q_weight, self.config.eps, self.backend)
        segments = self._continuing(layer)
        shared, outs = self._output_buffer(q, segments, q.dtype)
        for segment, rows, out in zip(segments, split_rows(q, segments), outs, strict=True):
            attended = attend_rows(
                self.text_kernel,
                rows,
                text.keys[layer],
                text.values[layer],
                out,
                kv_len=text.lengths,
                counts=segment.counts,
                bias=text.last_key_bias,
            )
        return attended if shared is None else shared

    def linear(self, layer: nn.Module, x: LinearInput, *, transient: bool = False) -> Tensor:
        if isinstance(x, Tensor) and self.workspace.is_scratch(x) and not is_plain(layer):
            x = x.clone()  # a hook may keep its input
        return linear(layer, x, self.backend, self.workspace.scratch if transient else None)

    def linear_gelu(self, layer: nn.Module, x: LinearInput, *, feeds: nn.Module | None = None) -> LinearInput:
        return linear_gelu(layer, x, self.backend, self.workspace.scratch, feeds)

    def stops(self, segment: Segment, layer: int) -> bool:
        """Whether the segment's rows are done once this layer has written their keys."""
        return segment.clean and layer == self.config.num_layers - 1

    def _continuing(self, layer: int) -> list[Segment]:
        return [segment for segment in self.segments if not self.stops(segment, layer)]

    def _output_buffer(
        self, like: Tensor, segments: list[Segment], dtype: torch.dtype, attentions: int = 1
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """One buffer for the attention of several segments, and each one's part. A single segment needs none."""
        if len(segments) < 2:
            return None, [None]
        width = attentions * self.config.num_heads * self.config.head_dim
        buffer = like.new_empty((1, sum(segment.rows for segment in segments), width), dtype=dtype)
        return buffer, list(split_rows(buffer, segments))


def _entry_of_row(segments: Sequence[Segment]) -> Tensor | None:
    """Each row's entry in the pass's modulation, which has those of one segment after another."""
    if len(segments) == 1:
        return segments[0].entry_of_row
    numbers = segments[0].slots.new_empty((1, sum(segment.rows for segment in segments)))
    first = 0
    for segment, rows in zip(segments, split_rows(numbers, segments), strict=True):
        rows.fill_(first)
        if segment.entry_of_row is not None:
            rows += segment.entry_of_row
        first += 1 if segment.modulation is None else len(segment.modulation)
    return numbers
