"""HY-WorldPlay's inputs: its prompt, and an image with a camera path as a rollout's conditioning."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.history import Conditioning
from ...ops.checks import FLOATS, check_dtype, check_same, check_shape, check_type
from .overlap import overlaps
from .pose_path import PosePath


class PosedScene(Conditioning):
    """What HY-WorldPlay sees beside the prompt. A Pipeline makes one from `image=` and `camera=`.

    image:   the image's latent [B, C, 1, H, W], already scaled
    vision:  SigLIP's rows for it, [B, V, vision_dim]
    """

    def __init__(self, image: Tensor, vision: Tensor, path: PosePath) -> None:
        check_type("path", path, PosePath, "a specforce.world.PosePath")
        sizes = {"1": 1}
        check_shape(sizes, "B C 1 H W", image=image)
        check_shape(sizes, "B V vision_dim", vision=vision)
        check_dtype(FLOATS, image=image, vision=vision)
        self.image = image
        self.vision = vision
        self.path = path
        self.frames = path.frames
        self.batch = sizes["B"]
        self.size = sizes["H"], sizes["W"]

    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Only the first frame has the image, and a mask of 1. The camera is each frame's matrix and its inverse."""
        channels = self.image.new_zeros((self.batch, self.image.shape[1] + 1, end - first, *self.size))
        if first == 0:
            channels[:, :-1, :1] = self.image
            channels[:, -1, :1] = 1
        return channels, self.path.matrices(first, end)

    def overlaps(self, new: Sequence[int], old: Sequence[int]) -> Tensor:
        """[new, old] on the CPU: the share of each new frame's view that an old one sees too."""
        return overlaps(self.path.views[list(new)], self.path.views[list(old)])


def join_prompt(text: Tensor, text_mask: Tensor, glyphs: Tensor, glyph_mask: Tensor) -> Tensor:
    """HY-WorldPlay's `prompt_embeds`, from Qwen's and ByT5's rows [B, L, width] and their masks [B, L].

    The two stand side by side. Each is zero where it is masked and past its end, and the model leaves those rows out.
    """
    sizes: dict[str, int] = {}
    check_shape(sizes, "B L text_width", text=text)
    check_shape(sizes, "B L", text_mask=text_mask)
    check_shape(sizes, "B G glyph_width", glyphs=glyphs)
    check_shape(sizes, "B G", glyph_mask=glyph_mask)
    check_same("device", text=text, text_mask=text_mask, glyphs=glyphs, glyph_mask=glyph_mask)
    rows = max(sizes["L"], sizes["G"])
    kept = [x.masked_fill(mask[..., None] == 0, 0) for x, mask in ((text, text_mask), (glyphs, glyph_mask))]
    return torch.cat([F.pad(x, (0, 0, 0, rows - x.shape[1])) for x in kept], 2)
