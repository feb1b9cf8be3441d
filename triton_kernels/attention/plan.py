"""Attention's tile sizes, and the split-K schedule that maps its work to programs.

A job is one tile of rows, one head and one split of the keys. The host knows only an upper bound on the rows, so it
launches enough programs for any count up to that bound; each program reads the real counts and finds its own job. The
default tiles are a table, which a GPU's tuning record can replace: autotuning would cost many seconds.
"""

from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl

from .. import target
from ..common import cdiv, power_of_two

JOB_COST = 384  # the estimated cost of starting a job, in units of the time for one key
MAX_SPLITS = tl.constexpr(32)
MAX_WAVES = 8  # bounds the float32 partial results: 69 MB on an H100


class Tiles(NamedTuple):
    """A launch configuration of the portable kernel: query rows and keys in a tile, warps, and pipeline stages."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # resident CTAs on one SM, at a head dimension of 128
    job_cost: int = JOB_COST  # the cost of starting a job, and of combining partial results, in keys


class HopperTiles(NamedTuple):
    """A launch configuration of the warp-specialised kernel, whose tile is always HOPPER_ROWS by HOPPER_KEYS."""

    stages: int = 2  # tiles of keys in shared memory, and as many of values. In half precision, at most 3 fit
    turns: bool = True  # whether the two warpgroups take turns at the tensor cores
    job_cost: int = JOB_COST

    def as_tiles(self) -> Tiles:
        return Tiles(HOPPER_ROWS, HOPPER_KEYS, 4, self.stages, 1, self.job_cost)


HOPPER_ROWS = 128
HOPPER_KEYS = 128
FEW_ROWS = 64

# By architecture: the tiles for at most FEW_ROWS rows, and for more. Hopper's wgmma needs at least 64 rows.
HALF_PRECISION = {
    90: (Tiles(64, 64, 4, 3, 2), Tiles(128, 128, 8, 3, 1)),
    100: (Tiles(64, 64, 4, 3, 1), Tiles(128, 64, 8, 3, 1)),
}
# Every other GPU. These fit 99 KiB of shared memory, and their loop fits the registers without wgmma.
PORTABLE = (Tiles(64, 32, 4, 3, 1), Tiles(128, 32, 8, 3, 1))
FLOAT32 = Tiles(32, 16, 4, 2, 1)

# Tiles for head dimensions above 128, which are padded to 256.
WIDE_HOPPER = (Tiles(64, 64, 4, 2, 1), Tiles(128, 64, 8, 2, 1))
WIDE_PORTABLE = Tiles(64, 32, 8, 2, 1)
WIDE_FLOAT32 = Tiles(16, 16, 4, 1, 1)

# What `specforce tune` tries on heads of 128, and all that a tuning record may name beside the defaults.
FOR_FEW = [Tiles(64, 64, 4, 3, 2), Tiles(64, 64, 4, 5, 1), Tiles(64, 128, 4, 3, 1), Tiles(64, 32, 4, 4, 2)]
FOR_MANY = [Tiles(128, 128, 8, 3, 1), Tiles(128, 128, 8, 2, 1), Tiles(128, 64, 8, 3, 1), Tiles(64, 64, 4, 3, 2)]
FOR_HOPPER = [HopperTiles(), HopperTiles(turns=False), HopperTiles(stages=3)]

# On an 8-bit cache, by architecture. The first is the default. More keys would spill registers.
FOR_INT8 = {
    89: [Tiles(128, 64, 8, 3, 1), Tiles(128, 32, 8, 4, 1)],
    120: [Tiles(128, 32, 8, 4, 1), Tiles(128, 32, 8, 3, 1)],
}


def pick_tiles(gpu: target.Target, rows: int, element_size: int, head_dim: int = 128) -> Tiles:
    """Return the default tiles for this GPU, count of query rows, element size in bytes and head dimension."""
    if gpu is target.INTERPRETER:
        return Tiles(min(512, max(16, power_of_two(rows))), 256, 4, 1, 1)
    if element_size == 4:
        return WIDE_FLOAT32 if head_dim > 128 else FLOAT32
    if head_dim > 128:
        for_few, for_many = WIDE_HOPPER if gpu.arch == 90 else (WIDE_PORTABLE, WIDE_PORTABLE)
    else:
        for_few, for_many = HALF_PRECISION.get(gpu.arch, PORTABLE)
    return for_few if rows <= FEW_ROWS else for_many


@triton.jit
def launch_time(splits, jobs, keys, resident_ctas, OVERHEAD: tl.constexpr):
    """Estimate the time of `jobs` jobs of `keys` keys each, with `resident_ctas` running at once. The unit is one key.

    This is the only cost model of the split-K schedule. It is plain arithmetic, so Triton, Gluon and the host share it.
    """
    waves = (jobs + resident_ctas - 1) // resident_ctas
    merge = (splits > 1) * OVERHEAD
    return waves * (keys + OVERHEAD) + merge


def best_splits(units: int, keys: int, block: int, resident_ctas: int, job_cost: int = JOB_COST) -> int:
    """Return, on the host, the split-K factor with which `units` (tile, head) pairs finish soonest."""

    def time(splits: int) -> int:
        return launch_time.fn(splits, units * splits, cdiv(keys, block * splits) * block, resident_ctas, job_cost)

    most = max(1, min(MAX_SPLITS.value, MAX_WAVES * resident_ctas // units))
    return min(range(1, most + 1), key=time)


@lru_cache(maxsize=4096)
def split_capacity(
    fewest_tiles: int, most_tiles: int, H: int, keys: int, block: int, resident_ctas: int, job_cost: int = JOB_COST
) -> int:
    """Return the most jobs that a split launch has at any tile count in the range; 0 if none would be split."""
    counts = range(fewest_tiles, min(most_tiles, MAX_WAVES * resident_ctas // H) + 1)
    schedules = [(tiles * H, best_splits(tiles * H, keys, block, resident_ctas, job_cost)) for tiles in counts]
    return max((units * splits for units, splits in schedules if splits > 1), default=0)


@triton.jit
def read_lengths(lengths_ptr, limit, B, VIDEOS: tl.constexpr):
    """Return each video's length [VIDEOS], clamped to [0, limit]; `limit` itself if there is no tensor."""
    videos = tl.arange(0, VIDEOS)
    if lengths_ptr is None:
        return tl.where(videos < B, limit, 0)
    else:
        return tl.minimum(tl.maximum(tl.load(lengths_ptr + videos, videos < B, 0), 0), limit).to(tl.int32)


