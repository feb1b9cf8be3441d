"""How attention's work is dealt out to programs.

A job is one tile of rows, one head and one split of the keys. The host knows only an upper bound on the rows, so it
launches enough programs for any count up to that bound; each program reads the real counts and finds its own job.
"""

from functools import lru_cache

import triton
import triton.language as tl

from ..common import cdiv
from .tiles import JOB_COST

MAX_SPLITS = tl.constexpr(32)
MAX_WAVES = 8  # bounds the float32 partial results: 69 MB on an H100


def best_splits(units: int, keys: int, block: int, lanes: int, job_cost: int = JOB_COST) -> int:
    """The key splits with which `units` (tile, head) pairs finish soonest on `lanes` concurrent programs."""

    def time(splits: int) -> int:
        job = cdiv(keys, block * splits) * block + job_cost
        return cdiv(units * splits, lanes) * job + (splits > 1) * job_cost

    return min(range(1, max(1, min(MAX_SPLITS.value, MAX_WAVES * lanes // units)) + 1), key=time)


@lru_cache(maxsize=4096)
def split_capacity(
    fewest_tiles: int, most_tiles: int, H: int, keys: int, block: int, lanes: int, job_cost: int = JOB_COST
) -> int:
    """The most jobs of a split launch with any count of tiles in the range; 0 if none would split."""
    counts = range(fewest_tiles, min(most_tiles, MAX_WAVES * lanes // H) + 1)
    plans = [(tiles * H, best_splits(tiles * H, keys, block, lanes, job_cost)) for tiles in counts]
    return max((units * splits for units, splits in plans if splits > 1), default=0)


@triton.jit
def read_lengths(lengths_ptr, limit, B, VIDEOS: tl.constexpr):
    """Every video's length, cut to [0, limit]; `limit` itself if there is no tensor."""
    videos = tl.arange(0, VIDEOS)
    if lengths_ptr is None:
        return tl.where(videos < B, limit, 0)
    else:
        return tl.minimum(tl.maximum(tl.load(lengths_ptr + videos, videos < B, 0), 0), limit).to(tl.int32)


@triton.jit
def pick(values, video, VIDEOS: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, VIDEOS) == video, values, 0))


@triton.jit
def plan(q_lens, kv_lens, H, lanes, capacity, BM: tl.constexpr, BN: tl.constexpr, OVERHEAD: tl.constexpr):
    """The launch's count of row tiles, and `best_splits` for it within the capacity."""
    tiles = tl.sum(tl.cdiv(q_lens, BM))
    splits = 1 + tl.arange(0, MAX_SPLITS)
    jobs = tiles * H * splits
    job = tl.cdiv(tl.max(kv_lens), BN * splits) * BN + OVERHEAD
    time = tl.cdiv(jobs, lanes).to(tl.int64) * job + tl.where(splits > 1, OVERHEAD, 0)
    ranked = tl.where((jobs <= capacity) | (splits == 1), time * MAX_SPLITS + splits - 1, 1 << 62)
    return tiles, (tl.min(ranked) % MAX_SPLITS).to(tl.int32) + 1


# fmt: off
@triton.jit
def find_rows(
    tile, within, q_lens, index_ptr, N, PACKED: tl.constexpr, BM: tl.constexpr, VIDEOS: tl.constexpr,
):
    """The video of a tile, and for the offsets `within` it: the rows of q and out, and which of them exist."""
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
