"""Tokens as the rows of a pass, and `Segment`, which describes them all the way from a history to the kernels.

A token is a square patch of latents, with its values in the order y, x, channel.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The engine builds its own arguments, so it calls the registered operators and skips the public checks.
OPS = torch.ops.specforce


class ActiveTokens(NamedTuple):
    """The tokens of a chunk that a step computes."""

    mask: Tensor  # bool [B, F, H/2, W/2]
    index: Tensor  # type: ignore[assignment]  # int32 [1, B * N]: their places among all videos' tokens, then -1
    counts: Tensor  # int32 [B]
    host_counts: Sequence[int]  # `counts` on the host

    @property
    def total(self) -> int:
        return sum(self.host_counts)


class StepOutput(NamedTuple):
    """A step's result for its rows, valid until the next step. Padding rows may follow, whose index is -1."""

    flow: Tensor  # [1, rows, 4C]
    hidden: Tensor  # [1, rows, width]
    index: Tensor  # type: ignore[assignment]  # [1, rows], a prefix of ActiveTokens.index

    def only(self, active: ActiveTokens) -> "StepOutput":
        """Return this output of a step on every token, with the rows that are not active marked as padding."""
        return self._replace(index=torch.where(active.mask.view(1, -1), self.index, -1))


def on_device(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return a few of the host's numbers as a tensor on `device`, without waiting for the device."""
    if len(set(values)) == 1:
        return torch.full((len(values),), values[0], dtype=dtype, device=device)
    if list(values) == list(range(len(values))):
        return torch.arange(len(values), dtype=dtype, device=device)
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def packed(tokens: Tensor) -> Tensor:
    """View tokens [B, N, ...] as the rows [1, B * N, ...] of a pass."""
    return tokens.view(1, -1, *tokens.shape[2:])


def to_tokens(latents: Tensor, patch: int = 2) -> Tensor:
    """Return a float32 copy of latents [B, C, F, H, W] as tokens [B, F * H/patch * W/patch, patch * patch * C]."""
    B, C, F, H, W = latents.shape
    patches = latents.reshape(B, C, F, H // patch, patch, W // patch, patch).permute(0, 2, 3, 5, 4, 6, 1)
    return patches.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(B, -1, patch * patch * C)


def to_latents(tokens: Tensor, grid: tuple[int, int], patch: int = 2) -> Tensor:
    """Return a copy of tokens as latents [B, C, F, H, W]. `grid` is a frame's height and width in tokens."""
    B, _, values = tokens.shape
    C = values // patch**2
    rows, columns = grid
    patches = tokens.reshape(B, -1, rows, columns, patch, patch, C).permute(0, 6, 1, 2, 4, 3, 5)
    return patches.clone(memory_format=torch.contiguous_format).view(B, C, -1, patch * rows, patch * columns)


def token_positions(frames: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the frame, y and x of every token of `frames`, as [1, N, 3]."""
    rows, columns = (torch.arange(n, device=frames.device) for n in grid)
    return torch.cartesian_prod(frames, rows, columns)[None]


class AttentionPlan(NamedTuple):
    """The attention kernel that a segment uses in every layer, and the lengths in the form that it reads."""

    kernel: str = ""
    kv_len: int | tuple[int, ...] | Tensor = 0  # the live slots: one count for all videos, one for each, or int32 [B]
    splits: int = 0  # cuDNN's split-K factor; 0 leaves that to the kernel
    video_rows: tuple[int, ...] | None = None  # `Segment.counts` on the host, for a kernel that needs them there


class SinkRotation(NamedTuple):
    """The angles by which a relative window's sink keys are rotated, for each batch entry."""

    cos: Tensor  # [B, 1, D/2]
    sin: Tensor
    moves: Tensor | None = None  # bool [B, 1, 1, 1]; the other entries keep their keys. None for all


class Segment(NamedTuple):
    """Rows that share a timestep and a window, packed video after video. The fields in `TABLES` are per row."""

    # Where the rows lie. A history gives this much when it opens a chunk.
    slots: Tensor  # [1, N], in the packed cache; -1 for padding
    cos: Tensor  # [1, N, D/2]
    sin: Tensor
    image: Tensor | None = None  # further input channels, as tokens
    camera: Tensor | None = None  # [1, N, ...], which only the family's own history and cache read
    entry_of_row: Tensor | None = None  # [1, N], if the modulation has several entries
    sink_rotation: SinkRotation | None = None  # applied before it attends
    ages: Tensor | None = None  # see `View`. Without them, no context policy shortens what the segment reads
    starts: Tensor | None = None  # see `View`
    chooses: bool = False  # it is its chunk's first pass, in which a context policy makes its choice

    # What is computed on them.
    tokens: Tensor | None = None  # [1, N, 4C]
    modulation: Tensor | None = None  # the model's, for the timestep
    kv_lens: tuple[int, ...] = ()  # for each batch entry; 0 where its video takes no part
    active: ActiveTokens | None = None  # None runs every row
    clean: bool = False  # it writes history. A clean segment comes first
    keeps_output: bool = False  # a clean segment's output is wanted, and not only its keys and values

    # The runner puts these in place of `kv_lens` and `active`, whose Python values a graph would freeze.
    attention: AttentionPlan = AttentionPlan()
    chosen: Tensor | None = None  # [1, rows]: the active rows' places in the tables, then -1 for padding
    counts: Tensor | None = None  # int32 [B], the rows of each batch entry; None if all have as many
    steering: Callable[[int], Tensor] | None = None  # a layer's scale and shift of the residual stream
    key_ranges: Callable[[int, Tensor], tuple[Tensor, Tensor | None]] | None = None  # a `KeyRanges`

    @property
    def rows(self) -> int:
        return (self.slots if self.chosen is None else self.chosen).shape[1]

    @property
    def batch_entries(self) -> list[int]:
        """The batch entries of the cache whose videos take part."""
        return [entry for entry, kv_len in enumerate(self.kv_lens) if kv_len]

    def video_rows(self) -> tuple[int, ...]:
        """Return how many rows each batch entry has. Padding attends with the last video."""
        taking_part = self.batch_entries
        counts = list(self.active.host_counts) if self.active else [self.rows // len(taking_part)] * len(taking_part)
        counts[-1] += self.rows - sum(counts)
        by_entry = dict(zip(taking_part, counts, strict=True))
        return tuple(by_entry.get(entry, 0) for entry in range(len(self.kv_lens)))

    def pick(self, table: Tensor) -> Tensor:
        """Return the chosen rows of a table [1, N, ...]. A padding row repeats the first token."""
        return table[:, : self.rows] if self.chosen is None else table.index_select(1, self.chosen[0].clamp_min(0))

    def map_tables(self, function: Callable[[Tensor], Tensor]) -> "Segment":
        tables = {name: function(table) for name in TABLES if (table := getattr(self, name)) is not None}
        return self._replace(**tables)  # type: ignore[arg-type]


TABLES = ("slots", "cos", "sin", "image", "camera", "entry_of_row", "tokens")


def split_rows(rows: Tensor, segments: Sequence[Segment]) -> Sequence[Tensor]:
    return [rows] if len(segments) == 1 else rows.split([segment.rows for segment in segments], 1)