@triton.jit
def pick(values, video, VIDEOS: tl.constexpr):
    """Return `values[video]`. Triton cannot index a tensor that is in registers."""
    return tl.sum(tl.where(tl.arange(0, VIDEOS) == video, values, 0))


@triton.jit
def split_k_schedule(
    q_lens, kv_lens, H, resident_ctas, capacity, BM: tl.constexpr, BN: tl.constexpr, OVERHEAD: tl.constexpr
):
    """Return the launch's count of row tiles, and its split-K factor."""
    tiles = tl.sum(tl.cdiv(q_lens, BM))
    splits = 1 + tl.arange(0, MAX_SPLITS)
    return tiles, even_splits(splits, tiles * H, tl.max(kv_lens), resident_ctas, capacity, BN, OVERHEAD)


@triton.jit
def even_splits(splits, units, keys, resident_ctas, capacity, BN: tl.constexpr, OVERHEAD: tl.constexpr):
    """Return the quickest of the factors `splits`, if each of `units` (tile, head) pairs reads `keys` keys."""
    return quickest(splits, units * splits, tl.cdiv(keys, BN * splits) * BN, resident_ctas, capacity, OVERHEAD)


@triton.jit
def quickest(splits, jobs, keys, resident_ctas, capacity, OVERHEAD: tl.constexpr):
    """Return the split-K factor with the lowest estimated time. `jobs` and `keys` hold each factor's work."""
    time = launch_time(splits, jobs, keys.to(tl.int64), resident_ctas, OVERHEAD)
    ranked = tl.where((jobs <= capacity) | (splits == 1), time * MAX_SPLITS + splits - 1, 1 << 62)
    return (tl.min(ranked, 0) % MAX_SPLITS).to(tl.int32) + 1


@triton.jit
def find_rows(tile, within, q_lens, index_ptr, N, PACKED: tl.constexpr, BM: tl.constexpr, VIDEOS: tl.constexpr):
    """Return a tile's video, the rows of q and out at the offsets `within` it, and a mask of those that exist."""
    videos = tl.arange(0, VIDEOS)
    video_tiles = tl.cdiv(q_lens, BM)
    video = tl.sum((tl.cumsum(video_tiles, 0) <= tile).to(tl.int32))
    rows = (tile - tl.sum(tl.where(videos < video, video_tiles, 0))) * BM + within
    exists = rows < pick(q_lens, video, VIDEOS)
    if PACKED:
        rows += tl.sum(tl.where(videos < video, q_lens, 0))
        exists &= rows < N
    if index_ptr is not None:
        rows = tl.load(index_ptr + video.to(tl.int64) * N + rows, exists, 0)
    return video.to(tl.int64), rows, exists
