"""Moving rows by an index in which -1 marks padding. Plain PyTorch, and no read back from the device."""

import torch
from torch import Tensor

from .backends import register
from .checks import INDICES, Arguments, check_same, check_type

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def gather_rows(x: Tensor, index: Tensor, *, fill: float = 0) -> Tensor:
    """Return the rows [B, M, ...] of x [B, N, ...] at integers `index` [B, M]. One outside [0, N) gives `fill`."""
    _check_rows(index, x=x)
    return torch.ops.specforce.gather_rows(x, index, fill)


def scatter_rows(rows: Tensor, index: Tensor, out: Tensor) -> Tensor:
    """Write rows [B, M, ...] to their places `index` [B, M] in out [B, N, ...], and return it.

    Places are distinct within a video. One outside [0, N) writes nothing.
    """
    args = _check_rows(index, out=out, rows=rows)
    if rows.shape != index.shape + out.shape[2:]:
        raise ValueError(f"rows must be {[*index.shape, *out.shape[2:]]}, like index and out; got {list(rows.shape)}")
    check_same("dtype", out=out, rows=rows)
    args.writes("out")
    torch.ops.specforce.scatter_rows(rows, index, out)
    return out


def _check_rows(index: Tensor, **tensors: Tensor) -> Arguments:
    args = Arguments()
    for name, x in tensors.items():
        check_type(name, x, Tensor, "a tensor [B, N, ...]")
        if x.ndim < 2:
            raise ValueError(f"{name} must be [B, N, ...]; got {list(x.shape)}")
        args.sizes.setdefault("B", x.shape[0])
        args.tensors[name] = x
    check_same("device", **tensors)
    args.add("B M", INDICES, index=index)
    return args


def _bits(x: Tensor) -> Tensor:
    """View x as signed integers, because torch cannot index or select from some narrow and unsigned dtypes."""
    return x if x.is_complex() else x.view(INTEGERS[x.element_size()])


def _videos(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)[:, None]


def _like_rows(mask: Tensor, x: Tensor) -> Tensor:
    return mask.view(*mask.shape, *[1] * (x.ndim - 2))


@register(lambda x, index, fill: x.new_empty(index.shape + x.shape[2:]))
def _gather_rows(x: Tensor, index: Tensor, fill: int | float | bool) -> Tensor:
    if x.shape[1] == 0:
        return x.new_full(index.shape + x.shape[2:], fill)
    places = index.clamp(0, x.shape[1] - 1)
    rows = _bits(x)[_videos(x), places]
    filled = torch.where(_like_rows(places != index, x), _bits(x.new_full((), fill)), rows)
    return filled.contiguous().view(x.dtype)


@register(mutates=("out",))
def _scatter_rows(rows: Tensor, index: Tensor, out: Tensor) -> None:
    if rows.numel() == 0 or out.numel() == 0:
        return
    rows = _bits(rows)
    out = _bits(out)
    # Leaving padding out would need its count on the host. So it repeats the video's first real write,
    # and in a video without one, it puts back what is there.
    real = (index >= 0) & (index < out.shape[1])
    sources = torch.where(real, torch.arange(index.shape[1], device=index.device), real.byte().argmax(1, keepdim=True))
    places = index.gather(1, sources).clamp(0, out.shape[1] - 1)
    videos = _videos(out)
    any_real = _like_rows(real.any(1, keepdim=True), out)
    out[videos, places] = torch.where(any_real, rows[videos, sources], out[videos, places[:, :1]])
