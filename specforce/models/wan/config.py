"""The sizes of a generator."""

import math
from dataclasses import dataclass, fields

from ...ops.checks import MAX_WIDTH, check_int

MAX_LAYERS = 1024


@dataclass(frozen=True)
class WanConfig:
    """Named as in Wan's config.json. The defaults are the 1.3B model's."""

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
        for field in fields(self):
            if field.type is int:
                check_int(field.name, getattr(self, field.name), 1)
        if not isinstance(self.eps, (int, float)) or not 0 < self.eps < math.inf:
            raise ValueError(f"eps must be a positive number; got {self.eps!r}")
        if self.dim % (2 * self.num_heads):
            raise ValueError(f"dim must divide into num_heads={self.num_heads} heads of even width; got {self.dim}")
        if self.freq_dim % 2:
            raise ValueError(f"freq_dim must be even; got {self.freq_dim}")
        if self.in_dim <= self.out_dim if self.camera else self.in_dim != self.out_dim:
            rule = "exceed" if self.camera else "equal"
            kind = "world" if self.camera else "text-to-video"
            raise ValueError(f"in_dim must {rule} out_dim={self.out_dim} in a {kind} model; got {self.in_dim}")
        for name, most in (("dim", MAX_WIDTH), ("num_layers", MAX_LAYERS)):
            if getattr(self, name) > most:
                raise ValueError(f"{name} must be at most {most}; got {getattr(self, name)}")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads
