"""The memory that a rollout leases, kept from one video to the next, and the CUDA graphs that are captured on it."""

import ctypes
import gc
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..utils.memory import check_fits, storage_bytes
from .generator import Generator
from .layout import Layout

Outputs = tuple[Tensor, ...]
NON_BLOCKING = 1  # cudaStreamNonBlocking: another thread's work on the default stream then cannot spoil a capture
_capturing = threading.Lock()  # torch allows one capture at a time
MAX_IDLE = 2  # workspaces a model keeps; one is gigabytes at full size


class Graphs:
    """Replays functions whose outputs are [1, rows, width] with at most `max_rows`."""

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self.recorder = Recorder(device)
        self.max_rows = max_rows
        self.buffers: dict[Hashable, Tensor] = {}
        self.recorded: dict[Hashable, tuple[Any, Outputs]] = {}

    def run(self, name: Hashable, function: Callable[..., Outputs], *arguments: Any) -> Outputs:
        """`function(*arguments)`, valid until the next call. It may read nothing else that changes between calls.

        A graph freezes shapes and Python values, so the `name` and those among the arguments select the graph.
        """
        values, structure = tree_flatten(arguments)
        key = name, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in values)
        static = [self._static_input(i, x) if isinstance(x, Tensor) else x for i, x in enumerate(values)]
        if key in self.recorded:
            graph, outputs = self.recorded[key]
            graph.replay()
            return outputs

        def run_static() -> Outputs:
            results = function(*tree_unflatten(static, structure))
            return tuple(self._copied(x, ("output", i), self.max_rows * x.shape[2]) for i, x in enumerate(results))

        # This run is the call itself, and no replay follows it. A merged pass overwrites keys that its clean rows
        # have read, so it would not give the same result twice.
        outputs = run_static()
        self.recorded[key] = self.recorder.record(run_static), outputs
        return outputs

    def _static_input(self, position: int, x: Tensor) -> Tensor:
        """Sizes within a factor of two share a buffer, so that the memory of all graphs stays near the largest's."""
        return self._copied(x, ("input", position), 1 << x.numel().bit_length())

    def _copied(self, x: Tensor, name: Hashable, room: int) -> Tensor:
        key = name, room, x.dtype
        if key not in self.buffers:
            self.buffers[key] = x.new_empty(room)
        return self.buffers[key][: x.numel()].view(x.shape).copy_(x)


class Recorder:
    """Its graphs share their temporary memory, so they must replay one after another.

    Destroying any graph frees the cuBLAS workspace of the stream that captured it (pytorch/pytorch#193402), and
    torch deals its 32 streams out in turns. So this stream is created apart from those, and runs nothing but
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

        This thread must have run it before, to compile kernels and plan cuDNN, which a capture could not.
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


def _create_stream(device: torch.device) -> torch.cuda.ExternalStream:
    handle = ctypes.c_void_p()
    runtime = ctypes.CDLL(None)  # torch has loaded the CUDA runtime, but wraps no call that takes a stream's flags
    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaStreamCreateWithPriority(ctypes.byref(handle), NON_BLOCKING, 0))
    return torch.cuda.ExternalStream(handle.value, device)


def _destroy(graphs: list[torch.cuda.CUDAGraph], stream: int) -> None:
    """The graphs go first. A new stream may get this one's address, and must not inherit its cuBLAS workspace."""
    for graph in graphs:
        graph.reset()
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamDestroy(stream))


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another workspace's graphs would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_bytes(model: Generator, layout: Layout) -> int:
    caches = layout.history.caches(model, layout, torch.device("meta"))
    return storage_bytes([vars(cache) for cache in caches])


class Workspace:
    """All the memory that a pass uses beyond the weights and its own short-lived tensors.

    A graph freezes addresses, so caches and graphs stay together. It must not refer to its model, or the pool would
    keep the model alive.
    """

    def __init__(self, model: Generator, layout: Layout) -> None:
        what = f"the cache for batch {layout.batch}, size {layout.size} and {layout.frames} frames of {layout.window}"
        check_fits(cache_bytes(model, layout), model.device, what, "use a smaller window, size or batch")
        self.layout = layout
        self.model_state = _model_state(model)
        self.cache, self.text = layout.history.caches(model, layout, model.device)
        self.graphs = Graphs(model.device, layout.chunk_tokens) if layout.graphs else None
        self._kept: dict[tuple[object, ...], Tensor] = {}
        self._scratch = self.text.keys[0].new_empty(0)

    def kept(self, what: str, shape: tuple[int, int, int], dtype: torch.dtype) -> Tensor:
        """A buffer [layers, rows, width] that only some rollouts need. Once it is made it stays, so graphs may use it.

        It has room for a chunk of every video, so one allocation serves any count of rows.
        """
        layers, _, width = shape
        key = what, layers, width, dtype
        if key not in self._kept:
            size = layers * self.layout.chunk_tokens * width
            check_fits(size * dtype.itemsize, self.layout.device, f"keeping {what}", "use a smaller size or batch")
            self._kept[key] = self._scratch.new_empty(size, dtype=dtype)
        return self._kept[key][: math.prod(shape)].view(shape)

    def scratch(self, rows: int, width: int) -> Tensor:
        """A dense [rows, width] in the model's dtype, valid until the next call.

        A card's allocator keeps freed memory. A CPU's hands large blocks back to the system, and faulting them in
        again in every layer can cost a fifth of a pass.
        """
        if not self._scratch.is_cpu:
            return self._scratch.new_empty((rows, width))
        if len(self._scratch) < rows * width:
            self._scratch = self._scratch.new_empty(rows * width)
        return self._scratch[: rows * width].view(rows, width)

    def is_scratch(self, x: Tensor) -> bool:
        return x.is_cpu and x.data_ptr() == self._scratch.data_ptr()


def _model_state(model: Generator) -> tuple[object, ...]:
    """What a graph freezes of a model. It changes when that is moved, cast, quantised, hooked or given new modules."""
    modules = [(id(module), *module._forward_hooks, *module._forward_pre_hooks) for module in model.modules()]
    weights = [(id(weight), weight.data_ptr()) for weight in model.parameters()]
    return model.device, model.dtype, modules, weights


_idle: WeakKeyDictionary[Generator, list[Workspace]] = WeakKeyDictionary()
_lock = threading.RLock()  # re-entrant: the garbage collector may close a stream at any point


@torch.inference_mode()
def lease(model: Generator, layout: Layout) -> Workspace:
    """A workspace that no other rollout holds."""
    state = _model_state(model)
    with _lock:
        idle = _idle[model] = [workspace for workspace in _idle.get(model, []) if workspace.model_state == state]
        layouts = [workspace.layout for workspace in idle]
        if layout in layouts:
            return idle.pop(layouts.index(layout))
    try:
        return Workspace(model, layout)
    except MemoryError:
        if not idle:
            raise
    free_workspaces(model)
    return Workspace(model, layout)


def release(model: Generator, workspace: Workspace) -> None:
    with _lock:
        idle = _idle.setdefault(model, [])
        idle.append(workspace)
        del idle[:-MAX_IDLE]


def free_workspaces(model: Generator) -> None:
    """Free the caches and graphs that `model` keeps between videos. Running rollouts keep theirs."""
    with _lock:
        _idle.pop(model, []).clear()
