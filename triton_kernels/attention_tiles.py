"""The attention kernel's tiles for each card. A table, because autotuning would cost the first call many seconds."""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs that share one SM, at heads of 128


FEW_ROWS = 64

# By architecture: the tiles for at most FEW_ROWS rows, and for more. Hopper's wgmma needs at least 64 rows.
HALF_PRECISION = {
    80: (Tiles(64, 64, 4, 3, 2), Tiles(128, 64, 8, 3, 1)),
    90: (Tiles(64, 64, 4, 3, 2), Tiles(128, 128, 8, 3, 1)),
    100: (Tiles(64, 64, 4, 3, 1), Tiles(128, 64, 8, 3, 1)),
}
SMALL_SHARED_MEMORY = (Tiles(64, 64, 4, 2, 1), Tiles(128, 64, 8, 2, 1))  # sm_86, 89, 120 and unknown cards: 99 KiB
FLOAT32 = Tiles(32, 32, 4, 2, 1)


def pick_tiles(arch: int, rows: int, element_size: int) -> Tiles:
    if element_size == 4:
        return FLOAT32
    return HALF_PRECISION.get(arch, SMALL_SHARED_MEMORY)[rows > FEW_ROWS]
