"""A large encoder that shares a GPU with the generator."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..engine import Generator, Layout, Ring, cache_bytes
from ..utils.memory import free_bytes, storage_bytes

# Allowances for one video of the 1.3B model at 480x832 in 16 bits. Other shapes get them in proportion.
GRAPH_BYTES = 2e9  # with a prompt switch's temporaries
DECODER_BYTES = 8e9  # Wan's VAE, which may be needed to encode even beside the tiny decoder
FRAME_TOKENS = 30 * 52
CHUNK_VALUES = 3 * FRAME_TOKENS * 1536
CACHES = 2  # a comparison, or a drafter, runs a second video in turns with the first
VISIT_ROOM = 4e9  # for the encoder's activations, and for what another thread's video allocates meanwhile


class OffloadedEncoder:
    """An encoder whose `model` lives on the GPU if it `stays`, or if that leaves the room that `leave_room` asked for.

    Otherwise the model lives in host memory, and each block is copied to the GPU while it runs.
    """

    def __init__(self, model: Any, device: torch.device, stays: bool) -> None:
        self.model = model
        self.device = device
        self.stays = stays
        self._size = storage_bytes(list(model.parameters()))
        self._is_on_device = False
        self._room = math.inf
        self._spare = 0.0  # the bytes that were free after the model moved to the GPU; videos may since hold some
        self._lock = threading.RLock()  # a stream's prompt may be switched from any thread

    def leave_room(self, size: float) -> None:
        """Keep the model on the GPU, from now on, only if that leaves `size` bytes there for videos."""
        with self._lock:
            self._room = size
            may_leave = self._is_on_device and self.device.type == "cuda" and not self.stays
            if may_leave and size > self._spare and size > free_bytes(self.device):
                self._move_out()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make `model` take and return tensors on the device within the block."""
        with self._lock, ExitStack() as stack:
            if self.stays or self.device.type != "cuda":
                self._move_in()
            elif not self._move_in_beside(self._room):
                stack.enter_context(block_by_block(self.model, self.device))
            yield

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Copy the model to the GPU once for all calls within the block, if the whole model fits there at present."""
        with self._lock:
            if self.device.type == "cuda":
                self._move_in_beside(VISIT_ROOM)
            try:
                yield
            finally:
                self.leave_room(self._room)

    def _move_in_beside(self, room: float) -> bool:
        """Move the model to the GPU if `room` bytes would stay free there. Return whether it is on the GPU."""
        if not self._is_on_device and (spare := free_bytes(self.device) - self._size) >= room:
            self._move_in()
            self._spare = spare
        return self._is_on_device

    def _move_in(self) -> None:
        self.model.to(self.device)
        self._is_on_device = True

    def _move_out(self) -> None:
        self.model.to("cpu")
        self._is_on_device = False
        torch.cuda.empty_cache()


@contextmanager
def block_by_block(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Let a model in host memory run on `device`, with one of its blocks there at a time.

    A block is an entry of a `ModuleList`. Embedding tables outside the blocks are read on the host: umT5's takes 2 GB.
    The few other weights are on the device throughout. Nothing is ever copied back.
    """
    on_host: dict[Tensor, Tensor] = {}

    def fetch(module: nn.Module, recurse: bool = True) -> None:
        for weight in (*module.parameters(recurse), *module.buffers(recurse=recurse)):
            weight.data = on_host.setdefault(weight, weight.data).to(device)

    def drop(module: nn.Module) -> None:
        for weight in (*module.parameters(), *module.buffers()):
            weight.data = on_host.pop(weight, weight.data)

    def prepare(module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, ids: ids[0].cpu()))
            hooks.enter_context(module.register_forward_hook(lambda _, ids, rows: rows.to(device)))
        elif isinstance(module, nn.ModuleList):
            for block in module:
                hooks.enter_context(block.register_forward_pre_hook(lambda block, _: fetch(block)))
                hooks.enter_context(block.register_forward_hook(lambda block, *_: drop(block)))
        else:
            fetch(module, recurse=False)
            for child in module.children():
                prepare(child)

    with ExitStack() as hooks:
        hooks.callback(drop, model)
        prepare(model)
        yield


def video_bytes(model: Generator, layout: Layout) -> float:
    """Return a generous estimate of the bytes for these videos' KV caches, CUDA graphs and decoding."""
    widest_pass = layout.window.chunk if issubclass(layout.history, Ring) else layout.frames
    graphs = GRAPH_BYTES * widest_pass * layout.frame_tokens * model.config.dim / CHUNK_VALUES
    decoder = DECODER_BYTES * layout.frame_tokens / FRAME_TOKENS
    return CACHES * cache_bytes(model, layout) + layout.batch * model.dtype.itemsize * (graphs + decoder) / 2
