"""Which keys each head reads. Policies say that in frames, and the kernels get it as ranges of slots."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .generator import Config

if TYPE_CHECKING:
    from .config import Window

MOST_RANGES = 4  # of whole frames: the sink's first, and a span that wraps round the ring


class View(NamedTuple):
    """The cache as one segment sees it, from a layer on."""

    config: Config
    window: "Window"
    ages: Tensor  # [B, frames]: how long before the chunk each frame of the cache lies. 1 is the newest clean one
    clean: bool
    layer: int
    cache: Any = None  # None, with `q`, where keys are only counted
    q: Tensor | None = None  # that layer's

    @property
    def places(self) -> Tensor:
        """[frames]. The sink has the first."""
        return torch.arange(self.ages.shape[1], device=self.ages.device)


class ContextPolicy(ABC):
    """It holds no state of a video, and reads nothing back, since a graph may hold its work."""

    parts: ClassVar[int] = 1  # of a frame, which it tells apart
    clean_only: ClassVar[bool] = False

    def window(self, asked: "Window") -> "Window":
        return asked

    def check(self, config: Config, window: "Window", ranks: int) -> None:  # noqa: B027
        """Raise if it cannot serve such a model."""

    def looks_at(self, layer: int) -> bool:
        """Whether it is asked again once this layer's keys are written."""
        return False

    @abstractmethod
    def reads(self, view: View) -> Tensor:
        """Bool that broadcasts to [layers, B, heads, frames, parts]. The chunk itself is read whatever this says."""


def reads(policies: Sequence[ContextPolicy], view: View) -> Tensor:
    """The same for all that the policies have in common."""
    is_chunk = (view.ages <= 0)[None, :, None, :, None]
    return reduce(torch.logical_and, (policy.reads(view) for policy in policies)) | is_chunk


def part_bounds(frame_tokens: int, parts: int, frames: int, device: torch.device) -> Tensor:
    """The first slot of each part of so many frames, and then their end."""
    return torch.arange(frames * parts + 1, dtype=torch.int32, device=device) * frame_tokens // parts


class KeyRanges:
    """Those of one segment in one pass."""

    def __init__(self, policies: Sequence[ContextPolicy], view: View, frame_tokens: int) -> None:
        self.policies = policies
        self.view = view
        self.frame_tokens = frame_tokens
        self._table: Tensor | None = None

    def __call__(self, layer: int, q: Tensor) -> Tensor:
        """Int32 [B, heads or 1, ranges, 2]."""
        if self._table is None or any(policy.looks_at(layer) for policy in self.policies):
            self._table = self._ranges(reads(self.policies, self.view._replace(layer=layer, q=q)))
        return self._table[layer % len(self._table)]

    def _ranges(self, mask: Tensor) -> Tensor:
        """Neighbouring parts make one range."""
        frames, parts = mask.shape[3:]
        count = MOST_RANGES + (parts > 1) * (parts + 2)
        padded = F.pad(mask.flatten(3), (1, 1))
        is_edge = padded[..., 1:] != padded[..., :-1]
        places = torch.where(is_edge, is_edge.cumsum(3) - 1, 2 * count)
        bounds = part_bounds(self.frame_tokens, parts, frames, mask.device).expand_as(places)
        table = bounds.new_zeros((*mask.shape[:3], 2 * count + 1)).scatter_(3, places, bounds)
        return table[..., :-1].unflatten(3, (count, 2)).contiguous()


def frame_ages(window: "Window", frames: int, chunk: range, sink_start: int) -> list[int]:
    """`View.ages` of one video, whose cache has room for so many frames."""
    last = chunk.stop - 1

    def frame_in(place: int) -> int:
        if window.size is None or place < window.sink or place > last:
            return place + sink_start
        return last - (last - place) % (window.size - window.sink)

    return [chunk.start - frame_in(place) for place in range(frames)]
