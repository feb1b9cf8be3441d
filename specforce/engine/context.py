"""Which keys each head reads. Policies say that in frames, which `key_ranges.py` turns into ranges of slots."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .generator import Config
from .window import Window


class View(NamedTuple):
    """The cache as one segment sees it, from a layer on."""

    config: Config
    window: Window
    ages: Tensor  # [B, frames]: how long before the chunk each frame of the cache lies. 1 is the newest clean one
    clean: bool
    layer: int
    cache: Any = None  # None, with `q`, where keys are only counted
    q: Tensor | None = None  # that layer's
    choice: Tensor | None = None  # what the policy's `choose` returned for this chunk, once it has been called
    starts: Tensor | None = None  # [B]: the first frame of each video's chunk

    @property
    def places(self) -> Tensor:
        """[frames]. The sink has the first."""
        return torch.arange(self.ages.shape[1], device=self.ages.device)


class ContextPolicy(ABC):
    """It holds no state of a video, and reads nothing back, since a graph may hold its work."""

    parts: ClassVar[int] = 1  # of a frame, which it tells apart
    clean_only: ClassVar[bool] = False
    choosing_layer: ClassVar[int | None] = None  # in which `choose` is called. Earlier layers must not depend on it

    def window(self, asked: Window) -> Window:
        return asked

    def check(self, config: Config, window: Window, ranks: int) -> None:  # noqa: B027
        """Raise if it cannot serve such a model."""

    def looks_at(self, layer: int) -> bool:
        """Whether `reads` is called again in every pass, once this layer's keys are written."""
        return False

    def choose(self, view: View) -> Tensor:
        """Return bool [B, frames, parts] from the cache's keys. It is called only in a chunk's first pass."""
        raise NotImplementedError(f"{type(self).__name__} has a choosing_layer, and so must define choose")

    @abstractmethod
    def reads(self, view: View) -> Tensor:
        """Bool that broadcasts to [layers, B, heads, frames, parts]. The chunk itself is read whatever this says."""


def reads(policies: Sequence[ContextPolicy], view: View, choices: Mapping[ContextPolicy, Tensor]) -> Tensor:
    """Return the mask of what all the policies read, with the chunk itself."""
    is_chunk = (view.ages <= 0)[None, :, None, :, None]
    masks = [policy.reads(view._replace(choice=choices.get(policy))) for policy in policies]
    return reduce(torch.logical_and, masks) | is_chunk


def part_bounds(frame_tokens: int, parts: int, frames: int, device: torch.device) -> Tensor:
    """The first slot of each part of so many frames, and then their end."""
    return torch.arange(frames * parts + 1, dtype=torch.int32, device=device) * frame_tokens // parts


def frame_ages(window: Window, frames: int, chunk: range, sink_start: int) -> list[int]:
    """`View.ages` of one video, whose cache has room for so many frames."""
    last = chunk.stop - 1

    def frame_in(place: int) -> int:
        if window.size is None or place < window.sink or place > last:
            return place + sink_start
        return last - (last - place) % (window.size - window.sink)

    return [chunk.start - frame_in(place) for place in range(frames)]
