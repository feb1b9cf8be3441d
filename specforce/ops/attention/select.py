"""The one place where "auto" chooses a kernel: by what the card measured where it has the shape, else by a rule."""

from functools import lru_cache

import torch

from ..attention_table import BUCKET, FEW_ROWS, AttentionChoice, bucket, table_rows
from ..tuning import Tuning, tuning_for

MAX_SPLITS = 8


@lru_cache(maxsize=4096)
def choose(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, int, int, int], keys: int, offered: tuple[str, ...]
) -> AttentionChoice:
    """Among kernels that could all take q of `shape` [B, N, H, D]. The first runs unless another should be faster."""
    tuning = tuning_for(device)
    offered = offered[0], *(name for name in offered[1:] if name not in tuning.wrong)
    choice = _cudnn_or_ours(tuning, *shape, keys) if "cudnn" in offered else None
    if offered == ("cudnn",):
        return AttentionChoice("cudnn", (choice and choice.splits) or 1, "asked for")
    if choice is None:
        choice = AttentionChoice(offered[0], None, "no other kernel takes the call")
    min_rows = tuning.hopper_min_rows.get((dtype, shape[3]))
    if choice.backend == "triton" and "hopper" in offered and min_rows is not None and shape[1] >= min_rows:
        return AttentionChoice("hopper", None, f"measured to beat triton from {min_rows} rows")
    return choice


def _cudnn_or_ours(tuning: Tuning, B: int, rows: int, H: int, D: int, keys: int) -> AttentionChoice:
    if B == 1 and (measured := tuning.attention_table.get((table_rows(rows), H, D, keys))):
        return measured
    tiles = B * H * bucket(rows) // BUCKET
    if rows <= FEW_ROWS or not tuning.cudnn_suits(tiles, D, keys):
        return AttentionChoice("triton", None, "rule: too few rows or keys for cuDNN to win")
    splits = rank_splits(tiles, keys, tuning.sms, tuning)[0] if B == 1 else 1
    return AttentionChoice("cudnn", splits, "rule: many rows")


def rank_splits(tiles: int, keys: int, sms: int, tuning: Tuning | None = None) -> list[int]:
    """The splits of the keys that cuDNN could use, the most promising first."""
    costs = tuning or Tuning()

    def time(splits: int) -> float:
        jobs = tiles * splits
        waves = -(-jobs // sms)
        merge = costs.cudnn_merge_cost + costs.cudnn_part_cost * jobs if splits > 1 else 0
        return waves * (keys / splits + costs.cudnn_job_cost) + merge

    return sorted((splits for splits in range(1, MAX_SPLITS + 1) if keys % splits == 0), key=time)
