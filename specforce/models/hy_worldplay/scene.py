"""HY-WorldPlay's inputs: its prompt, and an image with a camera path as a rollout's conditioning."""

import math
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.history import Conditioning
from ...ops.checks import FLOATS, check_dtype, check_same, check_shape, check_type
from .pose_path import PosePath, rigid_inverse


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


POINTS = 50_000
REACH = 8
HALF_ANGLES = (math.radians(30), math.radians(17.5))  # of a view's azimuth and elevation


def overlaps(new_views: Tensor, old_views: Tensor) -> Tensor:
    """[new, old], for world-to-camera matrices [new, 4, 4] and [old, 4, 4] on the CPU."""
    old_poses = rigid_inverse(old_views)
    shares = []
    for view in new_views:
        cameras = (view @ old_poses).float()  # the old ones, in the new one's coordinates
        seen = _sees(cameras[:, None, :3, 3], cameras[:, None, :3, 2], _points_in_view())
        shares.append(seen.double().mean(1))
    return torch.stack(shares)


@cache
def _points_in_view() -> Tensor:
    """Of a camera at the origin that looks along z. They are seeded, so a near tie always falls the same way."""
    generator = torch.Generator().manual_seed(0)
    radial, around, polar = (torch.rand(POINTS, generator=generator, dtype=torch.float32) for _ in range(3))
    angle = 2 * math.pi * around
    cos = 1 - 2 * polar
    sin = (1 - cos.square()).sqrt()
    points = REACH * radial[:, None] ** (1 / 3) * torch.stack([sin * angle.cos(), sin * angle.sin(), cos], 1)
    return points[_sees(torch.zeros(3), torch.tensor([0.0, 0.0, 1.0]), points)]


def _sees(centre: Tensor, direction: Tensor, points: Tensor) -> Tensor:
    offsets = points - centre
    seen = offsets.norm(dim=-1) < REACH
    for of_points, of_camera, limit in zip(_angles(offsets), _angles(direction), HALF_ANGLES, strict=True):
        seen &= ((of_points - of_camera + math.pi) % math.tau - math.pi).abs() < limit
    return seen


def _angles(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The azimuth and the elevation."""
    x, y, z = vectors.unbind(-1)
    return torch.atan2(x, z), torch.atan2(y, torch.hypot(x, z))
