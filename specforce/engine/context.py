"""Context policies, which choose the frames that each head reads. `key_ranges.py` turns those into ranges of slots."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .generator import Config
from .window import Window


class View(NamedTuple):
    """What a context policy sees: the KV cache of one segment, at one layer."""

    config: Config
    window: Window
    ages: Tensor  # [B, frames]: how long before the chunk each frame of the cache lies. 1 is the newest clean one
    clean: bool
    layer: int
    cache: Any = None  # None, with `q`, where keys are only counted
    q: Tensor | None = None  # the queries of that layer
    choice: Tensor | None = None  # what the policy's `choose` returned for this chunk, once it has been called
    starts: Tensor | None = None  # [B]: the first frame of each video's chunk

    @property
    def places(self) -> Tensor:
        """Each cached frame's place in the cache, [frames]. The sink has the first places."""
        return torch.arange(self.ages.shape[1], device=self.ages.device)


class ContextPolicy(ABC):
    """A rule for which cached frames each attention head reads.

    A policy must hold no state of a video, and must not sync with the host, since a CUDA graph may capture its work.
    """

    parts: ClassVar[int] = 1  # how many parts of a frame it can choose separately
    clean_only: ClassVar[bool] = False
    choosing_layer: ClassVar[int | None] = None  # the layer that calls `choose`. Earlier ones must not depend on it

    def window(self, asked: Window) -> Window:
        """Return the window to run with, given the one that the caller asked for."""
        return asked

    def check(self, config: Config, window: Window, ranks: int) -> None:  # noqa: B027
        """Raise if the policy cannot serve this model, window and number of ranks."""

    def looks_at(self, layer: int) -> bool:
        """Return whether `reads` must be called again in every pass, once this layer's keys are written."""
        return False

    def choose(self, view: View) -> Tensor:
        """Return bool [B, frames, parts] from the cache's keys. It is called only in a chunk's first pass."""
        raise NotImplementedError(f"{type(self).__name__} has a choosing_layer, and so must define choose")

    @abstractmethod
    def reads(self, view: View) -> Tensor:
        """Return what is read, as bool that broadcasts to [layers, B, heads, frames, parts]. The chunk always is."""


def reads(policies: Sequence[ContextPolicy], view: View, choices: Mapping[ContextPolicy, Tensor]) -> Tensor:
    """Return the mask of what all the policies read, with the chunk itself."""
    is_chunk = (view.ages <= 0)[None, :, None, :, None]
    masks = [policy.reads(view._replace(choice=choices.get(policy))) for policy in policies]
    return reduce(torch.logical_and, masks) | is_chunk


def part_bounds(frame_tokens: int, parts: int, frames: int, device: torch.device) -> Tensor:
    """Return the first slot of each part of `frames` frames, followed by the end of the last part."""
    return torch.arange(frames * parts + 1, dtype=torch.int32, device=device) * frame_tokens // parts


def frame_ages(window: Window, frames: int, chunk: range, sink_start: int) -> list[int]:
    """Return `View.ages` for one video, whose cache can hold `frames` frames."""
    last = chunk.stop - 1

    def frame_in(place: int) -> int:
        if window.size is None or place < window.sink or place > last:
            return place + sink_start
        return last - (last - place) % (window.size - window.sink)

    return [chunk.start - frame_in(place) for place in range(frames)]
