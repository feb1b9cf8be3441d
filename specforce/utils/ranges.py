"""Named ranges for Nsight and for torch's profiler."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

import torch

# Is entered around each range, given its name. The benchmark times a chunk's steps so.
RANGE_WATCHER: ContextVar[Callable[[str], AbstractContextManager[None]] | None] = ContextVar("watcher", default=None)


@contextmanager
def named_range(name: str, device: torch.device) -> Iterator[None]:
    with ExitStack() as ranges:
        if device.type == "cuda":
            ranges.enter_context(torch.cuda.nvtx.range("{}", name))
        if torch.autograd._profiler_enabled():
            ranges.enter_context(torch.profiler.record_function(name))
        if watcher := RANGE_WATCHER.get():
            ranges.enter_context(watcher(name))
        yield
