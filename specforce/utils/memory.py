"""Devices and their memory. An allocation that cannot succeed is refused before the system ends the process for it."""

import os
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def free_bytes(device: torch.device) -> float:
    """Return the bytes that a new tensor on `device` could take; infinity where that cannot be told."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + _cached_bytes(device)
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return float("inf")
    free = _entry("/proc/meminfo", "MemAvailable:") * 1024 or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if container := _entry("/sys/fs/cgroup/memory.max"):
        free = min(free, container - _entry("/sys/fs/cgroup/memory.stat", "anon"))
    return free


def _cached_bytes(device: torch.device) -> int:
    """Return the bytes that torch's allocator could hand out again. CUDA graphs' pools look unused, but are not."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if torch.cuda.get_allocator_backend() != "native":  # only that one has such pools
        return cached
    index = torch.cuda.current_device() if device.index is None else device.index
    pools = [x for x in torch.cuda.memory_snapshot() if x["device"] == index and any(x["segment_pool_id"])]
    return cached - sum(x["total_size"] - x["allocated_size"] for x in pools)


def check_fits(size: int, device: torch.device, what: str, cure: str) -> None:
    if size > (free := free_bytes(device)):
        raise MemoryError(f"{what} needs {size / 1e9:,.1f} GB, but {device} has {free / 1e9:,.1f} GB free; {cure}")


def _entry(path: str, key: str | None = None) -> int:
    """Return the number after `key` in a file of /proc or /sys, or its first number; 0 if there is none."""
    try:
        words = Path(path).read_text().split()
        return int(words[0 if key is None else words.index(key) + 1])
    except (OSError, ValueError, IndexError):
        return 0


def default_device() -> str:
    """Name the GPU if there is one, and else the CPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def usable_device(device: torch.device | str) -> torch.device:
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1'; got {device!r}") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device; got {device}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} is not there: torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def storage_bytes(tensors: Any) -> int:
    """Return the bytes of the tensors in nested lists and dicts. Views of one storage count once."""
    storages = [x.untyped_storage() for x in tree_leaves(tensors) if isinstance(x, torch.Tensor)]
    return sum(storage.nbytes() for storage in {id(storage): storage for storage in storages}.values())
