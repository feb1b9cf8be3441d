"""Warp-specialised attention for sm_90, in Gluon. The package imports this module only when the backend is used.

A program computes one job of the split-K schedule in `plan.py`. One producer warp copies keys and values by TMA into
ring buffers in shared memory. Two consumer warpgroups of 64 rows take turns on them (ping-pong), so that the softmax of
one runs while the tensor cores work for the other.

Each stage of a ring has a tile and two barriers: one says that the copy has landed, the other that both consumers are
done with the tile. Step `i` uses stage `i % stages`, and its barriers' parity flips with each lap.

With an 8-bit cache, q is rounded to int8 and p to e4m3. The order of the loop is the same, but each block of keys is
scaled separately: its p is relative to its own maximum, or one large logit would round all later p to zero. Its product
with v is added in float32, because an FP8 wgmma truncates its sums to 13 bits.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..common import LOG2_E, find_cache
from .int8 import DROP_FACTOR, MAX_DROP, WEIGHT_BITS
from .jobs import launch_jobs
from .merge import store_lse
from .plan import HOPPER_KEYS, HOPPER_ROWS, MAX_SPLITS, HopperTiles, even_splits
from .ranges import count_parts, find_part, open_list, read_block

if TYPE_CHECKING:
    from specforce.ops.attention.call import AttentionCall

KEYS = gl.constexpr(HOPPER_KEYS)
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6
describe = tma.make_tensor_descriptor  # Triton 3.5 lacks it, and so fails here and not in a launch
ROWS = gl.constexpr(HOPPER_ROWS // 2)
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6


class Ring(NamedTuple):
    """A ring buffer in shared memory, through which tiles of keys, or of values, reach the consumers."""

    tiles: Any
    landed: Any  # a barrier for each tile: its copy is complete
    free: Any  # a barrier for each tile: both consumers are done with it


class Blocks(NamedTuple):
    """Where a job's blocks of keys lie: in a list if there are key ranges, or else backwards from `last`."""

    entry_ptr: Any
    splits: Any
    last: Any  # the first slot of the job's last block
    kv_len: Any


class Queries(NamedTuple):
    """One head of one video's q."""

    ptr: Any
    row_stride: Any
    column_stride: Any
    scale: Any  # the softmax scale, in base 2
    k_scale_ptr: Any  # the key scales of an 8-bit cache, or None


class TileRows(NamedTuple):
    """The query rows of a job's tile."""

    first: Any
    existing: Any  # how many rows exist from the first on
    index_ptr: Any  # their places in q and out, if they are listed


class OutputLse(NamedTuple):
    ptr: Any  # None unless the caller wants the log-sum-exp
    stride: Any
    video: Any
    head: Any


class Output(NamedTuple):
    """One head of one video's result, and the scratch that takes its place if the keys are split."""

    ptr: Any
    row_stride: Any
    column_stride: Any
    partial_ptr: Any
    lse_ptr: Any
    job: Any
    splits: Any
    lse: OutputLse


class KeyLoop(NamedTuple):
    """The bounds of a job's loop over blocks of keys."""

    blocks: Blocks
    edges: Any  # how many of the first steps have a block that needs a mask
    steps: Any
    kv_len: Any
    bias: Any  # added to the last key's logit, in base 2


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def open_ring(ptr, shape, strides, BOX: gl.constexpr, STAGES: gl.constexpr):
    """Return a TMA descriptor, which reads zeros outside `shape`, and a ring for its tiles of shape BOX[-2:]."""
    dtype: gl.constexpr = ptr.dtype.element_ty
    matrix = describe(ptr, shape, strides, BOX, gl.NVMMASharedLayout.get_default_for(BOX, dtype))
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([BOX[-2], BOX[-1]], dtype)
    tiles = gl.allocate_shared_memory(dtype, [STAGES, BOX[-2], BOX[-1]], layout)
    return matrix, Ring(tiles, new_barriers(STAGES, 1), new_barriers(STAGES, 2))


