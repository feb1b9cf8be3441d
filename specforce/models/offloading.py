"""A large encoder that shares a GPU with the generator."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..engine import Generator, Layout, Ring, cache_bytes
from ..utils.memory import free_bytes

# Allowances for one video of the 1.3B model at 480x832 in 16 bits. Other shapes get them in proportion.
GRAPH_BYTES = 2e9  # with a prompt switch's temporaries
DECODER_BYTES = 8e9  # Wan's VAE, which may be needed to encode even beside the tiny decoder
FRAME_TOKENS = 30 * 52
CHUNK_VALUES = 3 * FRAME_TOKENS * 1536
CACHES = 2  # a comparison, or a drafter, runs a second video in turns with the first


class OffloadedEncoder:
    """It remains on the GPU if it `stays`, or while the memory that `leave_room` asked for is free.

    Otherwise its `model` is offloaded to the CPU after each use.
    """

    def __init__(self, model: Any, device: torch.device, stays: bool) -> None:
        self.model = model
        self.device = device
        self.stays = stays
        self._room = math.inf
        self._visits = 0
        self._lock = threading.RLock()  # a stream's prompt may be switched from any thread

    def leave_room(self, size: float) -> None:
        """From now on, remain on the GPU only while `size` bytes of it are free."""
        with self.visit():
            self._room = size

    @contextmanager
    def visit(self) -> Iterator[None]:
        """All calls within the block share one move to the GPU."""
        with self._lock:
            self._visits += 1
            try:
                yield
            finally:
                self._visits -= 1
                if not self._visits and self._must_offload():
                    self.model.to("cpu")
                    torch.cuda.empty_cache()

    def _must_offload(self) -> bool:
        if self.stays or not any(weight.is_cuda for weight in self.model.parameters()):
            return False
        return free_bytes(self.device) < self._room


def video_bytes(model: Generator, layout: Layout) -> float:
    """A generous estimate of the KV caches, the CUDA graphs and the decoding of these videos."""
    widest_pass = layout.window.chunk if issubclass(layout.history, Ring) else layout.frames
    graphs = GRAPH_BYTES * widest_pass * layout.frame_tokens * model.config.dim / CHUNK_VALUES
    decoder = DECODER_BYTES * layout.frame_tokens / FRAME_TOKENS
    return CACHES * cache_bytes(model, layout) + layout.batch * model.dtype.itemsize * (graphs + decoder) / 2
