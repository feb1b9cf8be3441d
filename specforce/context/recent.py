"""A shorter window for some heads."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..engine import Config, ContextPolicy, View, Window
from ..ops.checks import check_int
from .heads import Heads


@dataclass(frozen=True)
class Recent(ContextPolicy):
    """A context policy that reads only the video's first `sink` frames, the newest `frames` clean ones, and the chunk.

    It applies to every pass, and counts latent frames.

    heads:  bool [layers, heads], the heads that it applies to. By default all
    """

    sink: int
    frames: int
    heads: Any = None

    def __post_init__(self) -> None:
        check_int("sink", self.sink, 0)
        check_int("frames", self.frames, 0)
        object.__setattr__(self, "heads", Heads.of(self.heads))

    def check(self, config: Config, window: Window, ranks: int) -> None:
        """Raise unless the window keeps the sink that is read, and the mask of heads fits the model."""
        if window.size is not None and self.sink > window.sink:
            raise ValueError(f"{self!r} reads a sink of {self.sink} frames, and the window keeps {window.sink}")
        if self.heads:
            self.heads.check(config, ranks)

    def reads(self, view: View) -> Tensor:
        """Return the mask of the sink and the newest frames. Heads outside `heads` read every frame."""
        frames = ((view.places < self.sink) | (view.ages <= self.frames))[None, :, None, :, None]
        return frames if self.heads is None else frames | ~self.heads.on(frames.device)
