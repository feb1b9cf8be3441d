"""Tokens, and those that a step computes. A token is a square patch, its values in the order row, column, channel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ActiveTokens(NamedTuple):
    """The tokens of a chunk that a step computes."""

    mask: Tensor  # bool [B, F, H/2, W/2]
    index: Tensor  # type: ignore[assignment]  # int32 [1, B * N]: their places among all videos' tokens, then -1
    counts: Tensor  # int32 [B]
    host_counts: Sequence[int]  # the same on the host

    @property
    def total(self) -> int:
        return sum(self.host_counts)


class StepOutput(NamedTuple):
    """A step's result for its rows, valid until the next step. Padding rows may follow, whose index is -1."""

    flow: Tensor  # [1, rows, 4C]
    hidden: Tensor  # [1, rows, width]
    index: Tensor  # type: ignore[assignment]  # [1, rows], a prefix of ActiveTokens.index

    def only(self, active: ActiveTokens) -> "StepOutput":
        """Of a step on every token: the same, with the rows that are not active as padding."""
        return self._replace(index=torch.where(active.mask.view(1, -1), self.index, -1))


def first_tokens(shape: Sequence[int], total: int, device: torch.device) -> ActiveTokens:
    """The first `total` tokens of a chunk of this shape, [B, F, H/2, W/2]."""
    videos = shape[0]
    per_video = torch.Size(shape[1:]).numel()
    places = torch.arange(videos * per_video, dtype=torch.int32, device=device)[None]
    mask = places < total
    return ActiveTokens(
        mask=mask.view(shape),
        index=places.where(mask, -1),
        counts=mask.view(videos, -1).sum(1, dtype=torch.int32),
        host_counts=[min(max(total - b * per_video, 0), per_video) for b in range(videos)],
    )


def on_device(values: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A few of the host's numbers as a tensor, without waiting for the device."""
    if len(set(values)) == 1:
        return torch.full((len(values),), values[0], dtype=dtype, device=device)
    if list(values) == list(range(len(values))):
        return torch.arange(len(values), dtype=dtype, device=device)
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def packed(tokens: Tensor) -> Tensor:
    """Tokens [B, N, ...] as the rows [1, B * N, ...] of a pass. It is a view."""
    return tokens.view(1, -1, *tokens.shape[2:])


def to_tokens(latents: Tensor, patch: int = 2) -> Tensor:
    """A float32 copy of latents [B, C, F, H, W] as tokens [B, F * H/patch * W/patch, patch * patch * C]."""
    B, C, F, H, W = latents.shape
    patches = latents.reshape(B, C, F, H // patch, patch, W // patch, patch).permute(0, 2, 3, 5, 4, 6, 1)
    return patches.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(B, -1, patch * patch * C)


def to_latents(tokens: Tensor, grid: tuple[int, int], patch: int = 2) -> Tensor:
    """The inverse, also a copy. `grid` is a frame's rows and columns of tokens."""
    B, _, values = tokens.shape
    C = values // patch**2
    rows, columns = grid
    patches = tokens.reshape(B, -1, rows, columns, patch, patch, C).permute(0, 6, 1, 2, 4, 3, 5)
    return patches.clone(memory_format=torch.contiguous_format).view(B, C, -1, patch * rows, patch * columns)


def token_positions(frames: Tensor, grid: tuple[int, int]) -> Tensor:
    """Frame, row and column [1, N, 3] of every token of `frames`."""
    rows, columns = (torch.arange(n, device=frames.device) for n in grid)
    return torch.cartesian_prod(frames, rows, columns)[None]
