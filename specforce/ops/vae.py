"""The elementwise ops between a video VAE's convolutions, and after its last. Frames are [B, T, H, W, C]."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import kernels, pick_backend, register
from .checks import FLOATS, Arguments, check_width
from .winograd import HISTORY, TRANSFORMS

MAX_PIXELS = 1 << 30  # of one video in one call


def norm_silu(
    x: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    out: Tensor,
    *,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    upsampled: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Write `total = x + bias + residual`, and `out = SiLU(RMSNorm(total) * gain)` over the channels. Return `out`.

    x, residual, total:  [B, T, H, W, C]. Without `total`, the sum is not stored
    bias, gain:          [C]. Without a gain, out is the plain sum
    out:                 [B, T, H, W, C], which may be a view, such as the newest frames of the next convolution's input
    upsampled:           x is [B, T, H/2 + 1, W/2 + 1, 4C], from the four 2x2 convolutions that replace a 2x upsampling
                         and a 3x3 convolution. Pixel (2i + a, 2j + b) is part 2a + b of the channels of x's pixel
                         (i + a, j + b)
    """
    args = _check_out(out, FLOATS)
    _, _, H, W, C = out.shape
    if upsampled and (H % 2 or W % 2):
        raise ValueError(f"an upsampled out must have an even height and width; got {list(out.shape)}")
    args.sizes.update({"H/2+1": H // 2 + 1, "W/2+1": W // 2 + 1, "4C": 4 * C})
    args.add("B T H/2+1 W/2+1 4C" if upsampled else "B T H W C", x=x)
    args.add("B T H W C", residual=residual, total=total)
    args.add("C", FLOATS, bias=bias, gain=gain)
    args.writes("out", "total")
    torch.ops.specforce.norm_silu(x, bias, residual, gain, total, out, upsampled, backend)
    return out


def causal_norm_silu(
    inputs: Sequence[Tensor],
    bias: Tensor,
    gain: Tensor | None,
    out: Tensor,
    *,
    history: Tensor | None = None,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    upsampled: bool = False,
    from_winograd: bool = False,
    to_winograd: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Apply `norm_silu` to T frames between two causal convolutions, and return `out`. No argument is checked.

    inputs:         T frames [B, H, W, C] with equal strides
    history:        [B, 2, H, W, C], the two results before these. `out` then has T + 2 frames, which begin with
                    those two, and `history` is overwritten with its last two
    from_winograd:  `inputs` are the T + 2 products of a Winograd convolution, from which the frames are formed
    to_winograd:    `out` gets the planes of a Winograd convolution, in place of the T + 2 frames
    """
    forms = upsampled, from_winograd, to_winograd
    torch.ops.specforce.causal_norm_silu(list(inputs), bias, residual, gain, total, history, out, *forms, backend)
    return out


def clamp_pixels(x: Tensor, bias: Tensor, out: Tensor, *, backend: str = "auto") -> Tensor:
    """Write `x + bias`, clamped to [-1, 1], to `out`, and return `out`.

    x and out are [B, T, H, W, C], and bias is [C]. A uint8 `out` gets the nearest of the levels 0 to 255.
    """
    args = _check_out(out, (*FLOATS, torch.uint8))
    args.add("B T H W C", FLOATS, x=x)
    args.add("C", FLOATS, bias=bias)
    args.writes("out")
    torch.ops.specforce.clamp_pixels(x, bias, out, backend)
    return out


def _check_out(out: Tensor, dtypes: tuple[torch.dtype, ...]) -> Arguments:
    args = Arguments("B T H W C", dtypes, out=out)
    check_width("out", out.shape[4])
    if out.shape[1] * out.shape[2] * out.shape[3] > MAX_PIXELS:
        raise ValueError(f"out must have at most {MAX_PIXELS} pixels a video; got {list(out.shape)}")
    return args


@register(mutates=("total", "out"), kernel="norm_silu")
def norm_silu_torch(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    total: Tensor | None,
    out: Tensor,
    upsampled: bool,
) -> None:
    _, _, H, W, C = out.shape
    is_wide = total is not None and total.dtype == torch.float32
    summed: Any = total if is_wide else x.new_empty(out.shape, dtype=torch.float32)
    if upsampled:
        for a, b in ((0, 0), (0, 1), (1, 0), (1, 1)):
            part = x[:, :, a : a + H // 2, b : b + W // 2].narrow(4, (2 * a + b) * C, C)
            torch.add(part, bias.float(), out=summed[:, :, a::2, b::2])
    else:
        torch.add(x, bias.float(), out=summed)
    if residual is not None:
        summed += residual
    if total is not None and not is_wide:
        total.copy_(summed)
    if gain is None:
        out.copy_(summed)
    else:
        length = torch.linalg.vector_norm(summed, dim=4, keepdim=True).clamp_min(1e-12)
        normed = torch.mul(summed, C**0.5 / length, out=out if out.dtype == torch.float32 else None)
        out.copy_(F.silu(normed.mul_(gain), inplace=True))


@register(mutates=("total", "history", "out"))
def _causal_norm_silu(
    inputs: Sequence[Tensor],
    bias: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    total: Tensor | None,
    history: Tensor | None,
    out: Tensor,
    upsampled: bool,
    from_winograd: bool,
    to_winograd: bool,
    backend: str,
) -> None:
    output_transform = TRANSFORMS[len(inputs) - HISTORY].output if from_winograd else None
    input_transform = TRANSFORMS[out.shape[1] - HISTORY].input if to_winograd else None
    if pick_backend(backend, out.device) == "triton":
        transforms = output_transform, input_transform
        kernels().causal_norm_silu(inputs, bias, residual, gain, total, history, out, upsampled, *transforms)
        return

    frames = [] if history is None else list(history.split(1, 1))
    for t in range(out.shape[1] - len(frames)):
        x = inputs[t] if output_transform is None else _weighted_sum(output_transform[t], inputs)
        own_residual = None if residual is None else residual[:, t, None]
        own_total = None if total is None else total[:, t, None]
        frame = torch.empty_like(frames[0]) if to_winograd else out[:, len(frames), None]
        norm_silu_torch(x[:, None], bias, own_residual, gain, own_total, frame, upsampled)
        frames.append(frame)
    if history is None:
        return
    if input_transform is None:
        out[:, :HISTORY] = history
        history.copy_(out[:, -HISTORY:])
        return
    for plane, weights in zip(out.split(1, 1), input_transform, strict=True):
        plane.copy_(_weighted_sum(weights, frames))
    torch.cat(frames[-HISTORY:], 1, out=history)


def _weighted_sum(weights: Sequence[float], planes: Sequence[Tensor]) -> Tensor:
    """Sum in float32, a plane at a time. On a CPU that takes a quarter of the time of stacking them for a matmul."""
    (weight, plane), *others = [pair for pair in zip(weights, planes, strict=True) if pair[0]]
    total = plane.float() * weight
    for weight, plane in others:
        total.add_(plane, alpha=weight)
    return total


@register(mutates=("out",), kernel="clamp_pixels")
def clamp_pixels_torch(x: Tensor, bias: Tensor, out: Tensor) -> None:
    pixels = (x + bias.float()).clamp(-1, 1)
    out.copy_((127.5 * (pixels + 1)).round() if out.dtype == torch.uint8 else pixels)
