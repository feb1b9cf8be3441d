"""Every choice that depends on a card's speed, as one record for each device."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

import torch

from .attention_table import FEW_ROWS, AttentionChoice, load_table
from .tuning_record import read_record, record_path, tuning_fields

if TYPE_CHECKING:
    from ..triton_kernels.attention.tiles import HopperTiles, Tiles


@dataclass(frozen=True)
class Tuning:
    """The defaults are estimates from compiler output and published rates. A cost is a time, in keys on one SM."""

    sms: int = 1

    # Our kernel's tiles and job cost in half precision. None takes those that it has for the card's architecture.
    few_row_tiles: "Tiles | None" = None
    many_row_tiles: "Tiles | None" = None

    # From so many rows of a video, "auto" runs the Hopper kernel in place of that one. Only a measurement sets it.
    hopper_min_rows: int | None = None
    hopper_passed_on: tuple[torch.dtype, int] | None = None  # the only dtype and head width for that; None is any
    hopper_tiles: "HopperTiles | None" = None
    int8_tiles: "HopperTiles | None" = None  # of the same kernel on an 8-bit cache

    # What "auto" runs for a shape (rows, H, D, keys) that was measured, and its rule for any other.
    attention_table: Mapping[tuple[int, ...], AttentionChoice] = field(default_factory=dict)
    cudnn_min_tiles: int = 96  # 1,024 rows of 12 heads
    cudnn_min_keys: int = 1024
    cudnn_job_cost: int = 384  # of starting a program
    cudnn_merge_cost: int = 768  # of the launch that joins the splits
    cudnn_part_cost: int = 3  # of writing and reading one partial result

    # A pass on some of a chunk's tokens is rounded up to one of at most twice so many row counts.
    row_buckets: int = 32

    def hopper_rows(self, q: torch.Tensor) -> int | None:
        """`hopper_min_rows`, if it holds for such queries."""
        return self.hopper_min_rows if self.hopper_passed_on in (None, (q.dtype, q.shape[3])) else None

    def tiles(self, rows: int, element_size: int) -> "Tiles | None":
        if element_size != 2:
            return None
        return self.few_row_tiles if rows <= FEW_ROWS else self.many_row_tiles


@cache
def tuning_for(device: torch.device) -> Tuning:
    card = describe_card(device)
    if card is None:
        return Tuning()
    name, sms = card
    record = read_record(name, sms)
    fields = tuning_fields(record, record_path(name)) if record else {}
    measured = fields.pop("attention_table", {})
    table = load_table(name)
    is_named = bool(os.environ.get("SPECFORCE_ATTENTION_TABLE"))  # such a table outranks the record; a shipped one not
    return Tuning(sms=sms, attention_table=measured | table if is_named else table | measured, **fields)


def describe_card(device: torch.device) -> tuple[str, int] | None:
    """Its name and its count of SMs; None for a device that is no card."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.multi_processor_count
