"""Timing one kernel from a cold L2 cache.

This file imports nothing of the package, so that `specforce profile --against` can use it beside another checkout.
"""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

HEAD_START = 2_000_000  # GPU cycles, about a millisecond, so that the GPU does not wait for the host's launch


def time_kernel(call: Callable[[], object], device: torch.device | str, rounds: int = 9) -> float:
    """Return the median seconds of `call()` on the device, after one call that is not timed.

    The L2 cache is flushed before each round. On a GPU the time lies between two CUDA events, so it leaves out the
    host's work. On a CPU it is the time on the clock.
    """
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device; got {device}")
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1; got {rounds}")
    call()
    return statistics.median(time_call(call, device)[0] for _ in range(rounds))


def time_call(call: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Time one call from a cold L2. Return the device's seconds and the host's, which on a CPU are the same."""
    _ballast(device).sum()  # reading evicts, and unlike writing leaves no dirty lines for the call to flush
    if device.type != "cuda":
        return (_host_seconds(call),) * 2
    with torch.cuda.device(device):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START)
        start.record()
        host = _host_seconds(call)
        stop.record()
        stop.synchronize()
    return start.elapsed_time(stop) / 1e3, host


def _host_seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


@cache
def _ballast(device: torch.device) -> Tensor:
    """Return a buffer several times as large as the last-level cache."""
    return torch.zeros(64 << 20, device=device)
