"""The registry's built-in entries, each with what it can do."""

from torch import Tensor

from .call import AttentionCall
from .cudnn import run_cudnn, tuned_cudnn_problem
from .hopper import HEAD_DIMS, hopper_problem, hopper_tiles, run_hopper
from .int8 import int8_problem, int8_tiles
from .plain import KERNEL_HEADS, run_triton, triton_problem, triton_tiles
from .reference import attention_torch
from .registry import KERNELS, AttentionKernel, add_kernel


def _refuse_floats(call: AttentionCall) -> Tensor:
    raise ValueError("backend='int8' needs an 8-bit cache: call int8_attention, or pass attention='int8' to generate")


TRITON = add_kernel(
    AttentionKernel("triton", run_triton, triton_problem, head_dims=KERNEL_HEADS, takes_ranges=True, tiles=triton_tiles)
)
TORCH = add_kernel(AttentionKernel("torch", attention_torch, host_lengths=True, reads_back=True, takes_ranges=True))
CUDNN = add_kernel(AttentionKernel("cudnn", run_cudnn, tuned_cudnn_problem, host_lengths=True, plans_by_shape=True))
HOPPER = add_kernel(
    AttentionKernel("hopper", run_hopper, hopper_problem, head_dims=HEAD_DIMS, takes_ranges=True, tiles=hopper_tiles)
)
_INT8 = AttentionKernel("int8", _refuse_floats, cache="int8", takes_ranges=True)
INT8_ON_GPU = _INT8._replace(problem=int8_problem, head_dims=HEAD_DIMS, tiles=int8_tiles)
add_kernel(_INT8._replace(capturable=False, on_gpu=INT8_ON_GPU))
RESERVED = ("auto", *KERNELS)
