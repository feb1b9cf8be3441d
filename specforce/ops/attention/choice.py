"""Which backend a call gets: the one that it names, or the choice of `auto`."""

from torch import Tensor

from .. import backends
from ..tuning import AttentionChoice
from .builtin import CUDNN, HOPPER, TORCH, TRITON
from .registry import KERNELS, AttentionCall, AttentionKernel, choose, find_kernel


def auto_choice(call: AttentionCall) -> AttentionChoice:
    q, k, v = call.q, call.k, call.v
    if not (backends.has_kernels(q.device) and TRITON.takes_head_dim(q.shape[3])):
        return AttentionChoice(TORCH.name, None, "no kernel for this device or head width")
    offered = (HOPPER, CUDNN) if call.is_plain and not call.extension else (HOPPER,)
    others = [kernel.name for kernel in offered if kernel.takes(q, k, v)]
    return choose(q.device, q.dtype, tuple(q.shape), k.shape[1], (TRITON.name, *others))


def kernel_for(backend: str, call: AttentionCall) -> AttentionKernel:
    """The kernel for one call of an op. One that was named comes back, or this raises."""
    if backend == "auto":
        return KERNELS[auto_choice(call).backend]
    kernel = find_kernel(backend, "backend")
    if kernel.cache != "float":
        kernel.function(call, None)  # raises, and says where the kernel can be used
    if call.extension and not kernel.takes_ranges:
        raise ValueError(f"backend={backend!r} does not take {call.extension}; use auto, triton, hopper or torch")
    if kernel.host_lengths and not (call.is_plain or kernel.reads_back):
        raise ValueError(f"backend={backend!r} needs lengths on the host: no mask, offsets, tensor length or key bias")
    if kernel.host_lengths and not (call.q.numel() and call.k.numel()):
        return TORCH  # there is nothing to compute, and other libraries refuse that
    check_kernel(kernel, "backend", call.q, call.k, call.v)
    return kernel


def check_kernel(kernel: AttentionKernel, argument: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise if the kernel, which a caller named in `argument`, cannot take such tensors."""
    if not kernel.takes_head_dim(q.shape[3]):
        raise ValueError(f"{argument}={kernel.name!r} needs head width D in {kernel.head_dims_text}; got {q.shape[3]}")
    if problem := kernel.problem(q, k, v):
        raise RuntimeError(f"{argument}={kernel.name!r} cannot run: {problem}")
