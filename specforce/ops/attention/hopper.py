"""The backend `hopper`: where the warp-specialised kernel can run, and its launch."""

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import kernels
from ..tuning import tuning_for
from .call import AttentionCall

HEAD_DIMS = (32, 64, 128)


def launcher() -> Any:
    return importlib.import_module("specforce.triton_kernels.attention.hopper").hopper_attention


@cache
def device_problem(device: torch.device) -> str | None:
    """Return why the Hopper kernel cannot run on `device`; None if it can."""
    if problem := backends.compiled_problem(device, "a Hopper GPU (sm_90)"):
        return problem
    if device.type == "cuda" and backends.arch_of(device) != 90:
        return f"it needs a Hopper GPU (sm_90), such as an H100; got {torch.cuda.get_device_name(device)}"
    try:
        launcher()
    except (ImportError, AttributeError) as error:
        return f"it needs Triton 3.6 or later, and this one has another Gluon interface ({error})"
    return None


def hopper_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Return why the Hopper kernel cannot take these [B, N or S, H, D] tensors; None if it can."""
    if problem := device_problem(q.device) or tuning_for(q.device).problem("hopper"):
        return problem
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16; got float32"
    if k.numel() and not all(map(kernels().suits_tma, (k, v))):
        return f"it needs caches with dense heads on 16-byte bounds; got strides {k.stride()} and {v.stride()}"
    return None


def hopper_tiles(q: Tensor) -> Any:
    return (tuning_for(q.device).hopper_tiles or kernels().HopperTiles()).as_tiles()


def run_hopper(call: AttentionCall) -> Tensor:
    return launcher()(call, tuning_for(call.q.device).hopper_tiles)
