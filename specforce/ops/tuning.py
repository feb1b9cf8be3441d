"""Every choice that depends on a card's speed, as one record for each device."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from .attention_table import BUCKET, FEW_ROWS, AttentionChoice, bucket, load_table
from .tuning_record import read_record

if TYPE_CHECKING:
    from ..triton_kernels.attention.tiles import HopperTiles, Tiles


@dataclass(frozen=True)
class Tuning:
    """The defaults are estimates from compiler output and published rates. A cost is a time, in keys on one SM."""

    sms: int = 1

    # Our kernel's tiles and job cost in half precision. None takes those that it has for the card's architecture.
    few_row_tiles: "Tiles | None" = None
    many_row_tiles: "Tiles | None" = None

    # By dtype and head width: from so many rows of a video, "auto" runs the Hopper kernel in place of that one.
    hopper_min_rows: Mapping[tuple[torch.dtype, int], int | None] = field(default_factory=dict)
    hopper_tiles: "HopperTiles | None" = None
    int8_tiles: "HopperTiles | None" = None  # of the same kernel on an 8-bit cache

    # What "auto" runs for a shape (rows, H, D, keys) that was measured, and its rule for any other.
    attention_table: Mapping[tuple[int, ...], AttentionChoice] = field(default_factory=dict)
    cudnn_min_tiles: int = 96  # 1,024 rows of 12 heads
    cudnn_wins_from: Mapping[int, float] = field(default_factory=dict)  # the same as measured, by head width
    cudnn_min_keys: int = 1024
    cudnn_job_cost: int = 384  # of starting a program
    cudnn_merge_cost: int = 768  # of the launch that joins the splits
    cudnn_part_cost: int = 3  # of writing and reading one partial result

    # A pass on some of a chunk's tokens is rounded up to one of at most twice so many row counts.
    row_buckets: int = 32

    wrong: frozenset[str] = frozenset()  # the kernels that gave wrong results on this card

    def problem(self, kernel: str) -> str | None:
        if kernel in self.wrong:
            return "the tuning record says that it is wrong on this card; `specforce tune` checks it again"
        return None

    def cudnn_suits(self, tiles: int, head_dim: int, keys: int) -> bool:
        """The rule for a shape that the table lacks."""
        return keys >= self.cudnn_min_keys and tiles >= self.cudnn_wins_from.get(head_dim, self.cudnn_min_tiles)

    def tiles(self, rows: int, element_size: int) -> "Tiles | None":
        if element_size != 2:
            return None
        return self.few_row_tiles if rows <= FEW_ROWS else self.many_row_tiles


@cache
def tuning_for(device: torch.device) -> Tuning:
    """Of several measurements, the largest shape decides between kernels, and the fullest one among tiles."""
    card = describe_card(device)
    if card is None:
        return Tuning()
    name, sms = card
    measurements = sorted(read_record(name, sms), key=lambda m: m.shape.work)
    large = [m for m in measurements if m.table and m.shape.keys >= Tuning.cudnn_min_keys]
    tiles: dict[str, Any] = {}
    for measurement in sorted(measurements, key=lambda m: len(m.results)):
        tiles |= measurement.tiles
    measured = {key: choice for m in measurements for key, choice in m.table.items()}
    table = load_table(name)
    is_named = bool(os.environ.get("SPECFORCE_ATTENTION_TABLE"))  # such a table outranks the record; a shipped one not
    return Tuning(
        sms=sms,
        **tiles,
        hopper_min_rows={(m.shape.torch_dtype, m.shape.head_dim): m.choices["hopper_min_rows"] for m in measurements},
        attention_table=measured | table if is_named else table | measured,
        cudnn_wins_from={m.shape.head_dim: _cudnn_wins_from(m.table) for m in large},
        wrong=frozenset(kernel for m in measurements for kernel in m.wrong),
    )


def _cudnn_wins_from(table: Mapping[tuple[int, ...], AttentionChoice]) -> float:
    """The count of tiles from which it won at every measured one."""
    least = math.inf
    for (rows, heads, _, _), choice in sorted(table.items(), reverse=True):
        if choice.backend != "cudnn":
            break
        least = heads * bucket(rows) // BUCKET
    return least


def describe_card(device: torch.device) -> tuple[str, int] | None:
    """Its name and its count of SMs; None for a device that is no card."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.multi_processor_count
