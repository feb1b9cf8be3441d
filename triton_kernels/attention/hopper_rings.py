"""Rings of tiles in shared memory, which one warp fills by TMA and two warpgroups read.

A ring is its tiles, the barriers that say a copy has landed, and those that say both consumers are done with it.
Step `i` uses slot `i % stages`, and its barriers' parity flips with each lap.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .tiles import HOPPER_KEYS

KEYS = gl.constexpr(HOPPER_KEYS)
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def open_ring(ptr, rows, columns, stride, ROWS: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr):
    """A descriptor of a matrix, which reads zeros outside it, and a ring for its tiles [ROWS, COLUMNS]."""
    dtype: gl.constexpr = ptr.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], dtype)
    matrix = tma.make_tensor_descriptor(ptr, [rows, columns], [stride, 1], [ROWS, COLUMNS], layout)
    tiles = gl.allocate_shared_memory(dtype, [STAGES, ROWS, COLUMNS], layout)
    return matrix, (tiles, new_barriers(STAGES, 1), new_barriers(STAGES, 2))


@gluon.jit
def slot_and_parity(ring, step):
    stages: gl.constexpr = ring[0].shape[0]
    return step % stages, step // stages & 1


@gluon.jit
def fill(ring, matrix, step, last, TRANSPOSED: gl.constexpr):
    tiles, landed, free = ring
    slot, parity = slot_and_parity(ring, step)
    mbarrier.wait(free.index(slot), parity ^ 1)  # a new barrier lets parity 1 through
    mbarrier.expect(landed.index(slot), matrix.block_type.nbytes)
    start = last - step * KEYS
    if TRANSPOSED:
        load_tile(matrix, [0, start], landed.index(slot), tiles.index(slot))
    else:
        load_tile(matrix, [start, 0], landed.index(slot), tiles.index(slot))


@gluon.jit
def acquire(ring, step):
    tiles, landed, _ = ring
    slot, parity = slot_and_parity(ring, step)
    mbarrier.wait(landed.index(slot), parity)
    return tiles.index(slot)


@gluon.jit
def release(ring, step):
    _, _, free = ring
    mbarrier.arrive(free.index(slot_and_parity(ring, step)[0]))


@gluon.jit
def produce(k_matrix, v_matrix, k_ring, v_ring, last, steps, V_TRANSPOSED: gl.constexpr):
    """Copy the blocks from the key `last` backwards, in the order of their use: K runs one block ahead of V."""
    fill(k_ring, k_matrix, 0, last, False)
    for step in range(1, steps):
        fill(k_ring, k_matrix, step, last, False)
        fill(v_ring, v_matrix, step - 1, last, V_TRANSPOSED)
    fill(v_ring, v_matrix, steps - 1, last, V_TRANSPOSED)
