"""PRoPE, the projective camera encoding, which applies a 4x4 matrix to every four values of a token's heads.

One kernel does that alone, and the other fuses it with a layer's norm, RoPE and cache write.
"""

import triton
import triton.language as tl
from torch import Tensor

from .common import at, my_rows, rms_normalise, row_launch, store, strides
from .kv_cache import load_slots, rotate


@triton.jit
def at_head(ptr, stride, video, rows, heads, columns):
    """Return pointers into a tensor [B, N, H, D], with one head in each row of the tile."""
    return ptr + video * stride[0] + rows * stride[1] + heads * stride[2] + columns.to(tl.int64) * stride[3]


@triton.jit
def dot_row(matrix_ptrs, step, live, a, b, c, d):
    """Multiply one row of each matrix, whose entries are `step` apart, by the column (a, b, c, d)."""
    total = a * tl.load(matrix_ptrs, live, 0.0)
    total += b * tl.load(matrix_ptrs + step, live, 0.0)
    total += c * tl.load(matrix_ptrs + 2 * step, live, 0.0)
    return total + d * tl.load(matrix_ptrs + 3 * step, live, 0.0)


@triton.jit
def project(x, matrix_ptr, stride, video, rows, live, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Multiply every four values of float32 x [ROWS, BLOCK] by their token's matrix, from [B, N, 4, 4]."""
    even, odd = tl.split(tl.reshape(x, (ROWS, BLOCK // 4, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    matrix_ptrs = matrix_ptr + video * stride[0] + rows * stride[1]
    first = dot_row(matrix_ptrs, stride[3], live, a, b, c, d)
    second = dot_row(matrix_ptrs + stride[2], stride[3], live, a, b, c, d)
    third = dot_row(matrix_ptrs + 2 * stride[2], stride[3], live, a, b, c, d)
    fourth = dot_row(matrix_ptrs + 3 * stride[2], stride[3], live, a, b, c, d)
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (ROWS, BLOCK))


# fmt: off
@triton.jit(do_not_specialize=["N"])
def project_heads_kernel(
    x_ptr, x_stride, matrix_ptr, matrix_stride, N,
    H: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Multiply each four values of ROWS heads of x [B, N, H, WIDTH] by their token's 4x4 matrix, in place."""
    video, places = my_rows(N * H, ROWS)
    rows = places // H
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < N) & (columns < WIDTH)
    pointers = at_head(x_ptr, x_stride, video, rows, places % H, columns)
    x = tl.load(pointers, inside, 0.0).to(tl.float32)
    store(pointers, project(x, matrix_ptr, matrix_stride, video, rows, rows < N, ROWS, BLOCK), inside)
# fmt: on


def project_heads(x: Tensor, matrices: Tensor) -> None:
    B, N, H, D = x.shape
    if x.numel():
        grid, options = row_launch(B, N * H, D)
        project_heads_kernel[grid](x, strides(x), matrices, strides(matrices), N, H=H, **options)


# fmt: off
@triton.jit(do_not_specialize=["N", "S"])
def prope_kv_write_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride, out_ptr, out_stride,
    k_cache_ptr, k_cache_stride, v_cache_ptr, v_cache_stride,
    slots_ptr, slots_stride, cos_ptr, cos_stride, sin_ptr, sin_stride,
    transposed_ptr, transposed_stride, inverse_ptr, inverse_stride,
    q_weight_ptr, k_weight_ptr, eps,
    N, S,
    H: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Norm ROWS heads, and write two forms of each: one rotated by RoPE, and one projected by the token's camera.

    q, k, v:                [B, N, H, WIDTH]. A program's ROWS are (token, head) pairs
    out, k_cache, v_cache:  have 2H heads of WIDTH: the H with RoPE, and then the H projected ones
    transposed, inverse:    [B, N, 4, 4]. The first projects the queries, and the second the keys and values
    """
    video, places = my_rows(N * H, ROWS)  # a row of the tile is one head
    rows = places // H
    heads = places % H
    columns = tl.arange(0, BLOCK)[None, :]
    pairs = tl.arange(0, BLOCK // 2)[None, :]
    slots, written = load_slots(slots_ptr, slots_stride, video, rows, N, S)
    live = rows < N
    inside = live & (columns < WIDTH)
    stored = inside & written

    q = tl.load(at_head(q_ptr, q_stride, video, rows, heads, columns), inside, 0.0).to(tl.float32)
    k = tl.load(at_head(k_ptr, k_stride, video, rows, heads, columns), inside, 0.0).to(tl.float32)
    v = tl.load(at_head(v_ptr, v_stride, video, rows, heads, columns), inside, 0.0).to(tl.float32)
    cos = tl.load(at(cos_ptr, cos_stride, video, rows, pairs), live & (pairs < WIDTH // 2), 0.0)
    sin = tl.load(at(sin_ptr, sin_stride, video, rows, pairs), live & (pairs < WIDTH // 2), 0.0)
    q = rms_normalise(q, q_weight_ptr, columns, eps, WIDTH)
    k = rms_normalise(k, k_weight_ptr, columns, eps, WIDTH)
    camera_q = project(q, transposed_ptr, transposed_stride, video, rows, live, ROWS, BLOCK)
    camera_k = project(k, inverse_ptr, inverse_stride, video, rows, live, ROWS, BLOCK)
    camera_v = project(v, inverse_ptr, inverse_stride, video, rows, live, ROWS, BLOCK)

    store(at_head(out_ptr, out_stride, video, rows, heads, columns), rotate(q, cos, sin, ROWS, BLOCK), inside)
    store(at_head(k_cache_ptr, k_cache_stride, video, slots, heads, columns), rotate(k, cos, sin, ROWS, BLOCK), stored)
    store(at_head(v_cache_ptr, v_cache_stride, video, slots, heads, columns), v, stored)
    store(at_head(out_ptr, out_stride, video, rows, H + heads, columns), camera_q, inside)
    store(at_head(k_cache_ptr, k_cache_stride, video, slots, H + heads, columns), camera_k, stored)
    store(at_head(v_cache_ptr, v_cache_stride, video, slots, H + heads, columns), camera_v, stored)


def prope_kv_write(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, cos: Tensor, sin: Tensor,
    matrices: Tensor, inverses: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float,
) -> Tensor:
    B, N, H, D = q.shape
    out = k_cache.new_empty((B, N, 2 * H, D))
    if q.numel() == 0:
        return out
    grid, options = row_launch(B, N * H, D)
    prope_kv_write_kernel[grid](
        q, strides(q), k, strides(k), v, strides(v), out, strides(out),
        k_cache, strides(k_cache), v_cache, strides(v_cache),
        slots, strides(slots), cos, strides(cos), sin, strides(sin),
        matrices, strides(matrices.mT), inverses, strides(inverses),
        q_weight.contiguous(), k_weight.contiguous(), eps,
        N, k_cache.shape[1], H=H, **options,
    )
    return out
