"""Between latents and tokens. A token is a square patch, its values in the order row, column, channel."""

import torch
from torch import Tensor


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
