"""The attention kernel's default tiles for each architecture, which a card's tuning record can replace.

They are a table, because autotuning would cost the first call many seconds.
"""

from typing import NamedTuple

from .. import target
from ..common import power_of_two

JOB_COST = 384  # an estimate


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs that share one SM, at heads of 128
    job_cost: int = JOB_COST  # of starting a job, and of the merge, as the time of so many keys


class HopperTiles(NamedTuple):
    """What can vary in the warp-specialised kernel. Its tile is always HOPPER_ROWS by HOPPER_KEYS."""

    stages: int = 2  # tiles of keys in shared memory, and as many of values. In half precision, at most 3 fit
    turns: bool = True  # whether the two warpgroups take turns at the tensor cores
    job_cost: int = JOB_COST


HOPPER_ROWS = 128
HOPPER_KEYS = 128
FEW_ROWS = 64

# By architecture: the tiles for at most FEW_ROWS rows, and for more. Hopper's wgmma needs at least 64 rows.
HALF_PRECISION = {
    90: (Tiles(64, 64, 4, 3, 2), Tiles(128, 128, 8, 3, 1)),
    100: (Tiles(64, 64, 4, 3, 1), Tiles(128, 64, 8, 3, 1)),
}
# Every other card. These fit 99 KiB of shared memory, and their loop fits the registers without wgmma.
PORTABLE = (Tiles(64, 32, 4, 3, 1), Tiles(128, 32, 8, 3, 1))
FLOAT32 = Tiles(32, 16, 4, 2, 1)

# The same for heads wider than 128, which are padded to 256.
WIDE_HOPPER = (Tiles(64, 64, 4, 2, 1), Tiles(128, 64, 8, 2, 1))
WIDE_PORTABLE = Tiles(64, 32, 8, 2, 1)
WIDE_FLOAT32 = Tiles(16, 16, 4, 1, 1)

# What `specforce tune` tries on heads of 128, and all that a tuning record may name beside the defaults.
FOR_FEW = [Tiles(64, 64, 4, 3, 2), Tiles(64, 64, 4, 5, 1), Tiles(64, 128, 4, 3, 1), Tiles(64, 32, 4, 4, 2)]
FOR_MANY = [Tiles(128, 128, 8, 3, 1), Tiles(128, 128, 8, 2, 1), Tiles(128, 64, 8, 3, 1), Tiles(64, 64, 4, 3, 2)]
FOR_HOPPER = [HopperTiles(), HopperTiles(turns=False), HopperTiles(stages=3)]


def pick_tiles(card: target.Target, rows: int, element_size: int, head_dim: int = 128) -> Tiles:
    if card is target.INTERPRETER:
        return Tiles(min(512, max(16, power_of_two(rows))), 256, 4, 1, 1)
    if element_size == 4:
        return WIDE_FLOAT32 if head_dim > 128 else FLOAT32
    if head_dim > 128:
        return WIDE_HOPPER[rows > FEW_ROWS] if card.arch == 90 else WIDE_PORTABLE
    return HALF_PRECISION.get(card.arch, PORTABLE)[rows > FEW_ROWS]
