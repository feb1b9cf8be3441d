"""A pass is a list of segments. This is their one description, from a video's history to the kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .tokens import ActiveTokens

# The engine builds its own arguments, so it calls the registered operators and skips the public checks.
OPS = torch.ops.specforce


class AttentionPlan(NamedTuple):
    """How a segment attends, in every layer."""

    kernel: str = ""
    kv_len: int | tuple[int, ...] | Tensor = 0  # the live slots: one count for all videos, one for each, or int32 [B]
    splits: int = 0  # of the keys, for cuDNN; 0 leaves them to the kernel
    video_rows: tuple[int, ...] | None = None  # `Segment.counts` on the host, for a kernel that needs them there


class SinkRotation(NamedTuple):
    """How far the sink's keys are rotated in a relative window, for each row of the cache."""

    cos: Tensor  # [B, 1, D/2]
    sin: Tensor
    moves: Tensor | None = None  # bool [B, 1, 1, 1]; the other rows keep their keys. None for all


class Segment(NamedTuple):
    """Rows that share a timestep and a window, packed video after video. Its `TABLES` have an entry for each."""

    # Where the rows lie. A history gives this much when it opens a chunk.
    slots: Tensor  # [1, N], in the packed cache; -1 for padding
    cos: Tensor  # [1, N, D/2]
    sin: Tensor
    image: Tensor | None = None  # further input channels, as tokens
    camera: Tensor | None = None  # [1, N, ...], which only the family's own history and cache read
    entry_of_row: Tensor | None = None  # [1, N], if the modulation has several entries
    sink_rotation: SinkRotation | None = None  # applied before it attends

    # What is computed on them.
    tokens: Tensor | None = None  # [1, N, 4C]
    modulation: Tensor | None = None  # the model's, for the timestep
    kv_lens: tuple[int, ...] = ()  # for each row of the cache; 0 where its video takes no part
    active: ActiveTokens | None = None  # None runs every row
    clean: bool = False  # only its keys and values are wanted. A clean segment comes first

    # The runner puts these in place of `kv_lens` and `active`, whose Python values a graph would freeze.
    attention: AttentionPlan = AttentionPlan()
    chosen: Tensor | None = None  # [1, rows]: the active rows' places in the tables, then -1 for padding
    counts: Tensor | None = None  # int32 [B], the rows for each row of the cache; None if all have as many
    sets_scales: Tensor | None = None  # the rows of an 8-bit cache whose live keys it replaces, all of them
    steering: Callable[[int], Tensor] | None = None  # a layer's scale and shift of the residual stream

    @property
    def rows(self) -> int:
        return (self.slots if self.chosen is None else self.chosen).shape[1]

    @property
    def cache_rows(self) -> list[int]:
        return [row for row, kv_len in enumerate(self.kv_lens) if kv_len]

    def video_rows(self) -> tuple[int, ...]:
        """How the rows divide among the rows of the cache. Padding attends with the last video."""
        taking_part = self.cache_rows
        counts = list(self.active.host_counts) if self.active else [self.rows // len(taking_part)] * len(taking_part)
        counts[-1] += self.rows - sum(counts)
        by_row = dict(zip(taking_part, counts, strict=True))
        return tuple(by_row.get(row, 0) for row in range(len(self.kv_lens)))

    def pick(self, table: Tensor) -> Tensor:
        """The chosen rows of a table [1, N, ...]. A padding row repeats the first token."""
        return table[:, : self.rows] if self.chosen is None else table.index_select(1, self.chosen[0].clamp_min(0))

    def map_tables(self, function: Callable[[Tensor], Tensor]) -> "Segment":
        tables = {name: function(table) for name in TABLES if (table := getattr(self, name)) is not None}
        return self._replace(**tables)  # type: ignore[arg-type]


TABLES = ("slots", "cos", "sin", "image", "camera", "entry_of_row", "tokens")


def split_rows(rows: Tensor, segments: Sequence[Segment]) -> Sequence[Tensor]:
    return [rows] if len(segments) == 1 else rows.split([segment.rows for segment in segments], 1)
