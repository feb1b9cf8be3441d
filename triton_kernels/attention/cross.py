"""Cross-attention to a prompt, with the query's RMS norm, in one launch.

A prompt is usually one or two blocks of keys. So nothing is split, and a program takes several heads of its rows: the
norm needs the whole row anyway, and the general kernel would spend longer on starting a program than on its keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import target
from ..common import LOG2_E, cdiv, dense, loop, narrow, power_of_two, store
from .merge import EMPTY_MAX, in_head
from .plain import attend_floats
from .plan import FEW_ROWS, find_rows, pick, pick_tiles, read_lengths


# fmt: off
@triton.jit(do_not_specialize=["B", "N", "S", "heads_each"])
def cross_attention_kernel(
    q_ptr, weight_ptr, eps, k_ptr, v_ptr, video_stride, head_stride, bias_ptr, scale, out_ptr, q_len_ptr, kv_len_ptr,
    B, N, S, heads_each, SLOT_STRIDE: tl.constexpr, PACKED: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, VIDEOS: tl.constexpr,
):
    """RMS-norm a tile of BM query rows, and attend to the prompt with `heads_each` of its heads.

    Neighbouring programs take other heads of the same tile.

    q, out:         contiguous [B, N, H, D]; if PACKED, [1, N, H, D] with `q_len` rows of each video in turn
    weight:         [H * D], the RMS norm's weight
    k, v:           [B, S, H, D], both with the strides (video_stride, SLOT_STRIDE, head_stride, 1). SLOT_STRIDE is a
                    constant, and q and out are contiguous, or addresses would take too many registers
    q_len, kv_len:  [B], each video's count of rows and of keys
    bias:           [B], added to the logit of each video's last key
    scale:          the softmax scale times log2(e)
    BN:             the keys in a tile
    BD, VIDEOS:     D and B, padded to powers of two
    """
    q_lens = read_lengths(q_len_ptr, N, B, VIDEOS)
    groups = tl.cdiv(H, heads_each)
    tile = tl.program_id(0) // groups
    if tile >= tl.sum(tl.cdiv(q_lens, BM)):
        return
    video, rows, exists = find_rows(tile, tl.arange(0, BM), q_lens, None, N, PACKED, BM, VIDEOS)
    kv_len = pick(read_lengths(kv_len_ptr, S, B, VIDEOS), video, VIDEOS)
    last_key_bias = tl.load(bias_ptr + video) * LOG2_E
    columns = tl.broadcast_to(tl.arange(0, BD)[None, :], (BM, BD))  # so that the weights are loaded in q's layout
    inside = in_head(exists[:, None], D, BD)
    first_row = tl.min(rows)
    tile_offset = (first_row.to(tl.int64) + (0 if PACKED else video * N)) * (H * D)
    offsets = tl.arange(0, BM)[:, None] * (H * D) + columns
    q_ptr += tile_offset
    out_ptr += tile_offset

    squares = tl.zeros((BM, BD), tl.float32)
    for number in loop(0, H, num_stages=3):
        x = tl.load(q_ptr + number * D + offsets, inside, 0.0).to(tl.float32)
        squares += x * x
    inverse_rms = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / (H * D) + eps)

    first_head = tl.program_id(0) % groups * heads_each
    for number in loop(first_head, tl.minimum(first_head + heads_each, H)):
        head = tl.cast(number, tl.int64)
        q = tl.load(q_ptr + head * D + offsets, inside, 0.0)
        weight = tl.load(weight_ptr + head * D + columns, columns < D, 0.0).to(tl.float32)
        q = narrow(q.to(tl.float32) * inverse_rms * weight, q.dtype)  # [BM, BD]
        cache = video * video_stride + head * head_stride
        stride = (video_stride, SLOT_STRIDE, head_stride, 1)
        source = (q, k_ptr + cache, stride, v_ptr + cache, stride, scale)
        state = (tl.full((BM,), EMPTY_MAX, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, BD), tl.float32))
        for start in loop(0, kv_len, BN):
            keys = start + tl.arange(0, BN)
            bias = tl.where(keys == kv_len - 1, last_key_bias, 0.0)
            state = attend_floats(source, state, (start, 0), keys < kv_len, bias, False, BN, D, BD)
        _, row_sum, acc = state
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        store(out_ptr + head * D + offsets, acc * (1.0 / row_sum)[:, None], inside)


def cross_attention(
    q: Tensor, q_weight: Tensor, k: Tensor, v: Tensor, kv_len: Tensor, q_len: Tensor | None, last_key_bias: Tensor,
    eps: float, out: Tensor,
) -> None:
    """Launch `cross_attention_kernel`, which writes to `out`. `specforce.ops.cross_attention` gives the shapes."""
    if q.numel() == 0:
        return
    _, N, H, D = q.shape
    B, S = k.shape[:2]
    gpu = target.current()
    tiles = pick_tiles(gpu, N if gpu is target.INTERPRETER else FEW_ROWS, q.element_size(), D)
    row_tiles = B * cdiv(N, tiles.rows) if q_len is None else cdiv(N, tiles.rows) + B - 1
    # Split the heads into as many groups as fit on the GPU at once. More would only re-read the rows for the norm.
    groups = min(max(gpu.sms * tiles.resident // row_tiles, 1), H)
    heads_each = cdiv(H, groups)
    video_stride, slot_stride, head_stride, _ = k.stride()
    cross_attention_kernel[(row_tiles * cdiv(H, heads_each),)](
        q.contiguous(), q_weight.contiguous(), eps, k, v, video_stride, head_stride, last_key_bias.contiguous(),
        D**-0.5 * LOG2_E.value, out, dense(q_len), kv_len.contiguous(), B, N, S, heads_each,
        SLOT_STRIDE=slot_stride, PACKED=q_len is not None,
        H=H, D=D, BD=max(16, power_of_two(D)), BM=tiles.rows, BN=tiles.keys, VIDEOS=max(2, power_of_two(B)),
        num_warps=tiles.warps, num_stages=min(tiles.stages, 2),
    )
# fmt: on
