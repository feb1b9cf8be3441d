"""The backend `cudnn`: SDPA's kernel, on padded rows and split keys."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ...utils.arithmetic import cdiv
from .. import backends
from ..backends import kernels
from ..tuning import BUCKET, FEW_ROWS, AttentionChoice, Tuning, bucket, table_rows, tuning_for
from .call import AttentionCall
from .registry import deliver

MAX_SPLITS = 8
JOB_COST = 384  # the cost of starting one of cuDNN's CTAs. A cost is an estimated time, in keys on one SM
MERGE_COST = 768  # the cost of the launch that combines the partial results
PART_COST = 3  # the cost of writing and reading one partial result


def cudnn_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Return why cuDNN cannot take these [B, N or S, H, D] tensors; None if it can."""
    if not q.is_cuda:
        return f"the tensors are on {q.device}; use a CUDA device"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16; got float32"
    if any(x.stride(3) != 1 or x.data_ptr() % 16 or any(n % 8 or not n for n in x.stride()[:3]) for x in (q, k, v)):
        return "it needs dense heads on 16-byte bounds, and no expanded axis"
    q, k, v = (x.detach().transpose(1, 2) for x in (q, k, v))
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    if not torch.backends.cuda.can_use_cudnn_attention(call):
        return "torch has it turned off, or refuses it for this GPU or shape"
    return None


def padded_copies(q: Tensor, splits: int) -> Tensor:
    """Pad the rows of q to a bucket, and repeat it for each split, as the engine's cache write does.

    Buckets keep shapes few, because building a cuDNN plan for a new shape can take tenths of a second.
    """
    B, N, H, D = q.shape
    if N % BUCKET == 0 and splits == 1:
        return q
    padded = q.new_empty((B * splits, bucket(N), H, D))
    padded[:, :N] = q
    padded[:, N:] = 0
    return padded


def attend_copies(q: Tensor, k: Tensor, v: Tensor, scale: float, rows: int, out: Tensor | None = None) -> Tensor:
    """Run cuDNN on a q from `padded_copies`, and return its first `rows` rows.

    Splitting the keys needs a single video, and a key count that the splits divide.
    """
    splits = len(q) // len(k)
    if splits > 1:  # each split of the keys becomes a batch entry of its own
        k, v = (x[0].unflatten(0, (splits, -1)) for x in (k, v))
    parts, lse = launch(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, splits > 1)
    if splits == 1:
        return deliver(parts.transpose(1, 2)[:, :rows].contiguous(), out)
    return kernels().merge_parts(parts.transpose(1, 2)[:, :rows].split(1), lse.flatten(2)[..., :rows].split(1), out)[0]


def launch(q: Tensor, k: Tensor, v: Tensor, scale: float, with_lse: bool) -> tuple[Tensor, Tensor]:
    """Call the operator behind SDPA's cuDNN backend, which also returns the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, with_lse, scale=scale)[:2]


def run_cudnn(call: AttentionCall) -> Tensor:
    q = call.q
    q_copies = call.q_copies
    if q_copies is None:
        splits = None
        if backends.has_kernels(q.device):  # a Triton kernel combines the partial results
            splits = cudnn_verdict(tuning_for(q.device), q.shape, call.k_cache.shape[1]).splits
        q_copies = padded_copies(q, splits or 1)
    return attend_copies(q_copies, call.k_cache, call.v_cache, call.scale, q.shape[1], call.out)


def cudnn_verdict(tuning: Tuning, shape: tuple[int, ...], keys: int) -> AttentionChoice:
    """Choose between cuDNN and the Triton kernel for q of `shape`, with cuDNN's splits: as measured, or by a rule."""
    B, rows, H, D = shape
    if B == 1 and (measured := tuning.attention_table.get((table_rows(rows), H, D, keys))):
        return measured
    tiles = B * H * bucket(rows) // BUCKET
    least_tiles = tuning.cudnn_wins_from.get(D, tuning.cudnn_min_tiles)
    if least_tiles == math.inf:
        return AttentionChoice("triton", None, "cuDNN has not won in `specforce tune` on this GPU")
    if rows <= FEW_ROWS or keys < tuning.cudnn_min_keys or tiles < least_tiles:
        return AttentionChoice("triton", None, "rule: too few rows or keys for cuDNN to win")
    splits = rank_splits(tiles, keys, tuning.sms)[0] if B == 1 else 1
    return AttentionChoice("cudnn", splits, "rule: many rows")


@lru_cache(maxsize=4096)
def rank_splits(tiles: int, keys: int, sms: int) -> tuple[int, ...]:
    """Return the splits of the keys that cuDNN could use, the most promising first."""

    def time(splits: int) -> float:
        jobs = tiles * splits
        waves = cdiv(jobs, sms)
        merge = MERGE_COST + PART_COST * jobs if splits > 1 else 0
        return waves * (keys / splits + JOB_COST) + merge

    divisors = [splits for splits in range(1, MAX_SPLITS + 1) if keys % splits == 0]
    return tuple(sorted(divisors, key=time))


def tuned_cudnn_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return cudnn_problem(q, k, v) or tuning_for(q.device).problem("cudnn")
