"""A pass that autograd can follow: the same blocks, on the ops' reference implementations and without a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.attention.reference import attend_torch
from ...ops.kv_cache import rotate
from ...ops.norm import residual_norm_torch, rms_norm_torch
from .network import WanConfig

# Maps a layer and its rotated q, k and v [B, N, H, D] to the attention output of the rows that go on: the last ones.
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Text = tuple[Tensor, Tensor, Tensor | None]  # keys, values and the last key's bias


@dataclass
class DifferentiablePass:
    """`PassOps` on [B, N, width], in segments of `rows` each. A modulation has one entry per video and segment."""

    config: WanConfig
    rows: int
    cos: Tensor
    sin: Tensor
    attention: Attention
    text: Sequence[Text]
    camera: Tensor | None = None  # a world model's scale and shift, for a pass of one block and one segment

    def norm(
        self, x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor, *, feeds: Any = None
    ) -> tuple[Tensor, Tensor]:
        shape = len(x), x.shape[1] // self.rows, self.rows, x.shape[2]

        def table(entries: Tensor) -> Tensor:  # one entry, which broadcasts over the segments that are left
            return entries if len(entries) == 1 else entries.view(1, len(x), -1, 1, x.shape[2])[:, :, -shape[1] :]

        update = None if update is None else update.view(shape)
        gate = None if gate is None else table(gate)
        total, y = residual_norm_torch(x.view(shape), update, gate, table(weight), table(bias), None, self.config.eps)
        return total.flatten(1, 2), y.flatten(1, 2)

    def steer(self, layer: int, x: Tensor, update: Tensor, gate: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.camera is None:
            return x, update, gate
        scale, shift = self.camera.chunk(2, 2)
        return (x + gate[:, None] * update) * (1 + scale) + shift, None, None

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        q, k, v = qkv.chunk(3, -1)
        q, k = (
            rotate(self._heads(rms_norm_torch(x, weight, self.config.eps)).float(), self.cos, self.sin).to(v.dtype)
            for x, weight in ((q, q_weight), (k, k_weight))
        )
        return self.attention(layer, q, k, self._heads(v)).flatten(2)

    def attend_text(self, layer: int, q: Tensor, q_weight: Tensor) -> Tensor:
        k, v, bias = self.text[layer]
        q = self._heads(rms_norm_torch(q, q_weight, self.config.eps))
        return attend_torch(q, k, v, bias, self.config.head_dim**-0.5).flatten(2)

    def linear(self, layer: nn.Module, x: Tensor, *, transient: bool = False) -> Tensor:
        return layer(x)

    def linear_gelu(self, layer: nn.Module, x: Tensor, *, feeds: nn.Module | None = None) -> Tensor:
        return F.gelu(layer(x), approximate="tanh")

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.num_heads, -1))
