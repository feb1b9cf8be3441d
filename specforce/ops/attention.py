"""Attention of the active rows against the cache of committed and active keys."""

import math

import torch
from torch import Tensor

from . import attention_cudnn as cudnn
from .attention_table import AttentionChoice, choose
from .attention_torch import active_attention_torch, masked_attention_torch, packed_attention_torch
from .backends import kernels, pick_backend
from .checks import FLOATS, INDICES, check_dtype, check_int, check_same, check_shape, check_writable
from .registry import like_first, register

KERNEL_HEADS = (32, 64, 128)


def active_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: int | Tensor | None = None,
    *,
    q_len: Tensor | None = None,
    last_key_bias: Tensor | float | None = None,
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend from each video's rows to its first `kv_len` cache slots. Returns [B, N, H, D].

    q:                 [B, N, H, D], the active rows only
    k_cache, v_cache:  [B, S, H, D]; slots at and past `kv_len` may hold anything, NaN too
    kv_len:            an int, or integers [B] that are read on the device and cut to [0, S]; no keys give zeros
    q_len:             integers [B]; rows at and past it cost nothing and are zero
    last_key_bias:     a float or float32 [B], added to the logit of key `kv_len - 1`; log(n) makes it count as n keys
    softmax_scale:     1 / sqrt(D) by default
    backend:           also "cudnn", which takes no tensor lengths and no bias. See `attention_choice`
    """
    sizes, k_cache, v_cache, lengths = _check_attention(q, k_cache, v_cache, kv_len)
    if isinstance(last_key_bias, (int, float)):
        last_key_bias = torch.full((sizes["B"],), last_key_bias, dtype=torch.float32, device=q.device)
    check_shape(sizes, "B", q_len=q_len, last_key_bias=last_key_bias)
    check_dtype(INDICES, q_len=q_len)
    check_dtype((torch.float32,), last_key_bias=last_key_bias)
    check_same("device", q=q, q_len=q_len, last_key_bias=last_key_bias)
    scale = _scale(softmax_scale, sizes["D"])
    return torch.ops.specforce.active_attention(q, k_cache, v_cache, lengths, q_len, last_key_bias, scale, backend)


def masked_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    active: Tensor,
    kv_len: int | Tensor | None = None,
    *,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`active_attention` for samplers that keep dense tensors. Work follows the active count, with no host read.

    active:  bool [B, N], the rows of q to compute
    out:     [B, N, H, D], whose other rows are left as they were; without it they are zero
    """
    sizes, k_cache, v_cache, lengths = _check_attention(q, k_cache, v_cache, kv_len)
    check_shape(sizes, "B N", active=active)
    check_shape(sizes, "B N H D", out=out)
    check_dtype((torch.bool,), active=active)
    check_same("dtype", q=q, out=out)
    check_same("device", q=q, active=active, out=out)
    check_writable(out=out)
    scale = _scale(softmax_scale, sizes["D"])
    out = q.new_zeros(q.shape) if out is None else out
    torch.ops.specforce.masked_attention(q, k_cache, v_cache, active, lengths, out, scale, backend)
    return out


def attention_choice(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: int | Tensor | None = None,
    *,
    q_len: Tensor | None = None,
    last_key_bias: Tensor | float | None = None,
) -> AttentionChoice:
    """What `active_attention(backend="auto")` runs for these arguments: `.backend`, cuDNN's `.splits`, `.reason`."""
    _, k_cache, v_cache, lengths = _check_attention(q, k_cache, v_cache, kv_len)
    return _choose("auto", q, k_cache, v_cache, lengths is None and q_len is None and last_key_bias is None)


def _scale(softmax_scale: float | None, D: int) -> float:
    if softmax_scale is not None and not -math.inf < softmax_scale < math.inf:
        raise ValueError(f"softmax_scale must be finite; got {softmax_scale}")
    return D**-0.5 if softmax_scale is None else softmax_scale


