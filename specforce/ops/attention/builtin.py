"""The registry's entries: our kernels, the definition, cuDNN and users' functions; and which one a call gets."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import kernels
from ..checks import FLOATS
from ..tuning import BUCKET, FEW_ROWS, AttentionChoice, bucket, tuning_for
from .reference import attention_torch
from .registry import KERNELS, AttentionCall, AttentionKernel, add_kernel, choose, deliver, find_kernel

HEAD_DIMS = (32, 64, 128)
KERNEL_HEADS = range(8, 257, 8)
WIDEST_TUNED_HEAD = 128  # a tuning record's tiles would not fit wider ones into shared memory


def cudnn_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why cuDNN cannot take these [B, N or S, H, D] tensors; None if it can."""
    if not q.is_cuda:
        return f"the tensors are on {q.device}; use a CUDA device"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16; got float32"
    if any(x.stride(3) != 1 or x.data_ptr() % 16 or any(n % 8 or not n for n in x.stride()[:3]) for x in (q, k, v)):
        return "it needs dense heads on 16-byte bounds, and no expanded axis"
    q, k, v = (x.detach().transpose(1, 2) for x in (q, k, v))
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    if not torch.backends.cuda.can_use_cudnn_attention(call):
        return "torch has it turned off, or refuses it for this card or shape"
    return None


def padded_copies(q: Tensor, splits: int) -> Tensor:
    """q as the engine's cache write leaves it. cuDNN plans for each shape, which can take tenths of a second."""
    B, N, H, D = q.shape
    if N % BUCKET == 0 and splits == 1:
        return q
    padded = q.new_empty((B * splits, bucket(N), H, D))
    padded[:, :N] = q
    padded[:, N:] = 0
    return padded


def attend_copies(q: Tensor, k: Tensor, v: Tensor, scale: float, rows: int, out: Tensor | None = None) -> Tensor:
    """cuDNN on the first `rows` of `padded_copies`. Splits need a single video, and a key count that they divide."""
    splits = len(q) // len(k)
    if splits > 1:  # each part of the keys becomes a video of its own
        k, v = (x[0].unflatten(0, (splits, -1)) for x in (k, v))
    parts, lse = launch(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, splits > 1)
    if splits == 1:
        return deliver(parts.transpose(1, 2)[:, :rows].contiguous(), out)
    return kernels().merge_parts(parts.transpose(1, 2)[:, :rows].split(1), lse.flatten(2)[..., :rows].split(1), out)[0]


def launch(q: Tensor, k: Tensor, v: Tensor, scale: float, with_lse: bool) -> tuple[Tensor, Tensor]:
    """The operator behind SDPA's cuDNN backend, which also returns the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, with_lse, scale=scale)[:2]


def launcher() -> Any:
    return importlib.import_module("specforce.triton_kernels.attention.hopper").hopper_attention


@cache
def device_problem(device: torch.device) -> str | None:
    """Why the kernel cannot run on `device`; None if it can."""
    if device.type not in ("cuda", "meta"):
        return f"it needs a Hopper card (sm_90), and Triton's interpreter cannot run it; the tensors are on {device}"
    if problem := backends.triton_problem(device):
        return problem
    if kernels().INTERPRETED:
        return "Triton's interpreter cannot run it; unset TRITON_INTERPRET"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        return f"it needs a Hopper card (sm_90), such as an H100; got {torch.cuda.get_device_name(device)}"
    try:
        launcher()
    except (ImportError, AttributeError) as error:
        return f"it needs Triton 3.6 or later, and this one has another Gluon interface ({error})"
    return None


def hopper_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why the kernel cannot take these [B, N or S, H, D] tensors; None if it can."""
    if problem := device_problem(q.device) or tuning_for(q.device).problem("hopper"):
        return problem
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16; got float32"
    if k.numel() and not all(map(kernels().suits_tma, (k, v))):
        return f"it needs caches with dense heads on 16-byte bounds; got strides {k.stride()} and {v.stride()}"
    return None


def _run_triton(call: AttentionCall, out: Tensor | None) -> Tensor:
    tuning = tuning_for(call.q.device)
    if problem := tuning.problem("triton"):
        raise RuntimeError(f"the Triton attention kernel cannot run: {problem}, and backend='torch' does without it")
    tuned = tuning.few_row_tiles if call.q.shape[1] <= FEW_ROWS else tuning.many_row_tiles
    tiles = tuned if call.q.element_size() == 2 and call.q.shape[3] <= WIDEST_TUNED_HEAD else None
    return _launch(kernels().plain_attention, call, out, tiles)


def _run_hopper(call: AttentionCall, out: Tensor | None) -> Tensor:
    return _launch(launcher(), call, out, tuning_for(call.q.device).hopper_tiles)


def _launch(launcher: Callable[..., None], call: AttentionCall, out: Tensor | None, tiles: object) -> Tensor:
    q = call.q
    if out is None:
        leaves_rows = call.q_len is not None and not call.packed
        out = q.new_zeros(q.shape) if leaves_rows else q.new_empty(q.shape)
    rows = {"q_len": call.q_len, "index": call.row_index, "packed": call.packed, "lse": call.lse}
    keys = {"kv_len": call.kv_len, "last_key_bias": call.last_key_bias, "cache_index": call.cache_index}
    launcher(q, call.k, call.v, out, call.scale, **rows, **keys, key_ranges=call.key_ranges, tiles=tiles)
    return out


def _run_cudnn(call: AttentionCall, out: Tensor | None) -> Tensor:
    q, k, v = call.q, call.k, call.v
    if call.q_copies is not None:
        return attend_copies(call.q_copies, k, v, call.scale, q.shape[1], out)
    can_merge = backends.has_kernels(q.device)  # a Triton kernel joins the splits
    splits = choose(q.device, q.dtype, tuple(q.shape), k.shape[1], ("cudnn",)).splits if can_merge else None
    return attend_copies(padded_copies(q, splits or 1), k, v, call.scale, q.shape[1], out)


def _refuse_floats(call: AttentionCall, out: Tensor | None) -> Tensor:
    raise ValueError("backend='int8' needs an 8-bit cache: call int8_attention, or pass attention='int8' to generate")


def _triton_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return backends.triton_problem(q.device)


def _cudnn_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return cudnn_problem(q, k, v) or tuning_for(q.device).problem("cudnn")


def _int8_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return device_problem(q.device) or tuning_for(q.device).problem("int8")


TRITON = add_kernel(AttentionKernel("triton", _run_triton, _triton_problem, head_dims=KERNEL_HEADS, takes_ranges=True))
TORCH = add_kernel(AttentionKernel("torch", attention_torch, host_lengths=True, reads_back=True, takes_ranges=True))
CUDNN = add_kernel(AttentionKernel("cudnn", _run_cudnn, _cudnn_problem, host_lengths=True, plans_by_shape=True))
HOPPER = add_kernel(AttentionKernel("hopper", _run_hopper, hopper_problem, head_dims=HEAD_DIMS, takes_ranges=True))
_INT8 = AttentionKernel("int8", _refuse_floats, cache="int8", takes_ranges=True)
INT8_ON_CARD = _INT8._replace(problem=_int8_problem, head_dims=HEAD_DIMS)
add_kernel(_INT8._replace(capturable=False, on_card=INT8_ON_CARD))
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
