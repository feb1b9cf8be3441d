"""Showing where the work is: a bar on stderr, and named ranges for Nsight and for torch's profiler."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
WORTH_TELLING = 20  # seconds
# Is entered around each range, given its name. The benchmark times a chunk's steps so.
RANGE_WATCHER: ContextVar[Callable[[str], AbstractContextManager[None]] | None] = ContextVar("watcher", default=None)


def tracked(items: Iterable[Item], total: int | None, label: str, unit: str) -> Iterator[Item]:
    """A bar with the time left. A log gets one line with an estimate in its place. Only the first rank speaks."""
    from tqdm import tqdm  # late, as the ops must import without it

    speaks = os.environ.get("RANK", "0") == "0"
    began = time.perf_counter()
    untold = speaks and total is not None and not sys.stderr.isatty()
    for done, item in enumerate(tqdm(items, label, total, leave=False, unit=unit, disable=None if speaks else True), 1):
        yield item
        if untold and total and (spent := time.perf_counter() - began) > 3:
            untold = False
            left = spent / done * (total - done)
            if left > WORTH_TELLING:
                print(f"{label}: about {tqdm.format_interval(left)} more", file=sys.stderr, flush=True)


def mark(device: torch.device) -> Any:
    """This moment in the device's work, without waiting for it."""
    if device.type == "cuda":
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))
    return time.perf_counter()


def seconds_between(began: Any, ended: Any) -> float:
    if isinstance(ended, float):
        return ended - began
    ended.synchronize()
    return began.elapsed_time(ended) / 1000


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
