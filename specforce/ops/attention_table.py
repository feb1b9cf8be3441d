"""A card's measured attention table: which kernel is the fastest for each shape."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from ..utils.files import read_json

FORMAT = {"format": "specforce-attention-table", "version": 1}
SHIPPED = Path(__file__).with_name("attention_tables")
BUCKET = 128  # rows: one tile of the attention kernels
FEW_ROWS = 64  # a bucket of its own: our kernel has a smaller tile for it


class AttentionChoice(NamedTuple):
    backend: str  # "torch", "triton", "hopper" or "cudnn"
    splits: int | None  # of cuDNN's keys; our kernel derives its own on the device
    reason: str


def bucket(rows: int) -> int:
    return -(-rows // BUCKET) * BUCKET


def table_rows(rows: int) -> int:
    return FEW_ROWS if rows <= FEW_ROWS else bucket(rows)


def load_table(card: str) -> dict[tuple[int, ...], AttentionChoice]:
    """The table that SPECFORCE_ATTENTION_TABLE names, or a shipped one of this card, by (rows, H, D, keys)."""
    named = os.environ.get("SPECFORCE_ATTENTION_TABLE")
    for path in [Path(named)] if named else sorted(SHIPPED.glob("*.json")):
        table = read_json(path)
        if (found := {key: table.get(key) for key in FORMAT}) != FORMAT or not isinstance(table.get("entries"), list):
            raise ValueError(f"{path} must be an attention table with {FORMAT} and entries; got {found}")
        if table.get("card") == card:
            return read_entries(path, table["entries"])
        if named:
            raise ValueError(f"{path} must be a table of this card, {card}; got one of {table.get('card')}")
    return {}


def read_entries(path: Path, entries: list[Any]) -> dict[tuple[int, ...], AttentionChoice]:
    return dict(_entry(path, entry) for entry in entries)


def _entry(path: Path, entry: Any) -> tuple[tuple[int, ...], AttentionChoice]:
    match entry:
        case {"rows": int(rows), "heads": int(H), "head_dim": int(D), "keys": int(keys), "backend": backend}:
            splits = entry.get("splits") if backend == "cudnn" else None
            if backend == "triton" or (isinstance(splits, int) and splits > 0 and keys % splits == 0):
                return (rows, H, D, keys), AttentionChoice(backend, splits, f"measured: {path.name}")
    expected = "rows, heads, head_dim, keys, and backend triton, or cudnn with splits that divide the keys"
    raise ValueError(f"each entry of {path} must have {expected}; got {entry}")
