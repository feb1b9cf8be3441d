"""The demo's procedural video: one sprite that wanders and bounces over still hills."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from specforce.pipeline.demo import COLOURS, HILL_WORDS, RADII

SCENES = {  # the sky's top, the sky's bottom, the ground
    "noon": ((0.15, 0.4, 0.85), (0.45, 0.7, 0.9), (0.15, 0.5, 0.2)),
    "dusk": ((0.2, 0.15, 0.45), (0.7, 0.5, 0.4), (0.25, 0.2, 0.15)),
    "night": ((0.02, 0.03, 0.12), (0.12, 0.2, 0.42), (0.03, 0.15, 0.1)),
}
SPEED = 2.5  # pixels a frame


def wander(rng: np.random.Generator, side: int, frames: int, centred: bool) -> Tensor:
    """Return a sprite's rows and columns, [frames, 2]. It turns at random, and bounces off the picture's edges."""
    turns = rng.normal(0, 0.2, frames) + (rng.random(frames) < 0.08) * rng.uniform(-2, 2, frames)
    heading = rng.uniform(0, math.tau) + turns.cumsum()
    margin = RADII["ball"]
    room = side - 2 * margin
    start = rng.uniform(room / 2 - 1, room / 2 + 1, 2) if centred else rng.uniform(0, room, 2)
    free = start + SPEED * np.stack([np.sin(heading), np.cos(heading)], 1).cumsum(0)
    folded = margin + room - np.abs(free % (2 * room) - room)  # folding a free walk into the box bounces it
    return torch.from_numpy(folded).float()


def draw_sprite(
    background: Tensor, path: Tensor, colour: str, shape: str, radius: float, opacity: float, softness: float
) -> Tensor:
    """Draw a sprite on a background [3, F or 1, side, side] in [0, 1]. Return pixels [3, F, side, side] in [-1, 1]."""
    centres = torch.arange(background.shape[-1]) + 0.5
    rows, columns = (centres - path[:, :, None]).abs().unbind(1)
    measure = torch.hypot if shape == "ball" else torch.maximum
    inside = radius - measure(rows[:, :, None], columns[:, None])
    cover = opacity * (inside / (1.5 * softness) + 0.5).clamp(0, 1)
    return 2 * torch.lerp(background, torch.tensor(COLOURS[colour]).float().view(3, 1, 1, 1), cover) - 1


def flawed_sprite(rng: np.random.Generator) -> tuple[float, float, float]:
    """Return a random opacity, softness and growth, like those of a sprite that the model draws."""
    return 1 - 0.5 * rng.random() ** 3, 1 + 3 * rng.random() ** 3, rng.uniform(-0.4, 0.4)


def add_flaws(rng: np.random.Generator, pixels: Tensor) -> Tensor:
    tint = torch.from_numpy(rng.uniform(-0.02, 0.02, (3, 1, 1, 1))).float()
    return pixels + tint + 0.075 * rng.random() * torch.randn_like(pixels)


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    scene: str
    horizon: Tensor  # [side], its row in each column
    path: Tensor  # [frames, 2], the sprite's row and column

    @classmethod
    def random(cls, rng: np.random.Generator, side: int, frames: int, centred: bool = False) -> "Scene":
        wave = np.sin(rng.uniform(0.1, 0.22) * np.arange(side) + rng.uniform(0, math.tau))
        horizon = rng.uniform(0.5, 0.7) * side + rng.uniform(2, 5) * wave
        path = wander(rng, side, frames, centred)
        colour, shape, scene = (str(rng.choice(words)) for words in HILL_WORDS.kinds.values())
        return cls(colour, shape, scene, torch.from_numpy(horizon).float(), path)

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} at {self.scene}"

    def draw(self, frames: slice, opacity: float = 1, softness: float = 1, growth: float = 0) -> Tensor:
        """Return pixels [3, F, side, side] in [-1, 1]."""
        side = len(self.horizon)
        centres = torch.arange(side) + 0.5
        top, bottom, ground = torch.tensor(SCENES[self.scene]).view(3, 3, 1, 1, 1)
        sky = torch.lerp(top, bottom, (centres[:, None] / (0.7 * side)).clamp_max(1))
        background = torch.lerp(sky, ground, ((centres[:, None] - self.horizon) / 1.5 + 0.5).clamp(0, 1))
        radius = RADII[self.shape] + growth
        return draw_sprite(background, self.path[frames], self.colour, self.shape, radius, opacity, softness)

    def draw_damaged(self, rng: np.random.Generator, frames: slice) -> Tensor:
        """Draw with the flaws of generated history, so that the model learns to mend them and not to copy them."""
        scene = replace(self, horizon=self.horizon + rng.uniform(-0.7, 0.7)) if frames.start else self
        return add_flaws(rng, scene.draw(frames, *flawed_sprite(rng)))
