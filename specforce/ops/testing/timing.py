"""Clocks and gauges that mean the same on a CPU and on a GPU."""

import contextlib
import math
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ...utils.clock import mark, seconds_between
from ...utils.ranges import watching_ranges


def now(device: torch.device) -> float:
    """Wait for the device to finish its work, and return the time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(device: torch.device, call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Return the seconds until the device has finished the call's work, and the call's result."""
    began = now(device)
    result = call(*arguments)
    return now(device) - began, result


@contextlib.contextmanager
def timed_steps(device: torch.device) -> Iterator[dict[str, list[float]]]:
    """Yield a dict that gets the seconds of each step and refresh once the block ends.

    On a GPU the times come from CUDA events, so timing adds no sync between steps.
    """
    marks = []

    @contextlib.contextmanager
    def watch(name: str) -> Iterator[None]:
        start = mark(device) if name.startswith(("step", "refresh")) else None
        yield
        if start is not None:
            marks.append((name, start, mark(device)))

    seconds: dict[str, list[float]] = {}
    with watching_ranges(watch):
        yield seconds
    for name, start, stop in marks:
        seconds.setdefault(name, []).append(seconds_between(start, stop))


def standard_error(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean; None for a single value, whose noise is unknown."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def quantiles_ms(seconds: Sequence[Any]) -> list[float]:
    """Return the median and the 99th percentile, in milliseconds."""
    return [1e3 * float(torch.tensor(seconds, dtype=torch.float64).quantile(share)) for share in (0.5, 0.99)]


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):  # the peak is then the process's whole life's
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int | None:
    """Return peak bytes: all that torch reserved on a GPU, graphs included; on a CPU, the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 if peak else None


def profiled(work: Callable[[], object], device: torch.device) -> tuple[float, profile]:
    """Run `work` under torch's profiler. Return its seconds, and the profiler with its events."""
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints an error that there is no GPU
    with profile(activities=activities) as profiler:
        seconds, _ = timed(device, work)
    return seconds, profiler