@gluon.jit
def open_cache(ptr, stride, kv_len, RANGED: gl.constexpr, D: gl.constexpr, STAGES: gl.constexpr):
    """Return the TMA descriptor and the ring for one head's keys or values, laid out as in `plain.open_cache`.

    An 8-bit cache holds no NaN, so it needs no window for each range. Its values are stored channel by channel.
    """
    if ptr.dtype.element_ty == gl.float8e4nv:
        return open_ring(ptr, [D, gl.cdiv(kv_len, 16) * 16], [stride[3], 1], [D, KEYS], STAGES)
    elif RANGED and ptr.dtype.element_ty != gl.int8:
        return open_ring(ptr, [kv_len, KEYS, D], [stride[1], stride[1], 1], [1, KEYS, D], STAGES)
    else:
        return open_ring(ptr, [kv_len, D], [stride[1], 1], [KEYS, D], STAGES)


@gluon.jit
def find_block(blocks, step, ring):
    """Return the first slot of a step's tile, and the bounds of its keys. Without ranges, blocks run backwards."""
    entry_ptr, splits, last, kv_len = blocks
    if entry_ptr is None:
        return last - step * KEYS, 0, kv_len
    else:
        begin, end = read_block(entry_ptr, step, splits)
        top = (end + 15) & -16 if ring.tiles.dtype == gl.int8 or ring.tiles.dtype == gl.float8e4nv else end
        return top - KEYS, begin, end


@gluon.jit
def slot_and_parity(ring, step):
    stages: gl.constexpr = ring.tiles.shape[0]
    return step % stages, step // stages & 1


@gluon.jit
def fill(ring, matrix, step, blocks):
    """Wait until the step's stage is free, and start the TMA copy of its tile."""
    tiles, landed, free = ring
    start, begin, _ = find_block(blocks, step, ring)
    slot, parity = slot_and_parity(ring, step)
    mbarrier.wait(free.index(slot), parity ^ 1)  # a new barrier lets parity 1 through
    mbarrier.expect(landed.index(slot), matrix.block_type.nbytes)
    tile = tiles.index(slot)
    if len(matrix.block_type.shape) == 3:
        load_tile(matrix, [begin, start - begin, 0], landed.index(slot), tile.reshape(matrix.block_type.shape))
    else:
        load_tile(matrix, [0, start] if tiles.dtype == gl.float8e4nv else [start, 0], landed.index(slot), tile)


@gluon.jit
def acquire(ring, step):
    """Wait until the step's tile has landed, and return it."""
    tiles, landed, _ = ring
    slot, parity = slot_and_parity(ring, step)
    mbarrier.wait(landed.index(slot), parity)
    return tiles.index(slot)


@gluon.jit
def release(ring, step):
    """Signal that this consumer is done with the step's tile."""
    _, _, free = ring
    mbarrier.arrive(free.index(slot_and_parity(ring, step)[0]))


@gluon.jit
def produce(k_matrix, v_matrix, k_ring, v_ring, blocks, steps):
    """Copy the blocks in the order of their use: K runs one block ahead of V."""
    fill(k_ring, k_matrix, 0, blocks)
    for step in range(1, steps):
        fill(k_ring, k_matrix, step, blocks)
        fill(v_ring, v_matrix, step - 1, blocks)
    fill(v_ring, v_matrix, steps - 1, blocks)


@gluon.jit
def find_rows(within, first, count, index_ptr):
    """Return the rows of q and out at the offsets `within` a tile, and a mask of those that exist."""
    rows = first + within
    exists = within < count
    if index_ptr is not None:
        rows = gl.load(index_ptr + rows, exists, 0)
    return rows.to(gl.int64), exists


@gluon.jit
def load_queries(tile, source, place, by_row: gl.constexpr, ME: gl.constexpr, NEGATE: gl.constexpr):
    """Put this consumer's rows in `tile`, and return the factor that turns each row's products into logits."""
    q_ptr, row_stride, column_stride, scale, k_scale_ptr = source
    first, count, index_ptr = place
    coalesced: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows, exists = find_rows(ME * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, coalesced)), first, count, index_ptr)
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, coalesced)).to(gl.int64)
    q = gl.load(q_ptr + rows[:, None] * row_stride + columns[None, :] * column_stride, exists[:, None], 0.0)
    if NEGATE:  # the running maximum needs a positive scale
        q = -q
    if tile.dtype == gl.int8:
        wide = q.to(gl.float32) * gl.load(k_scale_ptr + columns)[None, :]  # q carries the keys' scales
        unit = gl.maximum(gl.max(gl.abs(wide), 1), 1e-30) / 127
        tile.store(gl.floor(wide / unit[:, None] + 0.5).to(gl.int8))
        scales = gl.convert_layout(gl.maximum(unit * scale, 1e-37), by_row)
    else:
        tile.store(q)
        scales = gl.zeros([ROWS], gl.float32, by_row) + scale
    hopper.fence_async_shared()
    sync_warps()
    return scales


