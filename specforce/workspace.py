"""The memory that a rollout leases, kept from one video to the next."""

import threading
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from .cache import Buffers, RingCache, TextCache
from .graphs import Graphs
from .memory import check_fits
from .models.wan import Wan
from .window import Window


class Layout(NamedTuple):
    """What a workspace is made for."""

    batch: int
    grid: tuple[int, int]  # a frame's rows and columns of tokens
    window: Window
    frames: int  # that the cache holds
    backend: str
    graphs: bool
    ranks: int = 1  # that share the heads


class Workspace(Buffers):
    """A graph freezes addresses, so caches and graphs stay together.

    It must not refer to its model, or the pool would keep the model alive.
    """

    def __init__(self, model: Wan, layout: Layout) -> None:
        config, (rows, columns), window = model.config, layout.grid, layout.window
        slots = layout.frames * rows * columns
        sink_copy = window.sink * rows * columns if window.relative else 0
        steered = config.camera * window.chunk * rows * columns
        vectors = (2 * slots + sink_copy) / layout.ranks + 2 * config.text_len + 2 * steered
        size = int(config.num_layers * layout.batch * vectors * config.dim)
        what = (
            f"the cache for batch {layout.batch}, size {(2 * rows, 2 * columns)} and {layout.frames} frames of {window}"
        )
        check_fits(size * model.dtype.itemsize, model.device, what, "use a smaller window, size or batch")

        self.layout, self.weights = layout, _addresses(model)
        heads, like = (config.num_heads, config.head_dim), model.patch_in.weight
        cache = RingCache(config.num_layers, (layout.batch, slots, heads[0] // layout.ranks, heads[1]), like)
        super().__init__(cache, TextCache(config.num_layers, (layout.batch, config.text_len, *heads), like))
        self.camera = like.new_empty(
            (config.num_layers, 1, layout.batch * steered, 2 * config.dim)
        )  # see conditioning.py
        self.graphs = Graphs(model.device) if layout.graphs else None


MAX_IDLE = 2  # workspaces a model keeps; one is gigabytes at full size
_idle: WeakKeyDictionary[Wan, list[Workspace]] = WeakKeyDictionary()
_lock = threading.RLock()  # re-entrant: the garbage collector may close a stream at any point


@torch.inference_mode()
def lease(model: Wan, layout: Layout) -> Workspace:
    """A workspace that no other rollout holds."""
    weights = _addresses(model)
    with _lock:
        idle = _idle[model] = [workspace for workspace in _idle.get(model, []) if workspace.weights == weights]
        if (layouts := [workspace.layout for workspace in idle]) and layout in layouts:
            return idle.pop(layouts.index(layout))
    try:
        return Workspace(model, layout)
    except MemoryError:
        if not idle:
            raise
    free_workspaces(model)
    return Workspace(model, layout)


def release(model: Wan, workspace: Workspace) -> None:
    workspace.cache.forget_sink()
    with _lock:
        idle = _idle.setdefault(model, [])
        idle.append(workspace)
        del idle[:-MAX_IDLE]


def free_workspaces(model: Wan) -> None:
    """Free the caches and graphs that `model` keeps between videos. Running rollouts keep theirs."""
    with _lock:
        _idle.pop(model, []).clear()


def _addresses(model: Wan) -> tuple[object, ...]:
    """Changes when the model is moved or cast."""
    return (model.device, model.dtype, *(weight.data_ptr() for weight in model.parameters()))
