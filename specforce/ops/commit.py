"""The ops that turn scores into the next step's active rows: smooth, select and compact."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .backends import extension_problem, kernels, load_extension, pick_backend, register
from .checks import BOOL, FLOATS, INDICES, Arguments, check_int

RADIUS = 4
MAX_TOKENS = 1 << 24  # in one video's chunk, which a single block of threads compacts
BY_THRESHOLD = -1  # in place of a top-k count, as in csrc/commit.cuh
Fields = tuple[Tensor, Tensor, Tensor]


class Commit(NamedTuple):
    """The tokens that stay active after a commit: a mask [B, F, H, W], their positions [B, F*H*W] and counts [B]."""

    active: Tensor  # bool [B, F, H, W]
    index: Tensor  # type: ignore[assignment]  # int32 [B, F*H*W]: their flat positions, ascending, then -1
    count: Tensor  # type: ignore[assignment]  # int32 [B]


def smooth_scores(scores: Tensor, *, backend: str = "auto") -> Tensor:
    """Smooth verifier scores [B, F, H, W] on the token grid, and return float32 of the same shape.

    Each frame is blurred with a 9x9 Gaussian, and then averaged with the later frames under Gaussian weights.
    """
    _check_scores(scores)
    return torch.ops.specforce.smooth_scores(scores, backend)


def commit(
    scores: Tensor, active: Tensor, threshold: float | Tensor, *, smooth: bool = True, backend: str = "auto"
) -> Commit:
    """Commit the active tokens whose smoothed score is at most `threshold`. Return those that stay active.

    scores:     [B, F, H, W]; committed tokens' scores take part in the smoothing. NaN never commits
    active:     bool [B, F, H, W]
    threshold:  a number; or a tensor, which is read on the device: one value, [B] for each video, or [B or 1, F] for
                each frame
    smooth:     whether to apply `smooth_scores` first
    backend:    "auto", "triton", "torch", or "cuda": a single launch, which "auto" takes if the extension is built
    """
    threshold, thresholds = _check_scores(scores, active).number_for_each("threshold", threshold, "F")
    if threshold != threshold:
        raise ValueError("threshold must be a number; got NaN")
    return Commit(*torch.ops.specforce.commit(scores, active, threshold, thresholds, smooth, backend))


def commit_top_k(
    scores: Tensor, active: Tensor, count: int | Tensor, *, smooth: bool = True, backend: str = "auto"
) -> Commit:
    """Keep `count` tokens of each video active, commit the others, and return those that are kept.

    Active tokens are kept first, then those that score NaN, then higher scores, then lower positions.

    scores, active:   [B, F, H, W], and a bool mask of that shape
    count:            an int; or an integer tensor of one value or [B], which is clamped to [0, F*H*W] on the device
    smooth, backend:  as for `commit`
    """
    count, counts = _check_scores(scores, active).number("count", count, INDICES)
    count = count if type(count) is int else check_int("count", count)
    if not 0 <= count <= math.prod(scores.shape[1:]):
        raise ValueError(f"count must be from 0 to the {math.prod(scores.shape[1:])} tokens of a video; got {count}")
    return Commit(*torch.ops.specforce.commit_top_k(scores, active, count, counts, smooth, backend))


def compact(active: Tensor, *, backend: str = "auto") -> Commit:
    """List the tokens of a mask, bool [B, N] or [B, F, H, W], as a `Commit`. Nothing is read back to the host."""
    Arguments("B N" if getattr(active, "ndim", 0) == 2 else "B F H W", BOOL, active=active)
    _check_tokens("active", active)
    return Commit(*torch.ops.specforce.compact(active, backend))


@register(lambda scores, backend: scores.new_empty(scores.shape, dtype=torch.float32), kernel="smooth")
def smooth_scores_torch(scores: Tensor) -> Tensor:
    """Compute `smooth_scores` in PyTorch. No score is multiplied by a zero weight, which would spread NaN too far."""
    x = scores.float()
    if x.numel() == 0:
        return x.new_empty(x.shape)
    taps = _gaussian(torch.arange(-RADIUS, RADIUS + 1, device=x.device))
    for axis in (2, 3):
        n = x.shape[axis]
        period = max(2 * n - 2, 1)
        places = torch.arange(-RADIUS, n + RADIUS, device=x.device) % period
        mirrored = x.index_select(axis, torch.minimum(places, period - places))
        x = (mirrored.unfold(axis, len(taps), 1) * taps).sum(-1)
    frames = x.shape[1]
    ahead = torch.arange(frames, device=x.device)[:, None, None]
    return torch.stack([(x[:, f:] * _gaussian(ahead[: frames - f])).sum(1) for f in range(frames)], 1).contiguous()


def _empty_commit(like: Tensor, *_: object) -> Fields:
    kept = like.new_empty(like.shape, dtype=torch.bool)
    index = like.new_empty(kept.flatten(1).shape, dtype=torch.int32)
    return kept, index, index.new_empty(like.shape[0])


@register(_empty_commit, kernel="compact")
def compact_torch(active: Tensor) -> Fields:
    """Return the fields of `Commit` for a mask [B, ...]."""
    first, order = active.flatten(1).sort(dim=1, descending=True, stable=True)
    kept = active.clone(memory_format=torch.contiguous_format)
    return kept, torch.where(first, order, -1).int(), first.sum(1, dtype=torch.int32)


def _gaussian(distances: Tensor) -> Tensor:
    weights = torch.exp(-0.5 * distances.float().square())
    return weights / weights.sum()


def _check_scores(scores: Tensor, active: Tensor | None = None) -> Arguments:
    args = Arguments("B F H W", FLOATS, scores=scores)
    args.add("B F H W", BOOL, active=active)
    _check_tokens("scores", scores)
    return args


def _check_tokens(name: str, x: Tensor) -> None:
    if math.prod(x.shape[1:]) > MAX_TOKENS:
        raise ValueError(f"{name} must have at most {MAX_TOKENS} tokens a video; got {list(x.shape)}")


def _takes_cuda(backend: str, device: torch.device) -> bool:
    return backend == "cuda" or (backend == "auto" and device.type == "cuda" and extension_problem(device) is None)


def _commit_cuda(
    scores: Tensor,
    active: Tensor,
    smooth: bool,
    threshold: float = 0.0,
    thresholds: Tensor | None = None,
    top_k: int = BY_THRESHOLD,
    top_ks: Tensor | None = None,
) -> Fields:
    """Smooth, select and compact in one launch. `thresholds` [B, F] and `top_ks` [B] replace the numbers."""
    if problem := extension_problem(scores.device):
        raise RuntimeError(f"backend='cuda' cannot run: {problem}")
    extension = load_extension()
    B, F, H, W = scores.shape
    largest = torch.finfo(torch.float32 if smooth else scores.dtype).max
    scores = scores.float().contiguous()
    active = active.contiguous()
    if thresholds is not None:
        thresholds = thresholds.contiguous()
    if top_ks is not None:
        top_ks = top_ks.clamp(0, F * H * W).int().contiguous()
    kept, index, count = _empty_commit(scores)
    scratch = scores.new_empty((B, 2, F, H, W)) if smooth and extension.SHARED_TOKENS < F * H * W else None
    tensors = scores, active, scratch, kept, index, count, thresholds, top_ks
    pointers = [0 if x is None else x.data_ptr() for x in tensors]
    if B:
        stream = torch.cuda.current_stream().cuda_stream
        extension.commit(*pointers, B, F, H, W, threshold, top_k, largest, smooth, stream)
    return kept, index, count


@register(_empty_commit)
def _commit(
    scores: Tensor, active: Tensor, threshold: float, thresholds: Tensor | None, smooth: bool, backend: str
) -> Fields:
    if _takes_cuda(backend, scores.device):
        return _commit_cuda(scores, active, smooth, threshold, thresholds)
    if pick_backend(backend, scores.device, ("cuda",)) == "triton":
        return kernels().compact(active, kernels().smooth(scores) if smooth else scores, threshold, thresholds)
    scores = smooth_scores_torch(scores) if smooth else scores.float()
    return compact_torch(active & ~(scores <= (threshold if thresholds is None else thresholds[..., None, None])))


@register(_empty_commit)
def _commit_top_k(
    scores: Tensor, active: Tensor, count: int, counts: Tensor | None, smooth: bool, backend: str
) -> Fields:
    if _takes_cuda(backend, scores.device):
        return _commit_cuda(scores, active, smooth, top_k=count, top_ks=counts)
    if pick_backend(backend, scores.device, ("cuda",)) == "triton":
        return kernels().compact(active, kernels().smooth(scores) if smooth else scores, count, counts, top_k=True)
    scores = smooth_scores_torch(scores) if smooth else scores
    order = scores.nan_to_num(math.inf).flatten(1).argsort(dim=1, descending=True, stable=True)
    order = order.gather(1, active.flatten(1).gather(1, order).argsort(dim=1, descending=True, stable=True))
    return compact_torch((order.argsort(1) < (count if counts is None else counts[:, None])).view(active.shape))
