"""Named ranges for Nsight and for torch's profiler."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

import torch

Watcher = Callable[[str], AbstractContextManager[None]]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_ranges(watcher: Watcher) -> Iterator[None]:
    """Enter `watcher(name)` around each named range."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def named_range(name: str, device: torch.device) -> Iterator[None]:
    with ExitStack() as ranges:
        if device.type == "cuda":
            ranges.enter_context(torch.cuda.nvtx.range("{}", name))
        if torch.autograd._profiler_enabled():
            ranges.enter_context(torch.profiler.record_function(name))
        if watcher := _watcher.get():
            ranges.enter_context(watcher(name))
        yield
