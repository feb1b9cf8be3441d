"""The attention kernels by name, and the one place where "auto" chooses: by what the card measured, else by a rule."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.arithmetic import cdiv
from ..tuning import BUCKET, FEW_ROWS, AttentionChoice, Tuning, bucket, table_rows, tuning_for

MAX_SPLITS = 8
JOB_COST = 384  # of starting one of cuDNN's programs. A cost is an estimated time, in keys on one SM
MERGE_COST = 768  # of the launch that joins the splits
PART_COST = 3  # of writing and reading one partial result


class AttentionCall(NamedTuple):
    """What a kernel computes. A key count that the host knows is the length of `k` and `v`."""

    q: Tensor  # [B, N, H, D]
    k: Tensor  # [B, S, H, D], or with fewer heads, or with any number of rows that `cache_index` picks from
    v: Tensor
    scale: float
    kv_len: Tensor | None = None
    q_len: Tensor | None = None
    last_key_bias: Tensor | None = None
    packed: bool = False  # q is [1, N, H, D] and holds video after video, `q_len` rows of each
    row_index: Tensor | None = None  # [B, N]: each video's rows are the first `q_len` that it lists
    q_copies: Tensor | None = None  # from the engine: q once for each split of the keys, in a shape that recurs
    cache_index: Tensor | None = None  # [B]
    lse: Tensor | None = None  # float32 [B, H, N], for the kernel to fill
    key_ranges: Tensor | None = None  # [B or 1, H or 1, R, 2]: the slots that each head reads
    block_lists: Tensor | None = None  # from the engine: those ranges, as `list_key_blocks` has cut them into tiles

    @property
    def extension(self) -> str | None:
        """The first thing that it asks for which only a kernel that `takes_ranges` can do, in the caller's words."""
        options = {"return_lse": self.lse, "cache_index": self.cache_index, "key_ranges": self.key_ranges}
        if asked := [name for name, value in options.items() if value is not None]:
            return asked[0]
        return "a k_cache with fewer heads than q" if self.k.shape[2] != self.q.shape[2] else None

    @property
    def is_plain(self) -> bool:
        """Whether the shapes tell all: no length is on the device, and there is no bias."""
        return self.kv_len is None and self.q_len is None and self.last_key_bias is None


class AttentionKernel(NamedTuple):
    name: str
    function: Callable[[AttentionCall, Tensor | None], Tensor]  # returns its second argument, `out`, if that is given
    problem: Callable[[Tensor, Tensor, Tensor], str | None] = lambda *_: None  # why it cannot take such q, k and v
    host_lengths: bool = False  # it needs each video's row and key counts on the host
    reads_back: bool = False  # and it reads them from the device itself if it must, which no CUDA graph can capture
    head_dims: Sequence[int] | None = None  # None takes any
    cache_dtype: torch.dtype | None = None  # None is the model's
    plans_by_shape: bool = False  # a new shape is slow at first, so the engine rounds row counts up
    custom: bool = False  # it is a user's Python
    cache: str = "float"  # the engine's kind of KV cache. One of another kind runs attention itself, in no public op
    capturable: bool = True
    on_card: "AttentionKernel | None" = None  # the kernel that the engine takes for this definition, where it can run
    takes_ranges: bool = False  # and on a cache of floats, `lse`, `cache_index` and grouped heads
    tiles: Callable[[Tensor], Any] | None = None  # the `Tiles` that it runs such a q in, if it reads `block_lists`

    @property
    def head_dims_text(self) -> str:
        dims = self.head_dims
        return f"({dims[0]}, {dims[1]}, ..., {dims[-1]})" if isinstance(dims, range) else str(dims)

    def takes_head_dim(self, head_dim: int) -> bool:
        return self.head_dims is None or head_dim in self.head_dims

    def takes(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return self.takes_head_dim(q.shape[3]) and self.problem(q, k, v) is None


KERNELS: dict[str, AttentionKernel] = {}


def add_kernel(kernel: AttentionKernel) -> AttentionKernel:
    KERNELS[kernel.name] = kernel
    return kernel


def find_kernel(name: str, argument: str) -> AttentionKernel:
    """The entry that a caller named in `argument`."""
    if not isinstance(name, str) or name not in KERNELS:
        raise ValueError(f"{argument} must be one of auto, {', '.join(KERNELS)}; got {name!r}")
    return KERNELS[name]


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """For a kernel that allocates its own result."""
    return result if out is None else out.copy_(result)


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
    least_tiles = tuning.cudnn_wins_from.get(D, tuning.cudnn_min_tiles)
    if rows <= FEW_ROWS or keys < tuning.cudnn_min_keys or tiles < least_tiles:
        return AttentionChoice("triton", None, "rule: too few rows or keys for cuDNN to win")
    splits = rank_splits(tiles, keys, tuning.sms)[0] if B == 1 else 1
    return AttentionChoice("cudnn", splits, "rule: many rows")


def rank_splits(tiles: int, keys: int, sms: int) -> list[int]:
    """The splits of the keys that cuDNN could use, the most promising first."""

    def time(splits: int) -> float:
        jobs = tiles * splits
        waves = cdiv(jobs, sms)
        merge = MERGE_COST + PART_COST * jobs if splits > 1 else 0
        return waves * (keys / splits + JOB_COST) + merge

    return sorted((splits for splits in range(1, MAX_SPLITS + 1) if keys % splits == 0), key=time)
