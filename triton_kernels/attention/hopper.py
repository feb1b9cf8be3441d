"""Warp-specialised attention for sm_90, in Gluon. The package imports this only when it is asked for.

A program does one job of `plan.py`. One warp copies keys and values, and two warpgroups take turns on them.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import LOG2_E, strides
from .hopper_loop import ROWS, consume, store_nothing
from .hopper_rings import KEYS, new_barriers, open_ring, produce
from .jobs import Jobs
from .plan import MAX_SPLITS
from .tiles import HOPPER_KEYS, HOPPER_ROWS, HopperTiles, Tiles


@gluon.jit
def read_length(lengths_ptr, video, limit):
    """A video's length, cut to [0, limit]; `limit` itself if there is no tensor."""
    if lengths_ptr is None:
        return limit
    else:
        return gl.minimum(gl.maximum(gl.load(lengths_ptr + video), 0), limit).to(gl.int32)


# fmt: off
@gluon.jit
def plan(
    q_len_ptr, kv_len_ptr, B, N, S, H, lanes, capacity, BM: gl.constexpr, BN: gl.constexpr, OVERHEAD: gl.constexpr,
):
    """`plan.plan` again, as Gluon's tensors need layouts. The merge uses that one, so the two must agree."""
    tiles = gl.to_tensor(0)
    keys = gl.to_tensor(0)
    for video in range(B):
        tiles += gl.cdiv(read_length(q_len_ptr, video, N), BM)
        keys = gl.maximum(keys, read_length(kv_len_ptr, video, S))
    splits = 1 + gl.arange(0, MAX_SPLITS, gl.BlockedLayout([1], [32], [4], [0]))
    jobs = tiles * H * splits
    job = gl.cdiv(keys, BN * splits) * BN + OVERHEAD
    time = gl.cdiv(jobs, lanes).to(gl.int64) * job + (splits > 1).to(gl.int64) * OVERHEAD
    ranked = gl.where((jobs <= capacity) | (splits == 1), time * MAX_SPLITS + splits - 1, 1 << 62)
    return tiles, (gl.min(ranked, 0) % MAX_SPLITS).to(gl.int32) + 1


@gluon.jit
def find_tile(tile, q_len_ptr, N, PACKED: gl.constexpr, BM: gl.constexpr):
    """The video of a tile, the tile's first row, and how many rows exist from that one on."""
    video = gl.to_tensor(0)
    earlier_rows = gl.to_tensor(0)
    rows = read_length(q_len_ptr, video, N)
    while tile * BM >= rows:
        tile -= gl.cdiv(rows, BM)
        earlier_rows += rows
        video += 1
        rows = read_length(q_len_ptr, video, N)
    first = tile * BM
    count = rows - first
    if PACKED:
        first += earlier_rows
        count = gl.minimum(count, N - first)
    return video.to(gl.int64), first, count


