"""A consumer of the Hopper kernel: one warpgroup's 64 rows, whose softmax runs while the tensor cores work.

With an 8-bit cache, q is rounded to int8 and p to e4m3. The order of the loop is the same, but each block stands alone:
its p is relative to its own maximum, or one large logit would round all later p to zero; and its product with v is
added in float32, as an FP8 wgmma cuts its sums at 13 bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .hopper_rings import KEYS, acquire, release
from .tiles import HOPPER_ROWS

ROWS = gl.constexpr(HOPPER_ROWS // 2)
WEIGHT_BITS = gl.constexpr(8.0)  # e4m3 weights are at most 2 ** 8, which keeps small ones from rounding to zero
MAX_DROP = gl.constexpr(32.0)  # bits by which an 8-bit row_max may fall in a step, while float32 has room for the sums
DROP_FACTOR = gl.constexpr(2.0**MAX_DROP.value)
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6


@gluon.jit
def find_rows(within, first, count, index_ptr):
    """For the offsets `within` a tile: the rows of q and out, and which of them exist."""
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
        scales = gl.convert_layout(unit * scale, by_row)
    else:
        tile.store(q)
        scales = gl.zeros([ROWS], gl.float32, by_row) + scale
    hopper.fence_async_shared()
    sync_warps()
    return scales


@gluon.jit
def narrow_weights(p, dtype: gl.constexpr, by_column: gl.constexpr):
    """The left operand of the product with the values. No value leaves its thread."""
    if dtype == gl.float8e4nv:  # a thread holds keys 0, 1, 8 and 9 of each 16, so values are stored in that order
        groups = gl.permute(gl.reshape(p, [ROWS, KEYS // 16, 2, 4, 2]), [0, 1, 3, 2, 4])
        operand: gl.constexpr = gl.DotOperandLayout(0, by_column, 4)
        return gl.convert_layout(gl.reshape(groups, [ROWS, KEYS]), operand, assert_trivial=True).to(dtype)
    else:
        return gl.convert_layout(p.to(dtype), gl.DotOperandLayout(0, by_column, 2), assert_trivial=True)


@gluon.jit
def acquire_values(v_ring, step):
    if v_ring[0].dtype == gl.float8e4nv:  # an 8-bit wgmma cannot transpose, so these are stored channel by channel
        return acquire(v_ring, step).permute((1, 0))
    else:
        return acquire(v_ring, step)


@gluon.jit
def await_output(pv, p):
    """A wgmma reads p's registers until it is done. Triton takes no 8-bit dependency: the tests check that code."""
    if p.dtype == gl.float8e4nv:
        return hopper.warpgroup_mma_wait(0, deps=[pv])
    else:
        return hopper.warpgroup_mma_wait(0, deps=[pv, p])[0]


@gluon.jit
def store_rows(out, lse, target, place, by_column: gl.constexpr, ME: gl.constexpr):
    """Write a consumer's rows: to the output if the keys are not split, and else for the merge."""
    out_ptr, row_stride, column_stride, partial_ptr, lse_ptr, job, splits = target
    first, count, index_ptr = place
    D: gl.constexpr = out.shape[1]
    within = ME * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, by_column))
    columns = gl.arange(0, D, gl.SliceLayout(0, by_column))[None, :]
    if splits == 1:
        rows, exists = find_rows(within, first, count, index_ptr)
        pointers = out_ptr + rows[:, None] * row_stride + columns.to(gl.int64) * column_stride
        gl.store(pointers, out.to(out_ptr.dtype.element_ty), exists[:, None])
    else:
        mine = job * 2 * ROWS + within
        gl.store(partial_ptr + mine[:, None] * D + columns, out, (within < count)[:, None])
        gl.store(lse_ptr + mine, lse, within < count)


