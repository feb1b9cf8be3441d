"""What `backend="auto"` gives a shape to: a card's measured table where it has the shape, and else a rule."""

import os
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..files import read_json
from .attention_cudnn import BUCKET, bucket

FORMAT = {"format": "specforce-attention-table", "version": 1}
SHIPPED = Path(__file__).with_name("attention_tables")
FEW_ROWS = 64  # a bucket of its own: our kernel has a smaller tile for it
MANY_TILES = 96  # 1,024 rows of 12 heads
MANY_KEYS = 1024


class AttentionChoice(NamedTuple):
    backend: str  # "torch", "triton" or "cudnn"
    splits: int | None  # of cuDNN's keys; our kernel derives its own on the device
    reason: str


def table_rows(rows: int) -> int:
    return FEW_ROWS if rows <= FEW_ROWS else bucket(rows)


@lru_cache(maxsize=4096)
def choose(device: torch.device, B: int, rows: int, H: int, D: int, keys: int) -> AttentionChoice:
    """Between our kernel and cuDNN, for a call that both could take."""
    card, sms = describe_card(device)
    if B == 1 and (measured := load_table(card).get((table_rows(rows), H, D, keys))):
        return measured
    tiles = B * H * bucket(rows) // BUCKET
    if tiles < MANY_TILES or rows <= FEW_ROWS or keys < MANY_KEYS:
        return AttentionChoice("triton", None, "rule: few rows or keys")
    return AttentionChoice("cudnn", rank_splits(tiles, keys, sms)[0] if B == 1 else 1, "rule: many rows")


def rank_splits(tiles: int, keys: int, sms: int) -> list[int]:
    """The splits that cuDNN could use, the most promising first."""

    def time(splits: int) -> float:
        # In the time of one key on one SM. The constants are estimates: a program's start, and a part's traffic.
        return -(-tiles * splits // sms) * (keys / splits + 384) + (splits > 1) * (768 + 3 * tiles * splits)

    return sorted((splits for splits in range(1, 9) if keys % splits == 0), key=time)


def describe_card(device: torch.device) -> tuple[str, int]:
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.multi_processor_count


@cache
def load_table(card: str) -> dict[tuple[int, ...], AttentionChoice]:
    """The table that SPECFORCE_ATTENTION_TABLE names, or a shipped one of this card, by (rows, H, D, keys)."""
    named = os.environ.get("SPECFORCE_ATTENTION_TABLE")
    for path in [Path(named)] if named else sorted(SHIPPED.glob("*.json")):
        table = read_json(path)
        if (found := {key: table.get(key) for key in FORMAT}) != FORMAT or not isinstance(table.get("entries"), list):
            raise ValueError(f"{path} must be an attention table with {FORMAT} and entries; got {found}")
        if table.get("card") == card:
            return dict(_entry(path, entry) for entry in table["entries"])
        if named:
            raise ValueError(f"{path} must be a table of this card, {card}; got one of {table.get('card')}")
    return {}


def _entry(path: Path, entry: Any) -> tuple[tuple[int, ...], AttentionChoice]:
    match entry:
        case {"rows": int(rows), "heads": int(H), "head_dim": int(D), "keys": int(keys), "backend": backend}:
            splits = entry.get("splits") if backend == "cudnn" else None
            if backend == "triton" or (isinstance(splits, int) and splits > 0 and keys % splits == 0):
                return (rows, H, D, keys), AttentionChoice(backend, splits, f"measured: {path.name}")
    expected = "rows, heads, head_dim, keys, and backend triton, or cudnn with splits that divide the keys"
    raise ValueError(f"each entry of {path} must have {expected}; got {entry}")
