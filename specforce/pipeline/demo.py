"""The demo models: Wan's network, with stand-ins for a text encoder, a VAE and a measure of quality."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine import Window
from ..models.families import add_family
from ..models.family import Family, Parts, Preset
from ..models.units import Units
from ..models.wan.family import WanFamily
from ..verifiers import TrainingFree

SHIPPED = Path(__file__).with_name("weights")
COLOURS = {
    "red": (0.95, 0.12, 0.1),
    "yellow": (1, 0.9, 0.1),
    "white": (1, 1, 1),
    "magenta": (0.95, 0.15, 0.9),
    "green": (0.1, 0.9, 0.15),
    "cyan": (0.1, 0.9, 0.95),
    "blue": (0.1, 0.2, 1),
}
RADII = {"ball": 6.5, "box": 5.7}  # pixels
FILLERS = ("a", "an", "the", "at", "in", "over", "hills", "bouncing", "bounces")


@dataclass(frozen=True)
class Words:
    """A demo model's vocabulary and text encoder. A prompt picks from 4 colours, 2 shapes and 3 scenes."""

    colours: tuple[str, ...]
    scenes: tuple[str, ...]
    template: str

    @property
    def kinds(self) -> dict[str, tuple[str, ...]]:
        return {"colour": self.colours, "shape": tuple(RADII), "scene": self.scenes}

    @property
    def vocabulary(self) -> list[str]:
        return [word for words in self.kinds.values() for word in words]

    @property
    def prompts(self) -> tuple[str, ...]:
        """All 24 prompts, ordered so that any few neighbours differ."""
        shapes = tuple(RADII)
        return tuple(
            self.template.format(colour=self.colours[n % 4], shape=shapes[(n + half) % 2], scene=self.scenes[n % 3])
            for half in (0, 1)
            for n in range(12)
        )

    def parse(self, prompt: str) -> list[str]:
        """Return the prompt's colour, shape and scene. One that is left out defaults to the first of its kind."""
        words = re.findall(r"\w+", prompt.lower())
        if unknown := [word for word in words if word not in (*self.vocabulary, *FILLERS)]:
            known = "; ".join(f"{kind}s {', '.join(choices)}" for kind, choices in self.kinds.items())
            raise ValueError(f"the demo model does not know {unknown[0]!r}. It knows the {known}")
        chosen = []
        for kind, choices in self.kinds.items():
            found = [word for word in choices if word in words]
            if len(found) > 1:
                raise ValueError(f"the demo model draws one {kind}; got {' and '.join(found)}")
            chosen.append((found or choices)[0])
        return chosen

    def encode(self, prompts: Sequence[str]) -> Tensor:
        """Return embeddings [B, 3, 9]: a one-hot row, of unit mean square, for each of the three words."""
        vocabulary = self.vocabulary
        numbers = torch.tensor([[vocabulary.index(word) for word in self.parse(prompt)] for prompt in prompts])
        return F.one_hot(numbers, len(vocabulary)) * len(vocabulary) ** 0.5


HILL_WORDS = Words(("red", "yellow", "white", "magenta"), ("noon", "dusk", "night"), "a {colour} {shape} at {scene}")
PAN_WORDS = Words(  # with colours that the photographs lack
    ("green", "cyan", "magenta", "blue"), ("astronaut", "cat", "coffee"), "a {colour} {shape} over the {scene}"
)


class FoldedPixels:
    """The demo models' codec. A latent is 2x2 pixels of one video frame, folded into 12 channels."""

    def encode(self, pixels: Tensor, state: None = None) -> tuple[Tensor, None]:
        return F.pixel_unshuffle(2 * pixels.transpose(1, 2) + 0.4, 2).transpose(1, 2), None

    def decode(self, latents: Tensor, state: None = None) -> tuple[Tensor, None]:
        return (F.pixel_shuffle(latents.transpose(1, 2), 2).transpose(1, 2) - 0.4) / 2, None


DEMO = Preset(
    folder=SHIPPED / "demo",
    window=Window(3, 3, 9),
    size=(24, 24),
    frames=48,
    units=Units(pixels=2, stride=1, fps=8),
    verifier=TrainingFree(0.067, 0.1),  # these give 1.7 mean steps after the first chunk
    epsilon=0.055,
    head_ratio=1.7,
    calibrated=True,
    prompts=HILL_WORDS.prompts,
    quality=f"{__name__}:sprite_match",
    drafter="demo-drafter",
)
DEMO_PAN = replace(
    DEMO,
    folder=SHIPPED / "demo-pan",
    frames=15,  # the photograph blurs in longer videos
    verifier=TrainingFree(0.292, 0.146),
    epsilon=0.15,
    head_ratio=1,
    prompts=PAN_WORDS.prompts,
    drafter="demo-pan-drafter",
)


class Demo(WanFamily):
    """The family of the demo presets. It claims no checkpoint: one with the same sizes loads as Wan."""

    presets = {
        "demo": DEMO,
        "demo-drafter": replace(DEMO, folder=SHIPPED / "demo-drafter", calibrated=False),
        "demo-pan": DEMO_PAN,
        "demo-pan-drafter": replace(DEMO_PAN, folder=SHIPPED / "demo-pan-drafter", calibrated=False),
    }
    small_decoder = Family.small_decoder

    def read_config(self, *checkpoint: Any) -> None:
        return None

    def text_encoder(self, parts: Parts) -> Any:
        return (PAN_WORDS if parts.preset.prompts == PAN_WORDS.prompts else HILL_WORDS).encode

    def codec(self, parts: Parts) -> FoldedPixels:
        return FoldedPixels()


add_family(Demo())


def _parse_either(prompt: str) -> list[str]:
    """Parse a prompt in the vocabulary of whichever demo it is for."""
    only_pan = set(PAN_WORDS.vocabulary) - set(HILL_WORDS.vocabulary)
    return (PAN_WORDS if only_pan & set(re.findall(r"\w+", prompt.lower())) else HILL_WORDS).parse(prompt)


def sprite_pixels(frames: Tensor, prompt: str) -> Tensor:
    """Return a mask of the pixels of uint8 frames [T, H, W, 3] that have the prompt's colour."""
    return (frames / 255 - torch.tensor(COLOURS[_parse_either(prompt)[0]])).norm(dim=-1) < 0.35


def sprite_match(frames: Tensor, prompt: str) -> Tensor:
    """Return each frame's quality in [0, 1]: the IoU of the prompt-coloured pixels and the best-placed true sprite."""
    shape = _parse_either(prompt)[1]
    found = sprite_pixels(frames, prompt).float()[:, None]
    offsets = torch.arange(-7, 8) + torch.tensor([[0], [0.5]])  # centred on a pixel, or between two
    rows = offsets.abs()[:, None, :, None]
    columns = offsets.abs()[None, :, None, :]
    distances = torch.hypot(rows, columns) if shape == "ball" else torch.maximum(rows, columns)
    sprites = (distances <= RADII[shape] - 0.3).float().view(4, 1, 15, 15)
    both = F.conv2d(found, sprites, padding=7).amax((2, 3))
    return (both / (found.sum((2, 3)) + sprites.sum((1, 2, 3)) - both)).amax(1)
