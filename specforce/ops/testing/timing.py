"""Clocks and gauges that mean the same on a CPU and on a GPU."""

import contextlib
import math
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ...utils.clock import mark, seconds_between
from ...utils.files import replacing
from ...utils.ranges import RANGE_WATCHER


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(device: torch.device, call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds until the device has finished the call's work, and its result."""
    began = now(device)
    result = call(*arguments)
    return now(device) - began, result


@contextlib.contextmanager
def timed_steps(device: torch.device) -> Iterator[dict[str, list[float]]]:
    """Yields a table that then gets the seconds of each step and refresh. A card's events mark them, so none waits."""
    marks = []

    @contextlib.contextmanager
    def watch(name: str) -> Iterator[None]:
        start = mark(device) if name.startswith(("step", "refresh")) else None
        yield
        if start is not None:
            marks.append((name, start, mark(device)))

    seconds: dict[str, list[float]] = {}
    token = RANGE_WATCHER.set(watch)
    try:
        yield seconds
    finally:
        RANGE_WATCHER.reset(token)
    for name, start, stop in marks:
        seconds.setdefault(name, []).append(seconds_between(start, stop))


def standard_error(values: Sequence[float]) -> float | None:
    """None for a single value, whose noise is unknown."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def quantiles_ms(seconds: Sequence[Any]) -> list[float]:
    """The median and the 99th percentile."""
    return [1e3 * float(torch.tensor(seconds, dtype=torch.float64).quantile(share)) for share in (0.5, 0.99)]


@cache
def _ballast(device: torch.device) -> Tensor:
    """Several times the last-level cache."""
    return torch.zeros(64 << 20, device=device)


def time_call(call: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Seconds of device time from a cold L2, and seconds that the host spent in the call. A CPU's are the same."""
    _ballast(device).sum()  # reading evicts, and unlike writing leaves no dirty lines for the call to flush
    if device.type != "cuda":
        return (timed(device, call)[0],) * 2
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(2_000_000)  # a millisecond's head start, so that the GPU does not wait for the host
    start.record()
    began = time.perf_counter()
    call()
    host = time.perf_counter() - began
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3, host


def device_seconds(call: Callable[[], object], device: torch.device, rounds: int) -> float:
    call()
    now(device)
    return statistics.median(time_call(call, device)[0] for _ in range(rounds))


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):  # the peak is then the process's whole life's
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int | None:
    """Bytes: all that torch reserved on a GPU, graphs included; on a CPU, the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 if peak else None


def kernel_split(work: Callable[[], object], device: torch.device, trace: Path | None) -> list[dict[str, Any]]:
    """The share of time in each kernel (on a CPU: each outermost operator), largest first."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        work()
        now(device)
    if trace is not None:
        with replacing(trace) as temporary:
            profiler.export_chrome_trace(str(temporary))

    times: Counter[str] = Counter()
    for event in profiler.events():
        if on_gpu:
            counted = event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        else:
            counted = "::" in event.name and not (event.cpu_parent and "::" in event.cpu_parent.name)
        if counted:
            times[event.name] += event.time_range.elapsed_us()
    return [{"name": name, "ms": us / 1e3, "share": us / times.total()} for name, us in times.most_common()]