@gluon.jit
def narrow_weights(p, dtype: gl.constexpr, by_column: gl.constexpr):
    """Cast p to the left operand of the product with the values. No value moves between threads."""
    if dtype == gl.float8e4nv:  # a thread holds keys 0, 1, 8 and 9 of each 16, so values are stored in that order
        groups = gl.permute(gl.reshape(p, [ROWS, KEYS // 16, 2, 4, 2]), [0, 1, 3, 2, 4])
        operand: gl.constexpr = gl.DotOperandLayout(0, by_column, 4)
        return gl.convert_layout(gl.reshape(groups, [ROWS, KEYS]), operand, assert_trivial=True).to(dtype)
    else:
        return gl.convert_layout(p.to(dtype), gl.DotOperandLayout(0, by_column, 2), assert_trivial=True)


@gluon.jit
def acquire_values(v_ring, step):
    if v_ring.tiles.dtype == gl.float8e4nv:  # an 8-bit wgmma cannot transpose, so these are stored channel by channel
        return acquire(v_ring, step).permute((1, 0))
    else:
        return acquire(v_ring, step)


@gluon.jit
def await_output(pv, p):
    """Wait for the product p @ v, and keep p alive until then, because a wgmma reads its registers while it runs.

    Triton accepts no 8-bit tensor as a dependency, so for that case the tests check the compiled code.
    """
    if p.dtype == gl.float8e4nv:
        return hopper.warpgroup_mma_wait(0, deps=[pv])
    else:
        return hopper.warpgroup_mma_wait(0, deps=[pv, p])[0]


@gluon.jit
def store_rows(out, lse, target, place, by_column: gl.constexpr, ME: gl.constexpr):
    """Write a consumer's rows: to the output, or to the partial results if the keys are split."""
    out_ptr, row_stride, column_stride, partial_ptr, lse_ptr, job, splits, out_lse = target
    first, count, index_ptr = place
    D: gl.constexpr = out.shape[1]
    within = ME * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, by_column))
    columns = gl.arange(0, D, gl.SliceLayout(0, by_column))[None, :]
    if splits == 1:
        rows, exists = find_rows(within, first, count, index_ptr)
        pointers = out_ptr + rows[:, None] * row_stride + columns.to(gl.int64) * column_stride
        gl.store(pointers, out.to(out_ptr.dtype.element_ty), exists[:, None])
        if out_lse.ptr is not None:
            store_lse(out_lse.ptr, out_lse.stride, out_lse.video, out_lse.head, rows, lse, exists)
    else:
        mine = job * 2 * ROWS + within
        gl.store(partial_ptr + mine[:, None] * D + columns, out, (within < count)[:, None])
        gl.store(lse_ptr + mine, lse, within < count)


@gluon.jit
def store_nothing(target, place, D: gl.constexpr):
    """Write the result of a split without keys: zeros, which get no weight when partial results are combined."""
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 16])
    lse = gl.full([ROWS], -1e38, gl.float32, gl.SliceLayout(1, by_column))
    for half in gl.static_range(2):
        store_rows(gl.zeros([ROWS, D], gl.float32, by_column), lse, target, place, by_column, half)


@gluon.jit
def mask_edge(x, columns, blocks, step, k_ring):
    """Set x [ROWS, KEYS] to -inf in the columns that lie outside the bounds of the step's block."""
    start, begin, end = find_block(blocks, step, k_ring)
    if blocks.entry_ptr is None:
        live = start + columns < end
    elif k_ring.tiles.dtype == gl.int8:
        # Bits 1 and 2 of a column are its thread's. Apart from them it is a constant, and needs no register.
        live = ((columns & ~6) + ((columns & 6) + start - begin)).to(gl.uint32) < (end - begin).to(gl.uint32)
    else:
        live = columns >= begin - start
    return gl.where(live, x, float("-inf"))


