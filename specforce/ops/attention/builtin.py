"""The registry's entries: our kernels, the PyTorch definition, cuDNN and users' functions."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import backends
from ..checks import FLOATS
from ..tuning import tuning_for
from . import cudnn, hopper
from .reference import attention_torch
from .registry import KERNELS, AttentionCall, AttentionKernel, add_kernel, deliver
from .select import choose

KERNEL_HEADS = range(8, 257, 8)
WIDEST_TUNED_HEAD = 128  # a tuning record's tiles would not fit wider ones into shared memory


def _run_triton(call: AttentionCall, out: Tensor | None) -> Tensor:
    tuning = tuning_for(call.q.device)
    if problem := tuning.problem("triton"):
        raise RuntimeError(f"the Triton attention kernel cannot run: {problem}, and backend='torch' does without it")
    tiles = tuning.tiles(call.q.shape[1], call.q.element_size()) if call.q.shape[3] <= WIDEST_TUNED_HEAD else None
    return _launch(
        backends.kernels().plain_attention, call, out, tiles=tiles, cache_index=call.cache_index, lse=call.lse
    )


def _run_hopper(call: AttentionCall, out: Tensor | None) -> Tensor:
    return _launch(hopper.launcher(), call, out, tiles=tuning_for(call.q.device).hopper_tiles)


def _launch(launcher: Callable[..., None], call: AttentionCall, out: Tensor | None, **options: object) -> Tensor:
    q = call.q
    if out is None:
        leaves_rows = call.q_len is not None and not call.packed
        out = q.new_zeros(q.shape) if leaves_rows else q.new_empty(q.shape)
    rows = {"q_len": call.q_len, "index": call.row_index, "packed": call.packed}
    keys = {"kv_len": call.kv_len, "last_key_bias": call.last_key_bias}
    launcher(q, call.k, call.v, out, call.scale, **rows, **keys, **options)
    return out


def _run_torch(call: AttentionCall, out: Tensor | None) -> Tensor:
    return deliver(attention_torch(call), out)


def _run_cudnn(call: AttentionCall, out: Tensor | None) -> Tensor:
    q, k, v = call.q, call.k, call.v
    if call.q_copies is not None:
        return cudnn.attend_copies(call.q_copies, k, v, call.scale, q.shape[1], out)
    can_merge = backends.has_kernels(q.device)  # a Triton kernel joins the splits
    splits = choose(q.device, q.dtype, tuple(q.shape), k.shape[1], ("cudnn",)).splits if can_merge else None
    return deliver(cudnn.cudnn_attention(q, k, v, call.scale, splits or 1), out)


def _refuse_floats(call: AttentionCall, out: Tensor | None) -> Tensor:
    raise ValueError("backend='int8' needs the engine's 8-bit cache: pass attention='int8' to generate or stream")


def _triton_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return backends.triton_problem(q.device)


def _cudnn_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return cudnn.cudnn_problem(q, k, v) or tuning_for(q.device).problem("cudnn")


def _int8_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return hopper.device_problem(q.device) or tuning_for(q.device).problem("int8")


TRITON = add_kernel(AttentionKernel("triton", _run_triton, _triton_problem, head_dims=KERNEL_HEADS, extended=True))
TORCH = add_kernel(AttentionKernel("torch", _run_torch, host_lengths=True, reads_back=True, extended=True))
CUDNN = add_kernel(AttentionKernel("cudnn", _run_cudnn, _cudnn_problem, host_lengths=True, plans_by_shape=True))
HOPPER = add_kernel(AttentionKernel("hopper", _run_hopper, hopper.hopper_problem, head_dims=hopper.HEAD_DIMS))
_INT8_KERNEL = AttentionKernel("int8", _refuse_floats, _int8_problem, head_dims=hopper.HEAD_DIMS, cache="int8")
INT8 = add_kernel(AttentionKernel("int8", _refuse_floats, cache="int8", capturable=False, on_card=_INT8_KERNEL))
RESERVED = ("auto", *KERNELS)


def register_attention(name: str, function: Callable[..., Tensor], *, dtype: torch.dtype | None = None) -> None:
    """Make `function(q, k, v) -> out` available as `attention=name`, and as `backend=name` in `active_attention`.

    q and out are [B, N, H, D]. k and v are the live keys and values [B, S, H, D], strided views of the KV cache that
    the function must not change. The softmax scale is 1 / sqrt(D). Registering a name again replaces its function.

    dtype:  the only one that the function takes. The engine then keeps its KV cache in it, whatever the model's
    """
    if not isinstance(name, str) or not name or name in RESERVED:
        raise ValueError(f"name must be text other than {', '.join(RESERVED)}; got {name!r}")
    if not callable(function):
        raise TypeError(f"function must be callable as function(q, k, v); got {function!r}")
    if dtype is not None and dtype not in FLOATS:
        raise ValueError(f"dtype must be None or one of {', '.join(map(str, FLOATS))}; got {dtype!r}")

    def problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
        return None if dtype in (None, q.dtype) else f"it takes {dtype}; got {q.dtype}"

    def run(call: AttentionCall, out: Tensor | None) -> Tensor:
        usual_scale = call.q.shape[3] ** -0.5
        q = call.q if call.scale == usual_scale else call.q * (call.scale / usual_scale)
        result = function(q, call.k, call.v)
        if (got := _describe(result)) != _describe(q):
            raise ValueError(f"the attention {name!r} must return a tensor like q, {_describe(q)}; got {got}")
        return deliver(result.contiguous(), out)

    add_kernel(AttentionKernel(name, run, problem, host_lengths=True, cache_dtype=dtype, custom=True))


def _describe(x: object) -> str:
    return f"{x.dtype} {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
