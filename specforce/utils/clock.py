"""Points in time, which on a GPU are CUDA events."""

import time
from typing import Any

import torch


def mark(device: torch.device) -> Any:
    """Return a marker of this moment in the device's work, without waiting for the device."""
    if device.type == "cuda":
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))
    return time.perf_counter()


def seconds_between(began: Any, ended: Any) -> float:
    if isinstance(ended, float):
        return ended - began
    ended.synchronize()
    return began.elapsed_time(ended) / 1000