# fmt: off
@gluon.jit
def consume(
    q_tiles, k_ring, v_ring, turns, source, target, place, span, v_scale_ptr,
    ME: gl.constexpr, TURNS: gl.constexpr, NEGATE: gl.constexpr,
):
    """Run the online softmax for the 64 rows of consumer ME (0 or 1), and store the result.

    With TURNS, the two consumers alternate at the tensor cores.
    """
    blocks, edges, steps, kv_len, bias = span
    RANGED: gl.constexpr = blocks.entry_ptr is not None
    D: gl.constexpr = q_tiles.shape[2]
    EIGHT_BIT: gl.constexpr = q_tiles.dtype == gl.int8
    DEPTH: gl.constexpr = 32 if EIGHT_BIT else 16  # the K dimension of one wgmma
    PRODUCT: gl.constexpr = gl.int32 if EIGHT_BIT else gl.float32
    SHIFT: gl.constexpr = WEIGHT_BITS if EIGHT_BIT else 0.0
    by_key: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, DEPTH])
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, DEPTH])
    by_row: gl.constexpr = gl.SliceLayout(1, by_column)
    q = q_tiles.index(ME)
    scale = load_queries(q, source, place, gl.SliceLayout(1, by_key), ME, NEGATE)

    # Only the first block can hold the last key, so no loop needs the bias; and only edges of ranges need a mask.
    # An accumulator that is not read must still be defined, and not as zeros, which Triton drops: ptxas would
    # reserve its registers from the kernel's start, and spill.
    ones = gl.full([ROWS, KEYS], 1, PRODUCT, by_key)
    qk = hopper.warpgroup_mma(q, acquire(k_ring, 0).permute((1, 0)), ones, use_acc=False, is_async=True)
    qk = hopper.warpgroup_mma_wait(0, deps=[qk]).to(gl.float32)  # [ROWS, KEYS]
    release(k_ring, 0)
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, by_key))[None, :]
    logits = qk * scale[:, None] + gl.where(find_block(blocks, 0, k_ring)[0] + columns == kv_len - 1, bias, 0.0)
    logits = mask_edge(logits, columns, blocks, 0, k_ring)
    row_max = gl.maximum(gl.max(logits, 1) - SHIFT, -1e38)  # finite, so that a split without weight gives 0 and not NaN
    p = gl.exp2(logits - row_max[:, None])  # [ROWS, KEYS]
    row_sum = gl.sum(p, 1)
    acc = gl.zeros([ROWS, D], gl.float32, by_column)
    pv = gl.full([ROWS, D], 1, gl.float32, by_column)
    owed = gl.full([ROWS], 1, gl.float32, by_row)

    for WHOLE in gl.static_range(0 if RANGED else 1, 2):
        for step in range(edges if WHOLE else 1, steps if WHOLE else edges):
            # Narrowed here: values narrower than a register would be unpacked and repacked around the loop.
            narrow_p = narrow_weights(p, v_ring.tiles.dtype, by_column)
            k = acquire(k_ring, step)  # [KEYS, D]
            if TURNS:
                mbarrier.wait(turns.index(ME), (step & 1) ^ ME)  # consumer 0 goes first
            spent = gl.cast(p, PRODUCT, bitcast=True)
            pending = hopper.warpgroup_mma(q, k.permute((1, 0)), spent, use_acc=False, is_async=True)
            v = acquire_values(v_ring, step - 1)  # [KEYS, D]
            pv = hopper.warpgroup_mma(narrow_p, v, pv if EIGHT_BIT else acc, use_acc=not EIGHT_BIT, is_async=True)
            if TURNS:
                mbarrier.arrive(turns.index(1 - ME))
            qk = hopper.warpgroup_mma_wait(1, deps=[pending]).to(gl.float32)
            release(k_ring, step)
            if not WHOLE:
                qk = mask_edge(qk, columns, blocks, step, k_ring)

            block_max = gl.max(qk, 1) * scale - SHIFT
            lowest = gl.where(row_sum < DROP_FACTOR, row_max - MAX_DROP, row_max) if EIGHT_BIT else row_max
            new_max = gl.maximum(lowest, block_max)
            p = gl.exp2(qk * scale[:, None] - new_max[:, None])
            rescale = gl.exp2(row_max - new_max)
            row_sum = row_sum * rescale + gl.sum(p, 1)
            row_max = new_max

            acquire(v_ring, step - 1)  # passes at once; without its branch, ptxas lifts the next wait over the softmax
            pv = await_output(pv, narrow_p)
            release(v_ring, step - 1)
            by_rows = gl.convert_layout(rescale, by_row, assert_trivial=True)
            if EIGHT_BIT:  # rescaled a step late, so that this and the sum are one instruction
                acc = acc * owed[:, None] + pv
                owed = by_rows
            else:
                acc = pv * by_rows[:, None]

    narrow_p = narrow_weights(p, v_ring.tiles.dtype, by_column)
    v = acquire_values(v_ring, steps - 1)
    pv = hopper.warpgroup_mma(narrow_p, v, pv if EIGHT_BIT else acc, use_acc=not EIGHT_BIT, is_async=True)
    pv = await_output(pv, narrow_p)
    acc = acc * owed[:, None] + pv if EIGHT_BIT else pv
    row_sum = gl.convert_layout(gl.where(row_sum == 0, 1.0, row_sum), by_row, assert_trivial=True)
    acc *= (1.0 / row_sum)[:, None]
    if EIGHT_BIT:
        acc *= gl.load(v_scale_ptr + gl.arange(0, D, gl.SliceLayout(0, by_column)))[None, :]
    lse = gl.convert_layout(row_max, by_row, assert_trivial=True) + gl.log2(row_sum)
    store_rows(acc, lse, target, place, by_column, ME)
