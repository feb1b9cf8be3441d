"""The demo model's stand-ins for a text encoder, a VAE and a measure of quality. None has weights."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

COLOURS = {"red": (0.95, 0.12, 0.1), "yellow": (1, 0.9, 0.1), "white": (1, 1, 1), "magenta": (0.95, 0.15, 0.9)}
RADII = {"ball": 6.5, "box": 5.7}  # pixels
WORDS = {"colour": tuple(COLOURS), "shape": tuple(RADII), "scene": ("noon", "dusk", "night")}
FILLERS = ("a", "an", "the", "at", "in", "over", "hills", "bouncing", "bounces")
VOCABULARY = [word for words in WORDS.values() for word in words]
PROMPTS = tuple(
    f"a {WORDS['colour'][i % 4]} {WORDS['shape'][i // 12]} at {WORDS['scene'][i % 3]}"
    for i in (n + 12 * ((n + half) % 2) for half in (0, 1) for n in range(12))
)  # all 24, in an order in which any few neighbours differ


def parse_prompt(prompt: str) -> list[str]:
    """The prompt's colour, shape and scene. One that is left out is the first of its kind."""
    words = re.findall(r"\w+", prompt.lower())
    if unknown := [word for word in words if word not in (*VOCABULARY, *FILLERS)]:
        known = "; ".join(f"{kind}s {', '.join(choices)}" for kind, choices in WORDS.items())
        raise ValueError(f"the demo model does not know {unknown[0]!r}. It knows the {known}; as in {PROMPTS[0]!r}")
    chosen = []
    for kind, choices in WORDS.items():
        if len(found := [word for word in choices if word in words]) > 1:
            raise ValueError(f"the demo model draws one {kind}; got {' and '.join(found)}")
        chosen.append((found or choices)[0])
    return chosen


def encode_words(prompts: Sequence[str]) -> Tensor:
    """[B, 3, 9]: a one-hot row, of unit mean square, for each of the three words."""
    numbers = torch.tensor([[VOCABULARY.index(word) for word in parse_prompt(prompt)] for prompt in prompts])
    return F.one_hot(numbers, len(VOCABULARY)) * len(VOCABULARY) ** 0.5


class FoldedPixels:
    """A latent is 2x2 pixels of one video frame, folded into 12 channels."""

    def encode(self, pixels: Tensor, state: None = None) -> tuple[Tensor, None]:
        return F.pixel_unshuffle(2 * pixels.transpose(1, 2) + 0.4, 2).transpose(1, 2), None

    def decode(self, latents: Tensor, state: None = None) -> tuple[Tensor, None]:
        return (F.pixel_shuffle(latents.transpose(1, 2), 2).transpose(1, 2) - 0.4) / 2, None


def sprite_pixels(frames: Tensor, prompt: str) -> Tensor:
    """Which pixels of uint8 frames [T, H, W, 3] have the prompt's colour."""
    return (frames / 255 - torch.tensor(COLOURS[parse_prompt(prompt)[0]])).norm(dim=-1) < 0.35


def sprite_match(frames: Tensor, prompt: str) -> Tensor:
    """Each frame's quality in [0, 1]: the overlap, over the union, of those pixels and the best-placed true sprite."""
    shape, found = parse_prompt(prompt)[1], sprite_pixels(frames, prompt).float()[:, None]
    offsets = torch.arange(-7, 8) + torch.tensor([[0], [0.5]])  # centred on a pixel, or between two
    rows, columns = offsets.abs()[:, None, :, None], offsets.abs()[None, :, None, :]
    distances = torch.hypot(rows, columns) if shape == "ball" else torch.maximum(rows, columns)
    sprites = (distances <= RADII[shape] - 0.3).float().view(4, 1, 15, 15)
    both = F.conv2d(found, sprites, padding=7).amax((2, 3))
    return (both / (found.sum((2, 3)) + sprites.sum((1, 2, 3)) - both)).amax(1)
