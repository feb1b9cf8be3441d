"""The backend `int8`: which kernel reads an 8-bit cache on this GPU, and its launch."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import kernels
from ..tuning import tuning_for
from . import hopper
from .call import AttentionCall

MAX_SLOTS = 1 << 23  # offsets within a head have 32 bits
SLOW_REFERENCE = "backend='torch' runs its slow PyTorch reference implementation"


def device_problem(device: torch.device) -> str | None:
    """Return why no 8-bit attention kernel can run on `device`; None if one can."""
    if problem := backends.compiled_problem(device, "a GPU"):
        return problem
    arch = backends.arch_of(device)
    if arch == 90:
        return hopper.device_problem(device)
    if arch not in kernels().FOR_INT8:
        return f"it has kernels for sm_89, sm_90 and sm_120, and this GPU is sm_{arch}"
    return None


def int8_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if v.shape[1] > MAX_SLOTS:
        return f"it takes at most {MAX_SLOTS:,} slots; got {v.shape[1]:,}"
    problem = device_problem(q.device) or tuning_for(q.device).problem("int8")
    return f"{problem}; {SLOW_REFERENCE}" if problem else None


def takes_kernel(backend: str, device: torch.device) -> bool:
    """Return whether a call must run a kernel or raise. On a GPU, only "torch" gets the reference implementation."""
    return backend == "triton" or (backend == "auto" and device.type == "cuda")


def int8_tiles(q: Tensor) -> Any:
    tiles = _own_tiles(q.device)
    return tiles.as_tiles() if isinstance(tiles, kernels().HopperTiles) else tiles


def run_int8(call: AttentionCall, tiles: Any = None) -> Tensor:
    """Launch the 8-bit kernel that `tiles` configure: the Hopper one or the portable one. The default is this GPU's."""
    tiles = tiles or _own_tiles(call.q.device)
    launch = hopper.launcher() if isinstance(tiles, kernels().HopperTiles) else kernels().plain_attention
    return launch(call, tiles)


def _own_tiles(device: torch.device) -> Any:
    arch = backends.arch_of(device)
    default = kernels().HopperTiles() if arch == 90 else kernels().FOR_INT8[arch][0]
    return tuning_for(device).int8_tiles or default