# fmt: on


@gluon.jit
def read_length(lengths_ptr, video, limit):
    """Return a video's length, clamped to [0, limit]; `limit` itself if there is no tensor."""
    if lengths_ptr is None:
        return limit
    else:
        return gl.minimum(gl.maximum(gl.load(lengths_ptr + video), 0), limit).to(gl.int32)


# fmt: off
@gluon.jit
def split_k_schedule(q_len_ptr, kv_len_ptr, B, N, S, H, resident_ctas, capacity, OVERHEAD: gl.constexpr):
    """Return the count of row tiles and the split-K factor, as `plan.split_k_schedule` does.

    Gluon's tensors need layouts, so this version reads the lengths one by one.
    """
    tiles = gl.to_tensor(0)
    keys = gl.to_tensor(0)
    for video in range(B):
        tiles += gl.cdiv(read_length(q_len_ptr, video, N), 2 * ROWS)
        keys = gl.maximum(keys, read_length(kv_len_ptr, video, S))
    splits = 1 + gl.arange(0, MAX_SPLITS, gl.BlockedLayout([1], [32], [4], [0]))
    return tiles, even_splits(splits, tiles * H, keys, resident_ctas, capacity, KEYS, OVERHEAD)


@gluon.jit
def find_tile(tile, q_len_ptr, N, PACKED: gl.constexpr, BM: gl.constexpr):
    """Return a tile's video, its first row, and how many rows exist from that one on."""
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