def _check_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, kv_len: int | Tensor | None
) -> tuple[dict[str, int], Tensor, Tensor, Tensor | None]:
    """Check what both ops take. A host length comes back as views of the caches, a device length as itself."""
    sizes: dict[str, int] = {}
    check_shape(sizes, "B N H D", q=q)
    check_shape(sizes, "B S H D", k_cache=k_cache, v_cache=v_cache)
    if sizes["D"] == 0:
        raise ValueError(f"q must have a head width D of at least 1; got {list(q.shape)}")
    lengths = kv_len if isinstance(kv_len, Tensor) else None
    check_shape(sizes, "B", kv_len=lengths)
    check_dtype(FLOATS, q=q)
    check_dtype(INDICES, kv_len=lengths)
    check_same("dtype", q=q, k_cache=k_cache, v_cache=v_cache)
    check_same("device", q=q, k_cache=k_cache, v_cache=v_cache, kv_len=lengths)
    if kv_len is None or lengths is not None:
        return sizes, k_cache, v_cache, lengths
    keys = kv_len if type(kv_len) is int else check_int("kv_len", kv_len)
    if not 0 <= keys <= sizes["S"]:
        raise ValueError(f"kv_len must be in [0, S={sizes['S']}]; got {keys}")
    return sizes, k_cache[:, :keys], v_cache[:, :keys], None


def _uses_kernel(backend: str, q: Tensor) -> bool:
    if backend == "cudnn":
        raise ValueError("backend='cudnn' needs lengths on the host: no mask, tensor kv_len, q_len or last_key_bias")
    if backend == "triton" and q.shape[3] not in KERNEL_HEADS:
        raise ValueError(f"backend='triton' takes q with a head width D in {KERNEL_HEADS}; got {q.shape[3]}")
    return pick_backend(backend, q.device, ("cudnn",)) == "triton" and q.shape[3] in KERNEL_HEADS


def _choose(backend: str, q: Tensor, k: Tensor, v: Tensor, plain: bool) -> AttentionChoice:
    """`plain` says that the shapes tell all: no length is on the device, and there is no bias."""
    if backend == "cudnn" and plain:
        if q.is_cuda and not (q.numel() and k.numel()):
            return AttentionChoice("torch", None, "nothing to compute")
        if problem := cudnn.cudnn_problem(q, k, v):
            raise RuntimeError(f"backend='cudnn' cannot run: {problem}")
        splits = choose(q.device, *q.shape, k.shape[1]).splits if pick_backend("auto", q.device) == "triton" else 1
        return AttentionChoice("cudnn", splits or 1, "asked for")
    if not _uses_kernel(backend, q):
        return AttentionChoice("torch", None, "no kernel for this device or head width")
    if backend == "triton" or not plain:
        return AttentionChoice("triton", None, "lengths on the device, or a bias")
    choice = choose(q.device, *q.shape, k.shape[1])
    if choice.backend == "cudnn" and (problem := cudnn.cudnn_problem(q, k, v)):
        return AttentionChoice("triton", None, f"cuDNN cannot run: {problem}")
    return choice


@register(like_first)
def _active_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: Tensor | None,
    q_len: Tensor | None,
    last_key_bias: Tensor | None,
    scale: float,
    backend: str,
) -> Tensor:
    choice = _choose(backend, q, k_cache, v_cache, kv_len is None and q_len is None and last_key_bias is None)
    if choice.backend == "cudnn":
        return cudnn.cudnn_attention(q, k_cache, v_cache, scale, choice.splits or 1)
    if choice.backend == "torch":
        return active_attention_torch(q, k_cache, v_cache, kv_len, q_len, last_key_bias, scale)
    out = q.new_empty(q.shape) if q_len is None else q.new_zeros(q.shape)
    kernels().attention(q, k_cache, v_cache, out, scale, kv_len=kv_len, q_len=q_len, last_key_bias=last_key_bias)
    return out


@register(mutates=("out",))
def _masked_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    active: Tensor,
    kv_len: Tensor | None,
    out: Tensor,
    scale: float,
    backend: str,
) -> None:
    if _uses_kernel(backend, q):
        _, index, count = kernels().compact(active)
        kernels().attention(q, k_cache, v_cache, out, scale, kv_len=kv_len, q_len=count, index=index)
    else:
        masked_attention_torch(q, k_cache, v_cache, active, kv_len, out, scale)


@register(like_first)
def _packed_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: Tensor | None,
    q_len: Tensor,
    last_key_bias: Tensor | None,
    scale: float,
    backend: str,
) -> Tensor:
    if not _uses_kernel(backend, q):
        return packed_attention_torch(q, k_cache, v_cache, kv_len, q_len, last_key_bias, scale)
    out = q.new_empty(q.shape)
    kernels().attention(
        q, k_cache, v_cache, out, scale, kv_len=kv_len, q_len=q_len, last_key_bias=last_key_bias, packed=True
    )
    return out
