"""The sizes of HY-WorldPlay's generator."""

from dataclasses import dataclass

from ...ops.checks import MAX_WIDTH
from ...ops.kv_cache import check_split
from ..sizes import check_sizes

CHUNK = 4  # frames that are denoised together


@dataclass(frozen=True)
class WorldPlayConfig:
    """The sizes of HY-WorldPlay's generator. The defaults are the published model's."""

    dim: int = 2048
    ffn_dim: int = 8192
    num_heads: int = 16
    num_layers: int = 54
    out_dim: int = 32
    words_dim: int = 3584  # the width of Qwen's embeddings
    glyph_dim: int = 1472  # the width of ByT5's embeddings
    glyph_hidden_dim: int = 2048
    vision_dim: int = 1152  # the width of SigLIP's embeddings
    text_len: int = 1000
    glyph_len: int = 256
    vision_len: int = 729
    rope_split: tuple[int, int, int] = (16, 56, 56)
    rope_base: float = 256
    eps: float = 1e-6

    def __post_init__(self) -> None:
        check_sizes(self, widest=MAX_WIDTH // 2)
        if self.dim % (4 * self.num_heads):
            heads = f"num_heads={self.num_heads} heads whose width is a multiple of 4"
            raise ValueError(f"dim must divide into {heads}; got {self.dim}")
        object.__setattr__(self, "rope_split", check_split("rope_split", self.rope_split, self.head_dim))

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads

    @property
    def in_dim(self) -> int:
        """The input channels: the latent, the image's latent and its mask."""
        return 2 * self.out_dim + 1

    @property
    def text_dim(self) -> int:
        """The width of a prompt, which holds the embeddings of its words and of its glyphs side by side."""
        return self.words_dim + self.glyph_dim

    @property
    def prefix_len(self) -> int:
        """The most tokens that an image and a prompt can have together."""
        return self.vision_len + self.glyph_len + self.text_len
