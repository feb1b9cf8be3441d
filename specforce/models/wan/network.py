"""The causal Wan 2.1 generator, on rows [1, N, width]. It holds weights only: a video's state comes with the pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine import PassOps
from ...ops.checks import MAX_WIDTH
from ...ops.linear import linear_float32
from ...ops.norm import rms_norm_torch
from ..network import Network, Residual, attend
from ..sizes import check_sizes


@dataclass(frozen=True)
class WanConfig:
    """The sizes of a Wan generator, named as in Wan's config.json. The defaults are the 1.3B model's."""

    dim: int = 1536
    ffn_dim: int = 8960
    num_heads: int = 12
    num_layers: int = 30
    in_dim: int = 16
    out_dim: int = 16
    freq_dim: int = 256
    text_dim: int = 4096
    text_len: int = 512
    eps: float = 1e-6
    camera: bool = False  # a world model, whose further input channels hold an image

    def __post_init__(self) -> None:
        check_sizes(self, widest=MAX_WIDTH)
        if self.dim % (2 * self.num_heads):
            raise ValueError(f"dim must divide into num_heads={self.num_heads} heads of even width; got {self.dim}")
        if self.freq_dim % 2:
            raise ValueError(f"freq_dim must be even; got {self.freq_dim}")
        if self.in_dim <= self.out_dim if self.camera else self.in_dim != self.out_dim:
            rule = "exceed" if self.camera else "equal"
            kind = "world" if self.camera else "text-to-video"
            raise ValueError(f"in_dim must {rule} out_dim={self.out_dim} in a {kind} model; got {self.in_dim}")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads


class Block(nn.Module):
    def __init__(self, config: WanConfig, layer: int) -> None:
        super().__init__()
        dim = config.dim
        self.layer = layer
        # These names are the keys of stored predictors.
        self.modulation = nn.Parameter(torch.randn(6, dim) / math.sqrt(dim))
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.text_q = nn.Linear(dim, dim)
        self.text_kv = nn.Linear(dim, 2 * dim)
        self.text_out = nn.Linear(dim, dim)
        self.ffn_in = nn.Linear(dim, config.ffn_dim)
        self.ffn_out = nn.Linear(config.ffn_dim, dim)
        self.q_norm = nn.Parameter(torch.ones(dim))
        self.k_norm = nn.Parameter(torch.ones(dim))
        self.text_q_norm = nn.Parameter(torch.ones(dim))
        self.text_k_norm = nn.Parameter(torch.ones(dim))
        self.norm_weight = nn.Parameter(torch.ones(1, dim))
        self.norm_bias = nn.Parameter(torch.zeros(1, dim))

    def forward(self, stream: Residual, modulation: Sequence[Tensor], run: PassOps) -> Residual:
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation
        x, attended = attend(self, stream, scale1, shift1, run)
        if x.shape[1] == 0:
            return Residual(x)

        stream = Residual(*run.steer(self.layer, x, run.linear(self.out, attended), gate1))
        x, y = run.norm(*stream, self.norm_weight, self.norm_bias, feeds=self.text_q)
        attended = run.attend_text(self.layer, run.linear(self.text_q, y), self.text_q_norm)

        x, y = run.norm(x, run.linear(self.text_out, attended), None, scale2, shift2, feeds=self.ffn_in)
        y = run.linear_gelu(self.ffn_in, y, feeds=self.ffn_out)
        return Residual(x, run.linear(self.ffn_out, y), gate2)


class Wan(Network):
    """The causal Wan transformer, as a `Generator`."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        dim = config.dim
        self.config = config
        self.patch_in = nn.Linear(4 * config.in_dim, dim)
        self.patch_out = nn.Linear(dim, 4 * config.out_dim)
        self.text_in = nn.Linear(config.text_dim, dim)
        self.text_out = nn.Linear(dim, dim)
        self.time_in = nn.Linear(config.freq_dim, dim)
        self.time_out = nn.Linear(dim, dim)
        self.time_projection = nn.Linear(dim, 6 * dim)
        self.head_modulation = nn.Parameter(torch.randn(2, dim) / math.sqrt(dim))
        self.blocks = nn.ModuleList(Block(config, i) for i in range(config.num_layers))

    def modulation(self, timesteps: Tensor) -> Tensor:
        """Return all shifts, scales (plus one) and gates for timesteps [T]: float32 [T, 6 * layers + 2, width]."""
        half = self.config.freq_dim // 2
        exponents = torch.arange(half, dtype=torch.float64, device=self.device) / half
        angles = timesteps.double()[:, None] * 10000.0**-exponents
        waves = torch.cat([angles.cos(), angles.sin()], 1).float()
        time = linear_float32(self.time_in, waves, self.dtype)
        time = linear_float32(self.time_out, F.silu(time), self.dtype)
        shared = linear_float32(self.time_projection, F.silu(time), self.dtype).unflatten(1, (1, 6, -1))
        blocks = (torch.stack([block.modulation for block in self.blocks]) + shared).flatten(1, 2)
        table = torch.cat([blocks, self.head_modulation + time[:, None]], 1)
        table[:, 1::3] += 1
        return table

    def embed_text(self, prompt: Tensor) -> Tensor:
        return self.text_out(F.gelu(self.text_in(prompt.to(self.dtype)), approximate="tanh"))

    def text_keys_and_values(self, prompt: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's text keys and values [B, L, H, D].

        This is plain PyTorch, as it runs once per prompt and training needs its gradient.
        """
        heads = self.config.num_heads, self.config.head_dim
        text = self.embed_text(prompt)
        for block in self.blocks:
            k, v = block.text_kv(text).chunk(2, -1)
            k = rms_norm_torch(k, block.text_k_norm, self.config.eps)
            yield k.unflatten(-1, heads), v.unflatten(-1, heads)
