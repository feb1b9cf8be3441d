"""The backend `cudnn`: SDPA's kernel, on padded rows and split keys."""

import torch
from torch import Tensor

from .. import backends
from ..backends import kernels
from ..tuning import BUCKET, bucket, tuning_for
from .registry import AttentionCall, choose, deliver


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


def run_cudnn(call: AttentionCall, out: Tensor | None) -> Tensor:
    q, k, v = call.q, call.k, call.v
    if call.q_copies is not None:
        return attend_copies(call.q_copies, k, v, call.scale, q.shape[1], out)
    can_merge = backends.has_kernels(q.device)  # a Triton kernel joins the splits
    splits = choose(q.device, q.dtype, tuple(q.shape), k.shape[1], ("cudnn",)).splits if can_merge else None
    return attend_copies(padded_copies(q, splits or 1), k, v, call.scale, q.shape[1], out)


def tuned_cudnn_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return cudnn_problem(q, k, v) or tuning_for(q.device).problem("cudnn")
