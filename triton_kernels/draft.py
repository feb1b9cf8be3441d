"""Drafts: the sampler's step on the active rows, and each token's least distance to the reference tokens around it."""

import triton
import triton.language as tl
from torch import Tensor

from .common import at, loop, my_rows, row_launch, store, strides
from .kv_cache import load_slots


# fmt: off
@triton.jit(do_not_specialize=["M", "N"])
def draft_update_kernel(
    x_ptr, x_stride, draft_ptr, draft_stride, flow_ptr, flow_stride, noise_ptr, noise_stride,
    index_ptr, index_stride, sigma, sigmas_ptr, sigmas_stride, next_sigma, next_sigmas_ptr, next_sigmas_stride,
    M, N,
    EULER: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Turn ROWS rows of flow into their tokens' drafts and next inputs, in place.

    flow, index:        [B, M, WIDTH], and [B, M], each row's token or -1
    x, draft, noise:    [B, N, WIDTH]. Without noise, EULER follows the flow to the next level
    sigma, next_sigma:  the noise levels; a tensor [B, N] replaces the number before it
    """
    video, rows = my_rows(M, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    tokens, written = load_slots(index_ptr, index_stride, video, rows, M, N)
    mask = written & (columns < WIDTH)
    if sigmas_ptr is not None:
        sigma = tl.load(sigmas_ptr + video * sigmas_stride[0] + tokens * sigmas_stride[1], written, 0.0)
    if next_sigmas_ptr is not None:
        places = video * next_sigmas_stride[0] + tokens * next_sigmas_stride[1]
        next_sigma = tl.load(next_sigmas_ptr + places, written, 0.0)

    x_ptrs = at(x_ptr, x_stride, video, tokens, columns)
    flow = tl.load(at(flow_ptr, flow_stride, video, rows, columns), mask, 0.0).to(tl.float32)
    draft = tl.load(x_ptrs, mask, 0.0).to(tl.float32) - sigma * flow
    store(at(draft_ptr, draft_stride, video, tokens, columns), draft, mask)
    if noise_ptr is not None:
        noise = tl.load(at(noise_ptr, noise_stride, video, tokens, columns), mask, 0.0).to(tl.float32)
        store(x_ptrs, (1.0 - next_sigma) * draft + next_sigma * noise, mask)
    elif EULER:
        store(x_ptrs, draft + next_sigma * flow, mask)


def draft_update(
    x: Tensor, draft: Tensor, flow: Tensor, index: Tensor, noise: Tensor | None,
    sigma: float, sigmas: Tensor | None, next_sigma: float, next_sigmas: Tensor | None, euler: bool,
) -> None:
    if flow.numel() == 0:
        return
    grid, options = row_launch(*flow.shape)
    draft_update_kernel[grid](
        x, strides(x), draft, strides(draft), flow, strides(flow), noise, strides(noise),
        index, strides(index), sigma, sigmas, strides(sigmas), next_sigma, next_sigmas, strides(next_sigmas),
        flow.shape[1], x.shape[1], EULER=euler, **options,
    )


@triton.jit
def at_patch(ptr, stride, video, frame, y, x, values, P: tl.constexpr):
    """Return pointers to the PxP patches of tokens (frame, y, x) in a latent [B, C, F, H, W]."""
    ptr += video * stride[0] + (values // (P * P)).to(tl.int64) * stride[1] + frame * stride[2]
    return ptr + (P * y + values // P % P) * stride[3] + (P * x + values % P) * stride[4]


@triton.jit(do_not_specialize=["radius", "F", "H", "W"])
def draft_scores_kernel(
    draft_ptr, draft_stride, reference_ptr, reference_stride, scale_ptr,
    active_ptr, active_stride, out_ptr, out_stride,
    radius, F, H, W,
    P: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Score ROWS tokens by their RMS distance from the nearest reference token within `radius`, over `scale` [B].

    draft, reference:  latents [B, C, F, P * H, P * W]
    active, out:       [B, F, H, W] on the token grid. With `active`, only those tokens are scored
    P, WIDTH:          the side of a token's patch of latents, and the P * P * C values in it
    """
    video, tokens = my_rows(F * H * W, ROWS)
    frame = tokens // (H * W)
    y = tokens // W % H
    x = tokens % W
    values = tl.arange(0, BLOCK)[None, :]
    live = frame < F
    if active_ptr is not None:
        live &= tl.load(at(active_ptr, active_stride, video, frame, y) + x * active_stride[3], live, 0) != 0
    mask = live & (values < WIDTH)
    draft = tl.load(at_patch(draft_ptr, draft_stride, video, frame, y, x, values, P), mask, 0.0).to(tl.float32)

    least = tl.full((ROWS, 1), float("inf"), tl.float32)
    side = 2 * radius + 1
    for neighbour in loop(0, side * side):
        # Clamping repeats an edge token, which leaves the minimum as it is.
        near_y = tl.minimum(tl.maximum(y + neighbour // side - radius, 0), H - 1)
        near_x = tl.minimum(tl.maximum(x + neighbour % side - radius, 0), W - 1)
        near = tl.load(at_patch(reference_ptr, reference_stride, video, frame, near_y, near_x, values, P), mask, 0.0)
        gap = draft - near.to(tl.float32)
        squares = tl.sum(gap * gap, 1, keep_dims=True)
        least = tl.where((squares < least) | (squares != squares), squares, least)  # NaN wins and stays

    distance = tl.sqrt(least / WIDTH) / tl.load(scale_ptr + video)
    tl.store(at(out_ptr, out_stride, video, frame, y) + x * out_stride[3], distance, live)


def draft_scores(
    draft: Tensor, reference: Tensor, scale: Tensor, radius: int, active: Tensor | None, out: Tensor,
) -> None:
    B, F, H, W = out.shape
    reference = reference.expand(draft.shape)
    patch = draft.shape[3] // H
    grid, options = row_launch(B, F * H * W, patch * patch * draft.shape[1])
    draft_scores_kernel[grid](
        draft, strides(draft), reference, strides(reference), scale,
        active, strides(active), out, strides(out),
        radius, F, H, W, P=patch, **options,
    )
