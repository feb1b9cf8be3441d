"""The sizes of a generator."""

from dataclasses import dataclass

from ...ops.checks import MAX_WIDTH
from ..shared import check_sizes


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
