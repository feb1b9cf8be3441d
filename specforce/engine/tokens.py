"""Which tokens a step computes, and what it gives back."""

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