@gluon.jit(do_not_specialize=["B", "N", "S", "H", "lanes", "capacity"])
def hopper_attention_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride, out_ptr, out_stride,
    q_len_ptr, kv_len_ptr, index_ptr, bias_ptr, k_scale_ptr, v_scale_ptr, partial_ptr, lse_ptr,
    scale, B, N, S, H, lanes, capacity,
    PACKED: gl.constexpr, NEGATE: gl.constexpr, D: gl.constexpr,
    STAGES: gl.constexpr, TURNS: gl.constexpr, OVERHEAD: gl.constexpr,
):
    tiles, splits = plan(q_len_ptr, kv_len_ptr, B, N, S, H, lanes, capacity, 2 * ROWS, KEYS, OVERHEAD)
    job = gl.program_id(0)
    if job >= tiles * splits * H:
        return

    split = job // tiles % splits
    head = (job // (tiles * splits)).to(gl.int64)
    video, first, count = find_tile(job % tiles, q_len_ptr, N, PACKED, 2 * ROWS)
    if index_ptr is not None:
        index_ptr += video * N
    place = (first, count, index_ptr)
    out_ptr += video * out_stride[0] + head * out_stride[2]
    target = (out_ptr, out_stride[1], out_stride[3], partial_ptr, lse_ptr, job, splits)

    kv_len = read_length(kv_len_ptr, video, S)
    blocks = gl.cdiv(kv_len, KEYS)
    begin = blocks * split // splits
    end = blocks * (split + 1) // splits
    if begin == end:  # a descriptor cannot be empty
        store_nothing(target, place, D)
        return

    # The descriptors end at kv_len, past which the cache may hold NaN.
    EIGHT_BIT: gl.constexpr = k_scale_ptr is not None
    k_ptr += video * k_stride[0] + head * k_stride[2]
    v_ptr += video * v_stride[0] + head * v_stride[2]
    k_matrix, k_ring = open_ring(k_ptr, kv_len, D, k_stride[1], KEYS, D, STAGES)
    if EIGHT_BIT:
        v_matrix, v_ring = open_ring(v_ptr, D, gl.cdiv(kv_len, 16) * 16, v_stride[3], D, KEYS, STAGES)
        k_scale_ptr += (video * H + head) * D
        v_scale_ptr += (video * H + head) * D
    else:
        v_matrix, v_ring = open_ring(v_ptr, kv_len, D, v_stride[1], KEYS, D, STAGES)

    q_layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, D], k_ptr.dtype.element_ty)
    q_tiles = gl.allocate_shared_memory(k_ptr.dtype.element_ty, [2, ROWS, D], q_layout)
    turns = new_barriers(2, 1) if TURNS else 0  # unused barriers would share bytes with the partitions' arguments
    source = (q_ptr + video * q_stride[0] + head * q_stride[2], q_stride[1], q_stride[3], scale, k_scale_ptr)
    bias = 0.0
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + video) * LOG2_E
    last = (end - 1) * KEYS
    span = (last, end - begin, kv_len, bias)
    gl.warp_specialize(
        [
            (consume, (q_tiles, k_ring, v_ring, turns, source, target, place, span, v_scale_ptr, 0, TURNS, NEGATE)),
            (consume, (q_tiles, k_ring, v_ring, turns, source, target, place, span, v_scale_ptr, 1, TURNS, NEGATE)),
            (produce, (k_matrix, v_matrix, k_ring, v_ring, last, end - begin, EIGHT_BIT)),
        ],
        [4, 1],  # the warps and the registers of the partitions after the first
        [240, 24],
    )


def hopper_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, scale: float, *,
    kv_len: Tensor | None = None, q_len: Tensor | None = None, index: Tensor | None = None,
    last_key_bias: Tensor | None = None, packed: bool = False, tiles: HopperTiles | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None,
) -> None:
    """`plain_attention` for caches in half precision that suit TMA, or with the two scales, for an 8-bit cache.

    k_scale, v_scale:  contiguous float32 [B, H, D]. `specforce.ops.int8_cache` describes that cache
    """
    if q.numel() == 0:
        return
    tiles = tiles or HopperTiles()
    jobs = Jobs(q, k_cache, q_len, kv_len, packed, Tiles(HOPPER_ROWS, HOPPER_KEYS, 4, tiles.stages, 1, tiles.job_cost))
    bias = None if last_key_bias is None else last_key_bias.contiguous()
    jobs.launch(
        hopper_attention_kernel,
        q, strides(q), k_cache, strides(k_cache), v_cache, strides(v_cache), out, strides(out),
        jobs.q_len, jobs.kv_len, index, bias, k_scale, v_scale, jobs.partial, jobs.lse,
        abs(scale) * LOG2_E.value, *jobs.sizes,
        PACKED=packed, NEGATE=scale < 0, D=q.shape[3], STAGES=tiles.stages, TURNS=tiles.turns, OVERHEAD=tiles.job_cost,
        num_warps=4,
    )
    jobs.merge(out, index)