@gluon.jit(do_not_specialize=["B", "N", "S", "H", "resident_ctas", "capacity", "cache_entries", "list_size"])
def hopper_attention_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride,
    bias_ptr, cache_index_ptr, cache_entries, lists_ptr, list_size, scale,
    out_ptr, out_stride, q_len_ptr, kv_len_ptr, index_ptr, partial_ptr, lse_ptr, out_lse_ptr, out_lse_stride,
    parts_ptr, B, N, S, H, resident_ctas, capacity, k_scale_ptr, v_scale_ptr,
    PACKED: gl.constexpr, NEGATE: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr, TURNS: gl.constexpr,
    D: gl.constexpr, BD: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, VIDEOS: gl.constexpr, OVERHEAD: gl.constexpr,
):
    """Compute one job: a tile of 128 query rows of one head, against one split of the keys.

    The program runs as three partitions: two `consume` warpgroups of 64 rows each, and one `produce` warp.
    `plain.attention_kernel` describes the parameters, except for these:

    k_scale, v_scale:  float32 [B, H, D], the scales of an 8-bit cache; None for a half-precision one
    STAGES:            the tiles in each of the two ring buffers
    TURNS:             whether the two consumers take turns at the tensor cores
    """
    tiles, splits = split_k_schedule(q_len_ptr, kv_len_ptr, B, N, S, H, resident_ctas, capacity, OVERHEAD)
    job = gl.program_id(0)
    if job >= tiles * count_parts(parts_ptr, H, splits):
        return

    head, split, splits = find_part(parts_ptr, job // tiles, H, splits)
    video, first, count = find_tile(job % tiles, q_len_ptr, N, PACKED, BM)
    if index_ptr is not None:
        index_ptr += video * N
    place = TileRows(first, count, index_ptr)
    out_ptr += video * out_stride[0] + head * out_stride[2]
    out_lse = OutputLse(out_lse_ptr, out_lse_stride, video, head)
    target = Output(out_ptr, out_stride[1], out_stride[3], partial_ptr, lse_ptr, job, splits, out_lse)

    cache_entry, kv_len = find_cache(cache_index_ptr, cache_entries, video, read_length(kv_len_ptr, video, S))
    if lists_ptr is None:
        end = gl.cdiv(kv_len, KEYS) * (split + 1) // splits
        steps = end - gl.cdiv(kv_len, KEYS) * split // splits
        blocks = Blocks(None, None, (end - 1) * KEYS, kv_len)
    else:
        entry_ptr, edges, steps = open_list(lists_ptr + (video * H + head) * 2 * list_size, split, splits)
        blocks = Blocks(entry_ptr, splits, None, None)
    if steps == 0:  # a descriptor cannot be empty
        store_nothing(target, place, D)
        return

    k_ptr += cache_entry * k_stride[0] + head // GROUP * k_stride[2]
    v_ptr += cache_entry * v_stride[0] + head // GROUP * v_stride[2]
    k_matrix, k_ring = open_cache(k_ptr, k_stride, kv_len, lists_ptr is not None, D, STAGES)
    v_matrix, v_ring = open_cache(v_ptr, v_stride, kv_len, lists_ptr is not None, D, STAGES)
    if k_scale_ptr is not None:
        k_scale_ptr += (video * H + head) * D
        v_scale_ptr += (video * H + head) * D

    q_layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, D], k_ptr.dtype.element_ty)
    q_tiles = gl.allocate_shared_memory(k_ptr.dtype.element_ty, [2, ROWS, D], q_layout)
    turns = new_barriers(2, 1) if TURNS else 0  # unused barriers would share bytes with the partitions' arguments
    source = Queries(q_ptr + video * q_stride[0] + head * q_stride[2], q_stride[1], q_stride[3], scale, k_scale_ptr)
    bias = 0.0
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + video) * LOG2_E
    span = KeyLoop(blocks, 1 if lists_ptr is None else gl.maximum(edges, 1), steps, kv_len, bias)
    gl.warp_specialize(
        [
            (consume, (q_tiles, k_ring, v_ring, turns, source, target, place, span, v_scale_ptr, 0, TURNS, NEGATE)),
            (consume, (q_tiles, k_ring, v_ring, turns, source, target, place, span, v_scale_ptr, 1, TURNS, NEGATE)),
            (produce, (k_matrix, v_matrix, k_ring, v_ring, blocks, steps)),
        ],
        [4, 1],  # the warps and the registers of the partitions after the first
        [240, 24],
    )
# fmt: on


def hopper_attention(call: "AttentionCall", tiles: HopperTiles | None = None) -> Tensor:
    """Launch the Hopper kernel: on half-precision caches that suit TMA, or on an 8-bit cache with its scales."""
    tiles = tiles or HopperTiles()
    return launch_jobs(
        hopper_attention_kernel,
        call,
        call.new_out(),
        tiles.as_tiles(),
        k_scale_ptr=call.k_scale,
        v_scale_ptr=call.v_scale,
        STAGES=tiles.stages,
        TURNS=tiles.turns,
    )