@gluon.jit
def store_nothing(target, place, D: gl.constexpr):
    """The result of a split without keys: zeros, with no weight in the merge."""
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 16])
    lse = gl.full([ROWS], -1e38, gl.float32, gl.SliceLayout(1, by_column))
    for half in gl.static_range(2):
        store_rows(gl.zeros([ROWS, D], gl.float32, by_column), lse, target, place, by_column, half)


# fmt: off
@gluon.jit
def consume(
    q_tiles, k_ring, v_ring, turns, source, target, place, span, v_scale_ptr,
    ME: gl.constexpr, TURNS: gl.constexpr, NEGATE: gl.constexpr,
):
    last, steps, kv_len, bias = span
    D: gl.constexpr = q_tiles.shape[2]
    EIGHT_BIT: gl.constexpr = q_tiles.dtype == gl.int8
    DEPTH: gl.constexpr = 32 if EIGHT_BIT else 16  # of one wgmma
    PRODUCT: gl.constexpr = gl.int32 if EIGHT_BIT else gl.float32
    SHIFT: gl.constexpr = WEIGHT_BITS if EIGHT_BIT else 0.0
    by_key: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, DEPTH])
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, DEPTH])
    by_row: gl.constexpr = gl.SliceLayout(1, by_column)
    q = q_tiles.index(ME)
    scale = load_queries(q, source, place, gl.SliceLayout(1, by_key), ME, NEGATE)

    # Blocks run backwards, so only the first can hold the end of the keys: the loop needs neither mask nor bias.
    # An accumulator that is not read must still be defined, and not as zeros, which Triton drops: ptxas would
    # reserve its registers from the kernel's start, and spill.
    ones = gl.full([ROWS, KEYS], 1, PRODUCT, by_key)
    qk = hopper.warpgroup_mma(q, acquire(k_ring, 0).permute((1, 0)), ones, use_acc=False, is_async=True)
    qk = hopper.warpgroup_mma_wait(0, deps=[qk]).to(gl.float32)  # [ROWS, KEYS]
    release(k_ring, 0)
    keys = last + gl.arange(0, KEYS, gl.SliceLayout(0, by_key))[None, :]
    logits = qk * scale[:, None] + gl.where(keys == kv_len - 1, bias, 0.0)
    logits = gl.where(keys < kv_len, logits, float("-inf"))
    row_max = gl.maximum(gl.max(logits, 1) - SHIFT, -1e38)  # finite, so that a split without weight gives 0 and not NaN
    p = gl.exp2(logits - row_max[:, None])  # [ROWS, KEYS]
    row_sum = gl.sum(p, 1)
    acc = gl.zeros([ROWS, D], gl.float32, by_column)
    pv = gl.full([ROWS, D], 1, gl.float32, by_column)
    owed = gl.full([ROWS], 1, gl.float32, by_row)

    for step in range(1, steps):
        # Narrowed here: values narrower than a register would be unpacked and repacked around the loop.
        narrow_p = narrow_weights(p, v_ring[0].dtype, by_column)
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

        block_max = gl.max(qk, 1) * scale - SHIFT
        lowest = gl.where(row_sum < DROP_FACTOR, row_max - MAX_DROP, row_max) if EIGHT_BIT else row_max
        new_max = gl.maximum(lowest, block_max)
        p = gl.exp2(qk * scale[:, None] - new_max[:, None])
        rescale = gl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + gl.sum(p, 1)
        row_max = new_max

        acquire(v_ring, step - 1)  # passes at once; without its branch, ptxas moves the next wait above the softmax
        pv = await_output(pv, narrow_p)
        release(v_ring, step - 1)
        by_rows = gl.convert_layout(rescale, by_row, assert_trivial=True)
        if EIGHT_BIT:  # rescaled a step late, so that this and the sum are one instruction
            acc = acc * owed[:, None] + pv
            owed = by_rows
        else:
            acc = pv * by_rows[:, None]

    narrow_p = narrow_weights(p, v_ring[0].dtype, by_column)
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
