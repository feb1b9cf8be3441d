"""From the name that a caller gave to the kernel that runs."""

from torch import Tensor

from .. import backends
from ..attention_table import AttentionChoice
from .builtin import CUDNN, HOPPER, TORCH, TRITON
from .registry import KERNELS, AttentionCall, AttentionKernel, find_kernel
from .select import choose


def auto_choice(call: AttentionCall) -> AttentionChoice:
    q, k, v = call.q, call.k, call.v
    if not (backends.has_kernels(q.device) and TRITON.takes_head_dim(q.shape[3])):
        return AttentionChoice(TORCH.name, None, "no kernel for this device or head width")
    if call.extension:
        return AttentionChoice(TRITON.name, None, f"no other kernel takes {call.extension}")
    others = [
        kernel for kernel in (HOPPER, CUDNN) if (call.is_plain or not kernel.host_lengths) and kernel.takes(q, k, v)
    ]
    return choose(q.device, q.dtype, tuple(q.shape), k.shape[1], (TRITON.name, *(kernel.name for kernel in others)))


def kernel_for(backend: str, call: AttentionCall) -> AttentionKernel:
    """The kernel for one call of an op. One that was named comes back, or this raises."""
    if backend == "auto":
        return KERNELS[auto_choice(call).backend]
    kernel = find_kernel(backend, "backend")
    if kernel.cache != "float":
        kernel.function(call, None)  # raises, and says where the kernel can be used
    if call.extension and not kernel.extended:
        raise ValueError(f"backend={backend!r} does not take {call.extension}; use auto, triton or torch")
    if kernel.host_lengths and not (call.is_plain or kernel.reads_back):
        raise ValueError(
            f"backend={backend!r} needs lengths on the host: no mask, offsets, tensor kv_len, q_len or last_key_bias"
        )
    is_empty = not (call.q.numel() and call.k.numel())
    if kernel.host_lengths and is_empty:
        return TORCH  # there is nothing to compute, and other libraries refuse that
    check_kernel(kernel, "backend", call.q, call.k, call.v)
    return kernel


def check_kernel(kernel: AttentionKernel, argument: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise if the kernel, which a caller named in `argument`, cannot take such tensors."""
    if not kernel.takes_head_dim(q.shape[3]):
        raise ValueError(
            f"{argument}={kernel.name!r} takes q with a head width D in {kernel.head_dims_text}; got {q.shape[3]}"
        )
    if problem := kernel.problem(q, k, v):
        raise RuntimeError(f"{argument}={kernel.name!r} cannot run: {problem}")
