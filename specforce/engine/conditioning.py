"""A world model's inputs beside the prompt."""

from abc import ABC, abstractmethod

from torch import Tensor


class Conditioning(ABC):
    """What a model sees beside the prompt, a few frames at a time. Only its family's history reads it."""

    size: tuple[int, int]  # of the latents
    frames: int | None = None  # how many latent frames it covers; None if it never ends
    batch: int = 1  # 1 serves every video

    @abstractmethod
    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Return these frames' further input channels [batch, C, F, H, W] and their camera, on any device."""
