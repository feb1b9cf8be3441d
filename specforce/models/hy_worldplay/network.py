"""The generator, on rows [1, N, width]. It holds weights only: a video's state comes with the pass."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine.generator import PassOps, Traits
from ...ops.linear import linear_float32
from ..shared import Network, Residual, attend
from .config import WorldPlayConfig
from .memory import RetrievedMemory
from .prefix import BlockWeights, NumberEmbedder, Prefix


class Block(BlockWeights):
    """The camera's attention is so many more heads, and one output layer serves both attentions."""

    def __init__(self, config: WorldPlayConfig, layer: int) -> None:
        super().__init__(config, attentions=2)
        self.layer = layer

    def forward(self, stream: Residual, modulation: Sequence[Tensor], run: PassOps) -> Residual:
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation
        x, attended = attend(self, stream, scale1, shift1, run)
        if x.shape[1] == 0:
            return Residual(x)

        x, y = run.norm(x, run.linear(self.out, attended), gate1, scale2, shift2, feeds=self.ffn_in)
        y = run.linear_gelu(self.ffn_in, y, feeds=self.ffn_out)
        return Residual(x, run.linear(self.ffn_out, y), gate2)


class WorldPlay(Network):
    """A `Generator` with twice the heads in `attend`, and no `attend_text`: its prompt is a prefix of the KV cache."""

    def __init__(self, config: WorldPlayConfig) -> None:
        super().__init__()
        dim = config.dim
        self.config = config
        self.patch_in = nn.Linear(config.in_dim, dim)
        self.patch_out = nn.Linear(dim, config.out_dim)
        self.time = NumberEmbedder(dim)
        self.action = NumberEmbedder(dim)
        self.head_modulation = nn.Linear(dim, 2 * dim)
        self.blocks = nn.ModuleList(Block(config, i) for i in range(config.num_layers))
        self.prefix = Prefix(config)

    @property
    def traits(self) -> Traits:
        config = self.config
        return Traits(1, config.rope_base, config.rope_split, euler=True, history=RetrievedMemory)

    def modulation(self, timesteps: Tensor, actions: Tensor | None = None) -> Tensor:
        """For timesteps and actions [T], all shifts, scales (plus one) and gates: float32 [T, 6 * layers + 2, width].

        Without actions, the camera stands still.
        """
        actions = torch.zeros_like(timesteps) if actions is None else actions
        vector = F.silu(self.time(timesteps, self.dtype) + self.action(actions, self.dtype))
        layers = [*(block.modulation for block in self.blocks), self.head_modulation]
        table = torch.cat([linear_float32(layer, vector, self.dtype) for layer in layers], 1)
        table = table.unflatten(1, (-1, self.config.dim))
        table[:, 1::3] += 1
        return table

    def text_keys_and_values(self, prompt: Tensor, vision: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's [1, N, H, D] for one video's prompt [1, L, text_dim] and its image's [1, V, vision_dim]."""
        vision = prompt.new_zeros((1, 0, self.config.vision_dim)) if vision is None else vision
        rows = self.prefix.embed(prompt.squeeze(0), vision.squeeze(0))
        for k, v in self.prefix.keys_and_values(rows, self.time(rows.new_zeros(1), self.dtype)):
            yield k[None], v[None]
