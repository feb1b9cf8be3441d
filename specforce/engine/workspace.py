"""The memory that a rollout leases, kept from one video to the next."""

import math
import threading
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..utils.memory import check_fits, storage_bytes
from .generator import Generator
from .graphs import Graphs
from .layout import Layout

MAX_IDLE = 2  # workspaces a model keeps; one is gigabytes at full size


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
        # What each context policy that chooses has chosen for each video's current chunk.
        self.choices = {
            policy: self.text.lengths.new_zeros((layout.batch, layout.frames, policy.parts), dtype=torch.bool)
            for policy in layout.context
            if policy.choosing_layer is not None
        }
        self._kept: dict[tuple[object, ...], Tensor] = {}
        self._scratch = self.text.keys[0].new_empty(0)

    def kept(self, what: str, shape: tuple[int, int, int], dtype: torch.dtype) -> Tensor:
        """Return a buffer [layers, rows, width] that only some rollouts need. It stays, so graphs may use it.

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
        """Return a contiguous [rows, width] in the model's dtype, valid until the next call.

        A GPU's allocator keeps freed memory. A CPU's hands large blocks back to the system, and faulting them in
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
    """Return what a CUDA graph freezes of a model.

    The result changes when the model is moved, cast, quantised, hooked or given new modules.
    """
    modules = [(id(module), *module._forward_hooks, *module._forward_pre_hooks) for module in model.modules()]
    weights = [(id(weight), weight.data_ptr()) for weight in model.parameters()]
    return model.device, model.dtype, modules, weights


_idle: WeakKeyDictionary[Generator, list[Workspace]] = WeakKeyDictionary()
_lock = threading.RLock()  # re-entrant: the garbage collector may close a stream at any point


@torch.inference_mode()
def lease(model: Generator, layout: Layout) -> Workspace:
    """Return a workspace for this layout that no other rollout holds: an idle one, or a new one."""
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
    """Free the KV caches and CUDA graphs that `model` keeps between videos. Running rollouts keep theirs."""
    with _lock:
        _idle.pop(model, []).clear()
