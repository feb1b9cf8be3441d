"""A video's past: each video's own track, and a family's policy for what a chunk sees of it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from .cache import AttentionCache, TextCache
from .config import EngineConfig
from .generator import Generator
from .layout import Layout
from .segments import Segment
from .window import Window

if TYPE_CHECKING:
    from .request import Request
    from .runner import Runner


class Conditioning(ABC):
    """What a model sees beside the prompt, a few frames at a time. Only its family's history reads it."""

    size: tuple[int, int]  # of the latents
    frames: int | None = None  # how many it covers, if it ends
    batch: int = 1  # 1 serves every video

    @abstractmethod
    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """The further input channels [batch, C, F, H, W] of these frames and their camera, on any device."""


@dataclass(eq=False)
class Track:
    """One video's own state, which lasts while the batches that it shares passes with come and go."""

    row: int  # of the KV cache
    history: deque[Tensor]  # the clean frames that its `History` keeps, each [1, C, 1, H, W]
    conditioning: Conditioning | None = None  # its own, or a batch's with a row for each of the cache's
    start: int = 0  # the current chunk's first frame
    sink_start: int = 0  # the sink's first frame, which a prompt switch can move
    is_sink_saved: bool = False
    failure: BaseException | None = None


def frames_of(tracks: Sequence[Track], places: Sequence[int]) -> Tensor:
    """[B, C, F, H, W]: these entries of each track's history."""
    frames = [track.history[place] for track in tracks for place in places]
    return torch.cat(frames, 2)[0].unflatten(1, (len(tracks), len(places))).transpose(0, 1).contiguous()


def last_frames(tracks: Sequence[Track], count: int) -> Tensor:
    return frames_of(tracks, range(-count, 0))


class History(ABC):
    """What a chunk sees of the frames before it, and the passes that put that into the cache.

    A model's `Traits` name its class, whose class methods say what it takes and allocates. An instance serves one
    batch of tracks, which `given` frames head. `Ring` is the usual one.
    """

    has_fixed_lengths: ClassVar[bool] = True  # a chunk's count of keys follows from its position alone
    serves_streams: ClassVar[bool] = True  # the tracks may be at different positions

    def __init__(self, runner: "Runner", tracks: Sequence[Track], config: EngineConfig, given: int) -> None:
        self.runner = runner
        self.layout = runner.layout
        self.tracks = tracks
        self.config = config
        self.given = given
        self.pending: Segment | None = None  # a clean segment that is still to run

    @classmethod
    def window(cls, model: Generator, asked: Window) -> Window:
        """The frames that the cache holds."""
        return asked

    @classmethod
    def check(cls, model: Generator, request: "Request") -> None:
        """Raise if it cannot serve the request."""
        if request.conditioning is not None:
            raise ValueError("conditioning is for a world model; this one has no camera")

    @classmethod
    def blank(cls, model: Generator, size: tuple[int, int]) -> Conditioning | None:
        """Conditioning to warm up with, if the model needs any."""
        return None

    @classmethod
    @abstractmethod
    def caches(cls, model: Generator, layout: Layout, device: torch.device) -> tuple[AttentionCache, TextCache]: ...

    @classmethod
    def new_track(cls, row: int, layout: Layout, conditioning: Conditioning | None) -> Track:
        return Track(row, deque(maxlen=layout.window.size), conditioning)

    @classmethod
    def on_device(cls, segment: Segment, runner: "Runner") -> Segment:
        """The last word on a segment, within its pass. A graph may hold this."""
        return segment

    @abstractmethod
    def set_prompt(self, tracks: Sequence[Track], prompt: Tensor, keep_sink: bool) -> None:
        """Give these tracks a prompt each, from the current chunk on."""

    @abstractmethod
    def open_chunk(self) -> Segment:
        """Called before the current chunk's first step, which may run together with what is `pending`."""

    def revisited(self, segment: Segment) -> Segment:
        """Without the work that only the first pass on its frames does."""
        return segment._replace(sink_rotation=None)

    def modulation(self, timestep: float) -> Tensor:
        """Of a step on the current chunk."""
        return self.runner.modulation(timestep)

    @abstractmethod
    def kv_lens(self) -> tuple[int, ...]:
        """The keys that the current chunk sees, for each row of the cache; 0 where no track has it."""

    @abstractmethod
    def close_chunk(self, latents: Tensor, segment: Segment | None) -> None:
        """Called before the tracks move on. A chunk that has had no step has no segment."""

    def can_merge(self, pending: Segment) -> bool:
        return True

    def write_pending(self) -> None:
        """Run the segment that waits, if there is one, as a pass of its own."""
        if self.pending is not None:
            self.runner.run(self.pending)
            self.pending = None
