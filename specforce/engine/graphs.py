"""Capturing passes as CUDA graphs, and replaying them on static inputs."""

import ctypes
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

Outputs = tuple[Tensor, ...]
NON_BLOCKING = 1  # cudaStreamNonBlocking: another thread's work on the default stream then cannot spoil a capture
_capturing = threading.Lock()  # torch allows one capture at a time
_replays = ContextVar("replays", default=True)


@contextmanager
def without_replay() -> Iterator[None]:
    """Run eagerly whatever a graph would capture or replay, on the same shapes and buffers. A tracer needs that."""
    token = _replays.set(False)
    try:
        yield
    finally:
        _replays.reset(token)


class Graphs:
    """A cache of CUDA graphs, for functions whose outputs are [1, rows, width] with at most `max_rows` rows."""

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self.device = device
        self.max_rows = max_rows
        self.buffers: dict[Hashable, Tensor] = {}
        self.recorded: dict[Hashable, tuple[Any, Outputs]] = {}

    @cached_property
    def recorder(self) -> "Recorder":
        return Recorder(self.device)

    def run(self, name: Hashable, function: Callable[..., Outputs], *arguments: Any) -> Outputs:
        """Return `function(*arguments)`, by replaying its graph if there is one. It is valid until the next call.

        Whatever the function reads that changes between calls must be among its arguments. A graph freezes shapes and
        Python values, so the `name` and those among the arguments select the graph.
        """
        values, structure = tree_flatten(arguments)
        key = name, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in values)
        static = [self._static_input(i, x) if isinstance(x, Tensor) else x for i, x in enumerate(values)]
        if key in self.recorded and _replays.get():
            graph, outputs = self.recorded[key]
            graph.replay()
            return outputs

        def run_static() -> Outputs:
            results = function(*tree_unflatten(static, structure))
            return tuple(self._copied(x, ("output", i), self.max_rows * x.shape[2]) for i, x in enumerate(results))

        # This run is the call itself, and no replay follows it. A merged pass overwrites keys that its clean rows
        # have read, so it would not give the same result twice.
        outputs = run_static()
        if _replays.get():
            self.recorded[key] = self.recorder.record(run_static), outputs
        return outputs

    def _static_input(self, position: int, x: Tensor) -> Tensor:
        """Copy x into a static buffer. Sizes within a factor of two share one, so memory stays near the largest's."""
        return self._copied(x, ("input", position), 1 << x.numel().bit_length())

    def _copied(self, x: Tensor, name: Hashable, capacity: int) -> Tensor:
        key = name, capacity, x.dtype
        if key not in self.buffers:
            self.buffers[key] = x.new_empty(capacity)
        return self.buffers[key][: x.numel()].view(x.shape).copy_(x)


class Recorder:
    """A recorder of CUDA graphs that share their temporary memory, and so must replay one after another.

    Destroying any graph frees the cuBLAS workspace of the stream that captured it (pytorch/pytorch#193402), and
    torch hands out its 32 streams round-robin. So this stream is created apart from those, and runs nothing but
    captures: its workspace lies in the graphs' own pool, which lives as long as they do.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = _create_stream(device)
        self.graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, _destroy, self.graphs, self.stream.cuda_stream).atexit = False

    def record(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Capture the function, which executes none of its work.

        This thread must have run it before, to compile kernels and build cuDNN plans, which a capture could not.
        """
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        with _capturing, torch.cuda.device(self.device), _no_garbage_collection():
            if torch.__version__ < "2.13":
                # The first graph allocates random state that all later ones update. As inference tensors, it
                # would break the caller's own captures.
                with torch.inference_mode(False):
                    graph.register_generator_state(torch.cuda.default_generators[torch.cuda.current_device()])
            with torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"):
                function()
        return graph


def replay_problem(function: Callable[[], Tensor], device: torch.device) -> str | None:
    """Capture a function, and say how its replay differs from its call; None if it does not."""
    expected = function().float()
    recorder = Recorder(device)
    results = []
    try:
        graph = recorder.record(lambda: results.append(function()))
    except RuntimeError as error:
        return f"cannot be captured ({error})"
    results[0].fill_(torch.nan)
    graph.replay()
    if not (results[0] - expected).norm() <= 0.1 * expected.norm():  # an 8-bit kernel need not repeat its bits
        return "gives another result when it is replayed, as it would if it launched on the default stream"
    return None


def _create_stream(device: torch.device) -> torch.cuda.ExternalStream:
    handle = ctypes.c_void_p()
    runtime = ctypes.CDLL(None)  # torch has loaded the CUDA runtime, but wraps no call that takes a stream's flags
    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaStreamCreateWithPriority(ctypes.byref(handle), NON_BLOCKING, 0))
    return torch.cuda.ExternalStream(handle.value, device)


def _destroy(graphs: list[torch.cuda.CUDAGraph], stream: int) -> None:
    """Destroy the graphs, then their stream. A new stream at its address must not inherit its cuBLAS workspace."""
    for graph in graphs:
        graph.reset()
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamDestroy(stream))


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause garbage collection, because freeing another workspace's graphs would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
