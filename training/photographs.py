"""The video of `demo-pan`: a camera circles and zooms over a photograph, while a sprite wanders across the picture.

The photographs come with scikit-image. "astronaut" is NASA's portrait of Eileen Collins, in the public domain. "cat" is
by Stefan van der Walt, and "coffee" by Rachel Michetti, courtesy of Pikolo Espresso Bar; both are CC0.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scenes import add_flaws, draw_sprite, flawed_sprite, wander
from torch import Tensor

from specforce.pipeline.demo import PAN_WORDS, RADII

CROPS = {  # scikit-image's name, and the top, left and side of the square that is used
    "astronaut": ("astronaut", 0, 40, 380),
    "cat": ("chelsea", 0, 95, 300),
    "coffee": ("coffee", 0, 95, 400),
}
VIEW = 48  # pixels along the video's side
PHOTOGRAPH = 72  # pixels along the photograph's side, without zoom
ORBIT = 8  # the radius of the camera's path, in pixels
SPEED = 1.1  # the camera's mean speed, in pixels per frame
ZOOM = 0.12  # the most that the view grows or shrinks


@cache
def photograph(name: str) -> Tensor:
    """Return a photograph as [1, 3, side, side] in [0, 1]: as sharp as the video, on a grid twice as fine."""
    from skimage import data

    source, top, left, side = CROPS[name]
    square = getattr(data, source)()[top : top + side, left : left + side]
    pixels = torch.from_numpy(square).permute(2, 0, 1)[None] / 255
    small = F.interpolate(pixels, (PHOTOGRAPH, PHOTOGRAPH), mode="bilinear", antialias=True)
    return F.interpolate(small, scale_factor=2, mode="bicubic").clamp(0, 1)


@dataclass(frozen=True)
class PanScene:
    colour: str
    shape: str
    scene: str
    side: int  # less than VIEW shows a part of the picture, which is cheaper to learn from
    corner: Tensor  # [2], the row and column of that part
    angles: Tensor  # [frames], the camera's place on its path
    path: Tensor  # [frames, 2], the sprite's row and column

    @classmethod
    def random(cls, rng: np.random.Generator, side: int, frames: int, centred: bool = False) -> "PanScene":
        """Make a random scene. If `centred`, it opens like a generated video: one viewpoint, the sprite centred."""
        drift = np.convolve(rng.normal(0, 0.1, frames + 5), np.ones(6), "valid")
        turns = SPEED / ORBIT * (1 + drift).clip(0.5, 1.5)
        start = 0 if centred else rng.uniform(0, 2 * np.pi)
        angles = torch.from_numpy(start + turns.cumsum() - turns[0]).float()
        corner = torch.from_numpy(rng.uniform(0, VIEW - side, 2)).float()
        path = wander(rng, side, frames, centred)
        colour, shape, scene = (str(rng.choice(words)) for words in PAN_WORDS.kinds.values())
        return cls(colour, shape, scene, side, corner, angles, path)

    @property
    def prompt(self) -> str:
        return PAN_WORDS.template.format(colour=self.colour, shape=self.shape, scene=self.scene)

    def places(self, frames: slice) -> Tensor:
        """Return [F, side, side, 2]: the column and row of the photograph that each pixel shows, from -1 to 1."""
        angles = self.angles[frames, None, None, None]
        centres = ORBIT * torch.cat([angles.sin(), -angles.cos()], 3)
        scales = 1 + ZOOM * (angles + np.pi / 4).sin()
        pixels = torch.arange(self.side) + 0.5 - VIEW / 2
        offsets = torch.stack(torch.meshgrid(pixels, pixels, indexing="xy"), 2) + self.corner
        return (centres + scales * offsets) / (PHOTOGRAPH / 2)

    def background(self, frames: slice) -> Tensor:
        """Return the frames without the sprite, [3, F, side, side] in [0, 1]."""
        places = self.places(frames)
        source = photograph(self.scene).expand(len(places), -1, -1, -1)
        return F.grid_sample(source, places, padding_mode="border", align_corners=False).transpose(0, 1)

    def draw(self, frames: slice, opacity: float = 1, softness: float = 1, growth: float = 0) -> Tensor:
        """Return pixels [3, F, side, side] in [-1, 1]."""
        return self._with_sprite(self.background(frames), frames, opacity, softness, growth)

    def draw_damaged(self, rng: np.random.Generator, frames: slice) -> Tensor:
        """Draw with the flaws of generated history.

        Moving a picture blurs it, so the model must learn to sharpen it.
        """
        sharp = self.background(frames)
        blurred = F.avg_pool2d(sharp, 3, 1, 1, count_include_pad=False)
        background = self._smeared(rng, torch.lerp(sharp, blurred, rng.random()))
        return add_flaws(rng, self._with_sprite(background, frames, *flawed_sprite(rng)))

    def _smeared(self, rng: np.random.Generator, background: Tensor) -> Tensor:
        """Add the errors that build up over many chunks: the picture is bent, and parts of it lose their detail."""

        def smooth_field(channels: int) -> Tensor:
            coarse = torch.from_numpy(rng.normal(size=(1, channels, 4, 4))).float()
            return F.interpolate(coarse, (self.side, self.side), mode="bicubic")

        amount = rng.random() ** 1.5
        frames = background.transpose(0, 1)
        straight = F.affine_grid(torch.eye(2, 3)[None], [1, 3, self.side, self.side], align_corners=False)
        bent = (straight + 3 * amount / self.side * smooth_field(2).permute(0, 2, 3, 1)).expand(len(frames), -1, -1, -1)
        frames = F.grid_sample(frames, bent, padding_mode="border", align_corners=False)
        haze = F.avg_pool2d(frames, 7, 1, 3, count_include_pad=False)
        frames = torch.lerp(frames, haze, (amount * (1 + smooth_field(1))).clamp(0, 1))
        return (frames + 0.04 * amount * smooth_field(3)).transpose(0, 1)

    def _with_sprite(self, background: Tensor, frames: slice, opacity: float, softness: float, growth: float) -> Tensor:
        radius = RADII[self.shape] + growth
        return draw_sprite(background, self.path[frames], self.colour, self.shape, radius, opacity, softness)
