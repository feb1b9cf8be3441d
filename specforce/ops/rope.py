"""Three-dimensional rotary positions."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from .checks import INDICES, Arguments
from .registry import register

BASE = 10000.0  # Wan's


def rope_angles(
    positions: Tensor, head_dim: int, *, base: float = BASE, split: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """The cosines and sines, float32 [B, N, D/2], of integer positions [B, N, 3]: frame, row, column.

    split:  how many of a head's values follow each axis. By default it is Wan's: 2 * (D // 6) each for the row and
            the column, and the rest for the frame. Pair n of a part d wide turns by `position * base ** (-2n / d)`

    Angles are taken in float64, so a late frame is as exact as the first.
    """
    Arguments(axes=3).add("B N axes", INDICES, positions=positions)
    if not isinstance(head_dim, int) or head_dim < 2 or head_dim % 2:
        raise ValueError(f"head_dim must be a positive even integer; got {head_dim!r}")
    if not isinstance(base, Real) or not 0 < float(base) < math.inf:
        raise ValueError(f"base must be a positive number; got {base!r}")
    split = None if split is None else check_split("split", split, head_dim)
    return torch.ops.specforce.rope_angles(positions, head_dim, float(base), split)


def check_split(name: str, split: Sequence[int], head_dim: int) -> tuple[int, ...]:
    is_three = isinstance(split, Sequence) and len(split) == 3
    if not is_three or any([type(part) is not int or part < 0 or part % 2 for part in split]) or sum(split) != head_dim:
        raise ValueError(f"{name} must be three even widths that add up to a head's {head_dim}; got {split!r}")
    return tuple(split)


def frame_channels(head_dim: int) -> int:
    """How many of a head's first values turn with the frame."""
    return head_dim - 4 * (head_dim // 6)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the adjacent pairs of float32 x [B, N, H, D] by angles that broadcast to [B, N, D/2]."""
    if torch.compiler.is_compiling():  # complex numbers are the quickest in eager mode, but Inductor cannot fuse them
        even = x[..., 0::2]
        odd = x[..., 1::2]
        cos = cos.unsqueeze(-2)
        sin = sin.unsqueeze(-2)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    if x.storage_offset() % 2 or not x.is_contiguous():  # a complex view needs aligned pairs
        x = x.clone(memory_format=torch.contiguous_format)
    pairs = torch.view_as_complex(x.view(-1, 2)).view(*x.shape[:-1], x.shape[-1] // 2)
    return torch.view_as_real(pairs * torch.complex(cos, sin).unsqueeze(-2)).flatten(-2).contiguous()


def _fake(positions: Tensor, head_dim: int, *_: object) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty((*positions.shape[:2], head_dim // 2), dtype=torch.float32)
    return cos, torch.empty_like(cos)


@register(_fake)
def _rope_angles(
    positions: Tensor, head_dim: int, base: float = BASE, split: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    spatial = 2 * (head_dim // 6)
    parts = []
    for axis, width in enumerate(split or (frame_channels(head_dim), spatial, spatial)):
        pairs = width // 2
        exponents = torch.arange(pairs, dtype=torch.float64, device=positions.device) / pairs
        parts.append(positions[..., axis, None] * base**-exponents)
    angles = torch.cat(parts, -1).contiguous()
    return angles.cos().float(), angles.sin().float()
