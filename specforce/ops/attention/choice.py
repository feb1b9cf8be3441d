"""The choice of an attention kernel for a call. `choose` decides, for the public ops and for the engine alike."""

from functools import lru_cache

import torch
from torch import Tensor

from .. import backends
from ..tuning import AttentionChoice, tuning_for
from .builtin import CUDNN, HOPPER, TORCH, TRITON
from .call import AttentionCall
from .cudnn import cudnn_verdict
from .registry import KERNELS, AttentionKernel, find_kernel


@lru_cache(maxsize=4096)
def choose(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], keys: int, offered: tuple[str, ...]
) -> AttentionChoice:
    """Choose among kernels that can all take q of `shape` [B, N, H, D].

    The first one runs, unless this GPU's tuning record or a rule says that another is faster.
    """
    tuning = tuning_for(device)
    first = offered[0]
    others = [name for name in offered[1:] if name not in tuning.wrong]
    if first == "cudnn":
        return AttentionChoice("cudnn", cudnn_verdict(tuning, shape, keys).splits or 1, "asked for")

    choice = AttentionChoice(first, None, "no other kernel takes the call")
    if "cudnn" in others:
        choice = cudnn_verdict(tuning, shape, keys)
    if choice.backend == "triton" and "hopper" in others:
        _, rows, _, D = shape
        min_rows = tuning.hopper_min_rows.get((dtype, D))
        if min_rows is not None and rows >= min_rows:
            return AttentionChoice("hopper", None, f"measured to beat triton from {min_rows} rows")
    return choice


def auto_choice(call: AttentionCall) -> AttentionChoice:
    """Return the choice that `backend="auto"` makes among the kernels that can take a public op's call."""
    q = call.q
    if not (backends.has_kernels(q.device) and TRITON.takes_head_dim(q.shape[3])):
        return AttentionChoice(TORCH.name, None, "no kernel for this device or head width")
    if problem := tuning_for(q.device).problem("triton"):
        return AttentionChoice(TORCH.name, None, f"not triton: {problem}")
    alternatives = (HOPPER, CUDNN) if call.is_plain and not call.extension else (HOPPER,)
    able = [kernel.name for kernel in alternatives if kernel.takes(q, call.k_cache, call.v_cache)]
    return choose(q.device, q.dtype, tuple(q.shape), call.k_cache.shape[1], (TRITON.name, *able))


def kernel_for(backend: str, call: AttentionCall) -> AttentionKernel:
    """Return the kernel for one call of an op. Raise if `backend` names one that cannot run the call."""
    if backend == "auto":
        return KERNELS[auto_choice(call).backend]
    kernel = find_kernel(backend, "backend")
    if kernel.cache != "float":
        kernel.function(call)  # raises, and says where the kernel can be used
    if call.extension and not kernel.takes_ranges:
        raise ValueError(f"backend={backend!r} does not take {call.extension}; use auto, triton, hopper or torch")
    if kernel.host_lengths and not (call.is_plain or kernel.reads_back):
        raise ValueError(f"backend={backend!r} needs lengths on the host: no mask, offsets, tensor length or key bias")
    if kernel.host_lengths and not (call.q.numel() and call.k_cache.numel()):
        return TORCH  # there is nothing to compute, and other libraries refuse that
    check_kernel(kernel, "backend", call.q, call.k_cache, call.v_cache)
    return kernel


def check_kernel(kernel: AttentionKernel, argument: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise if the kernel cannot take these tensors. `argument` is the keyword by which the caller named it."""
    if not kernel.takes_head_dim(q.shape[3]):
        raise ValueError(f"{argument}={kernel.name!r} needs head width D in {kernel.head_dims_text}; got {q.shape[3]}")
    if problem := kernel.problem(q, k, v):
        raise RuntimeError(f"{argument}={kernel.name!r} cannot run: {problem}")
