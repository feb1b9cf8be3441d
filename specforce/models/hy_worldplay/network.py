"""HY-WorldPlay's generator, on rows [1, N, width], and its prefix: the image's and prompt's tokens, which run once."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine import PassOps, Traits
from ...ops.attention.reference import attend_torch
from ...ops.linear import linear_float32
from ...ops.norm import rms_norm_torch
from ..network import Network, Residual, attend
from .config import WorldPlayConfig
from .memory import RetrievedMemory

WAVES = 128


class NumberEmbedder(nn.Module):
    """Embeds timesteps or actions: from [T] to float32 [T, width]."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.first = nn.Linear(2 * WAVES, dim)
        self.second = nn.Linear(dim, dim)

    def forward(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        steps = torch.arange(WAVES, dtype=torch.float32, device=numbers.device)
        angles = numbers.float()[:, None] * torch.exp(-math.log(10000) * steps / WAVES)  # float32, as in training
        hidden = linear_float32(self.first, torch.cat([angles.cos(), angles.sin()], 1), dtype)
        return linear_float32(self.second, F.silu(hidden), dtype)


class BlockWeights(nn.Module):
    """The weights of one stream's half of a block. The output layer takes the results of `attentions` attentions."""

    def __init__(self, config: WorldPlayConfig, attentions: int) -> None:
        super().__init__()
        dim = config.dim
        self.modulation = nn.Linear(dim, 6 * dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(attentions * dim, dim)
        self.ffn_in = nn.Linear(dim, config.ffn_dim)
        self.ffn_out = nn.Linear(config.ffn_dim, dim)
        self.q_norm = nn.Parameter(torch.ones(config.head_dim))
        self.k_norm = nn.Parameter(torch.ones(config.head_dim))


REFINER_BLOCKS = 2
WORDS, GLYPHS, VISION = range(3)  # the entries of `Prefix.kinds`


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend over [N, H, D], and return [N, width]."""
    return attend_torch(q[None], k[None], v[None], None, q.shape[2] ** -0.5)[0].flatten(1)


class RefinerBlock(nn.Module):
    def __init__(self, config: WorldPlayConfig) -> None:
        super().__init__()
        dim = config.dim
        self.heads = config.num_heads
        self.gates = nn.Linear(dim, 2 * dim)
        self.first_norm = nn.LayerNorm(dim, config.eps)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.second_norm = nn.LayerNorm(dim, config.eps)
        self.ffn_in = nn.Linear(dim, 4 * dim)
        self.ffn_out = nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor, summary: Tensor) -> Tensor:
        gate1, gate2 = self.gates(F.silu(summary)).chunk(2, 1)
        q, k, v = self.qkv(self.first_norm(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
        x = x + gate1 * self.out(_attention(q, k, v))
        return x + gate2 * self.ffn_out(F.silu(self.ffn_in(self.second_norm(x))))


class Refiner(nn.Module):
    def __init__(self, config: WorldPlayConfig) -> None:
        super().__init__()
        self.embed = nn.Linear(config.words_dim, config.dim)
        self.time = NumberEmbedder(config.dim)
        self.summary_in = nn.Linear(config.words_dim, config.dim)
        self.summary_out = nn.Linear(config.dim, config.dim)
        self.blocks: Sequence[RefinerBlock] = nn.ModuleList(RefinerBlock(config) for _ in range(REFINER_BLOCKS))  # type: ignore[assignment]

    def forward(self, words: Tensor) -> Tensor:
        summary = self.summary_out(F.silu(self.summary_in(words.mean(0, keepdim=True))))
        summary = summary + self.time(words.new_zeros(1), words.dtype).to(words.dtype)
        x = self.embed(words)
        for block in self.blocks:
            x = block(x, summary)
        return x


class Prefix(nn.Module):
    """Encodes the image and the prompt. It takes one video at a time, as each has its own number of tokens."""

    def __init__(self, config: WorldPlayConfig) -> None:
        super().__init__()
        self.config = config
        self.kinds = nn.Parameter(torch.zeros(3, config.dim))
        first, second = nn.Linear(config.vision_dim, config.vision_dim), nn.Linear(config.vision_dim, config.dim)
        self.vision = nn.Sequential(nn.LayerNorm(config.vision_dim), first, nn.GELU(), second, nn.LayerNorm(config.dim))
        widths = config.glyph_dim, config.glyph_hidden_dim, config.glyph_hidden_dim, config.dim
        first, second, third = map(nn.Linear, widths, widths[1:])
        self.glyphs = nn.Sequential(nn.LayerNorm(config.glyph_dim), first, nn.GELU(), second, nn.GELU(), third)
        self.words = Refiner(config)
        self.blocks: Sequence[BlockWeights] = nn.ModuleList(BlockWeights(config, 1) for _ in range(config.num_layers))  # type: ignore[assignment]

    def words_and_glyphs(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """Return the checked embeddings of the words and of the glyphs in a prompt [L, text_dim]."""
        config = self.config
        words, glyphs = (x[(x != 0).any(1)] for x in prompt.split([config.words_dim, config.glyph_dim], 1))
        if not len(words):
            raise ValueError(f"a prompt must have words, in its first {config.words_dim} columns; got only zeros")
        if len(glyphs) > config.glyph_len:
            raise ValueError(f"a prompt must have at most {config.glyph_len} rows of glyphs; got {len(glyphs)}")
        return words, glyphs

    def embed(self, prompt: Tensor, vision: Tensor) -> Tensor:
        """Return the first block's input [N, width], from prompt [L, text_dim] and vision [V, vision_dim]."""
        words, glyphs = self.words_and_glyphs(prompt)
        dtype = self.kinds.dtype
        parts = [
            self.vision(vision.to(dtype)) + self.kinds[VISION],
            self.glyphs(glyphs.to(dtype)) + self.kinds[GLYPHS],
            self.words(words.to(dtype)) + self.kinds[WORDS],
        ]
        return torch.cat(parts)

    def keys_and_values(self, x: Tensor, time: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's keys and values [N, H, D], for the result of `embed` and timestep 0's embedding [1,
        width].
        """
        config = self.config

        def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return F.layer_norm(x, (config.dim,), eps=config.eps) * (1 + scale) + shift

        for block in self.blocks:
            shift1, scale1, gate1, shift2, scale2, gate2 = block.modulation(F.silu(time).to(x.dtype)).chunk(6, 1)
            q, k, v = block.qkv(modulated(x, shift1, scale1)).unflatten(1, (3, config.num_heads, -1)).unbind(1)
            k = rms_norm_torch(k, block.k_norm, config.eps)
            yield k, v
            if block is not self.blocks[-1]:
                x = x + gate1 * block.out(_attention(rms_norm_torch(q, block.q_norm, config.eps), k, v))
                x = x + gate2 * block.ffn_out(F.gelu(block.ffn_in(modulated(x, shift2, scale2)), approximate="tanh"))


class Block(BlockWeights):
    """A block of the video stream. The camera attention runs as extra heads, and one output layer serves both."""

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
    """HY-WorldPlay's `Generator`.

    It has twice the heads in `attend`, and no `attend_text`: its prompt is in the KV cache.
    """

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

    def check_prompt(self, prompt: Tensor) -> None:
        """Raise if any video's prompt in [B, L, text_dim] has no words, or too many rows of glyphs."""
        if prompt.is_meta:
            return
        for own in prompt:
            self.prefix.words_and_glyphs(own)

    def modulation(self, timesteps: Tensor, actions: Tensor | None = None) -> Tensor:
        """Return all shifts, scales (plus one) and gates for timesteps and actions [T]: float32 [T, 6 * layers + 2,
        width].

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
        """Yield each layer's k and v [1, N, H, D] for one prompt [1, L, text_dim] and image [1, V, vision_dim]."""
        vision = prompt.new_zeros((1, 0, self.config.vision_dim)) if vision is None else vision
        rows = self.prefix.embed(prompt.squeeze(0), vision.squeeze(0))
        for k, v in self.prefix.keys_and_values(rows, self.time(rows.new_zeros(1), self.dtype)):
            yield k[None], v[None]
