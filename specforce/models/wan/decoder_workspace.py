"""The working memory and the CUDA graphs of Wan's decoder, in which videos of one shape take turns."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine import OPS, Graphs
from ...ops.backends import kernels
from ...ops.winograd import HISTORY, TAPS
from ...utils.memory import free_bytes
from .decoder_filters import output_block
from .decoder_layers import Layers
from .vae_weights import decoder_shapes

State = list[Any]  # each causal convolution's last input frames [B, C, 2, H, W], in diffusers' order
COLOURS = 3
CUDNN_CANDIDATES = 32  # algorithms to time, as in UnStep. torch's default is the heuristic's first 10
MIN_FREE_STATES = 2  # a state stays on the GPU only if this many times its size is free there
_cudnn_settings = threading.Lock()  # cuDNN's settings are global to the process


class LazyState:
    """The state after a chunk. It is copied out of the working memory when it is first asked for.

    A caller keeps the previous state until the chunk is known not to have overflowed. Delaying the copy until then
    means that the two states are never in memory together.
    """

    def __init__(self, copy: Callable[[], State], lock: AbstractContextManager[Any]) -> None:
        self._copy = copy
        self._lock = lock
        self._state: State | None = None

    def __call__(self) -> State:
        with self._lock:
            if self._state is None:
                self._state = self._copy()
            return self._state


class Decoded(NamedTuple):
    """A chunk that has been launched. The host has not waited for any of it."""

    pixels: Tensor  # [B, T, H, W, 3]
    is_finite: Tensor  # bool, for each latent frame
    state: LazyState


class DecoderWorkspace:
    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        backend: str,
        shape: tuple[int, int, int],
        graphs: bool = True,
    ) -> None:
        """Allocate the working memory. `shape` is the number of videos, and their latents' height and width."""
        videos, height, width = shape
        self._shapes: dict[str, torch.Size] = {}  # the shape of each causal convolution's history
        self._stride = 1  # frames for each latent frame but the first
        for name, sizes in decoder_shapes(config).items():
            layer = name.removeprefix("decoder.").removesuffix(".weight")
            if len(sizes) == 5 and sizes[2] == TAPS:
                self._shapes[layer] = torch.Size((videos, HISTORY, height, width, sizes[1]))
            if layer.endswith("time_conv"):
                self._stride *= 2
            if layer.endswith("resample.1"):
                height, width = 2 * height, 2 * width
        self._picture = height, width, COLOURS
        self._block = output_block(config)
        self._bias = weights["conv_out.bias"].repeat(self._block[1])

        self._memory = weights["conv_in"].new_empty(sum(size.numel() for size in self._shapes.values()))
        self._layers = Layers(weights, dict(zip(self._shapes, self._views(self._memory), strict=True)), backend)
        self._lock = threading.RLock()
        # Weak references to the latest chunk's `Decoded.state`, and to the first tensor that it returned.
        self._latest_state: Callable[[], LazyState | None] = lambda: None
        self._latest_tensor: Callable[[], Tensor | None] = lambda: None

        has_graphs = graphs and self._memory.is_cuda and backend == "triton" and not kernels().INTERPRETED
        self.graphs = Graphs(self._memory.device, videos * self._stride * height) if has_graphs else None

    def decode(self, latents: Tensor, state: State | None, dtype: torch.dtype, is_unedited: bool) -> Decoded:
        """Launch the decoding of latents [B, F, H, W, C] into pixels of this dtype. `state` is left unchanged.

        is_unedited:  whether nobody can have written to `state`. If it is the latest, it then need not be loaded
        """
        with self._lock:
            if (unclaimed := self._latest_state()) is not None:
                unclaimed()  # another video still needs what this one will overwrite
            self._load(state or [], is_unedited)

            counts = [self._stride] * latents.shape[1]
            if not state:
                counts[0] = 1
            pixels = latents.new_empty((len(latents), sum(counts), *self._picture), dtype=dtype)
            flags = []
            for number, out in enumerate(pixels.split(counts, 1)):
                arguments = latents[:, number : number + 1], number == 0 and not state
                if self.graphs:
                    blocks, is_finite = self.graphs.run("frame", self._frame, *arguments)
                else:
                    blocks, is_finite = self._frame(*arguments)
                self._write_pixels(blocks, out)
                flags.append(is_finite.clone())

            after = LazyState(self._copy_state, self._lock)
            self._latest_state = weakref.ref(after)
            return Decoded(pixels, torch.cat(flags), after)

    def _frame(self, latent: Tensor, is_first: bool) -> tuple[Tensor, Tensor]:
        """Return a latent frame's blocks of pixels and whether all are finite, shaped as a graph's outputs must be."""
        with _cudnn_benchmark() if latent.is_cuda else nullcontext():
            blocks = self._layers(latent, is_first)
        _, width, _ = self._picture
        return blocks.reshape(1, -1, width * COLOURS), blocks.isfinite().all().view(1, 1, 1)

    def _write_pixels(self, blocks: Tensor, out: Tensor) -> None:
        """Sort the last convolution's blocks into frames [B, T, H, W, 3], with their bias and the clamp."""
        rows, columns = self._block
        B, T, H, W, _ = out.shape
        lines = T * H // rows
        source = blocks.view(B, lines, W // columns, rows, columns * COLOURS).transpose(2, 3)
        OPS.clamp_pixels.default(source, self._bias, out.view(source.shape), self._layers.backend)

    def _views(self, memory: Tensor) -> list[Tensor]:
        parts = memory.split([shape.numel() for shape in self._shapes.values()])
        return [part.view(shape) for part, shape in zip(parts, self._shapes.values(), strict=True)]

    @cached_property
    def _keeps_states_on_host(self) -> bool:
        """Whether states go to host memory. One takes 1.9 GB at 480x832, which a small GPU needs for the generator."""
        return self._memory.is_cuda and free_bytes(self._memory.device) < MIN_FREE_STATES * self._memory.nbytes

    def _copy_state(self) -> State:
        with torch.inference_mode(False):
            if self._keeps_states_on_host:
                copy = torch.empty_like(self._memory, device="cpu", pin_memory=True).copy_(self._memory)
            else:
                copy = self._memory.clone()
            state = [x.movedim(4, 1) for x in self._views(copy)]
            self._latest_tensor = weakref.ref(state[0])
            return state

    def _load(self, state: State, is_unedited: bool) -> None:
        """Put a state in the working memory, unless it is there. One from diffusers may lack frames that are zero."""
        is_loaded = is_unedited and bool(state) and state[0] is self._latest_tensor()
        self._latest_tensor = lambda: None
        if is_loaded:
            return
        self._memory.zero_()
        for history, frames in zip(self._layers.history.values(), state, strict=False):
            if isinstance(frames, Tensor):
                own = history.movedim(4, 1)[:, :, -frames.shape[2] :]
                if own.shape != frames.shape:
                    raise ValueError(f"the state is of videos of another shape: it has {list(frames.shape)}")
                own.copy_(frames)


@contextmanager
def _cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape: its heuristic may miss the tiles for 96 and 192 channels.

    torch remembers the winners, so the capture that follows a frame's first run uses them. A timing can fall either
    way, so a caller who has asked for deterministic algorithms keeps their own settings.
    """
    cudnn = torch.backends.cudnn
    with _cudnn_settings:
        callers_settings = cudnn.benchmark, cudnn.benchmark_limit
        if not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
            cudnn.benchmark = True
            cudnn.benchmark_limit = CUDNN_CANDIDATES
        try:
            yield
        finally:
            cudnn.benchmark, cudnn.benchmark_limit = callers_settings
