"""Measures of one video. Frames are uint8 [T, H, W, 3], and a measure gives one value a frame."""

import statistics
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bench.timing import standard_error
from ..utils.extras import need

SEGMENT_SECONDS = 2
Fidelity = Callable[[Tensor, Tensor], Tensor]
Quality = Callable[[Tensor, str], Tensor]


def psnr(frames: Tensor, reference: Tensor) -> Tensor:
    """In dB, on values in [0, 1]. Equal frames give 120."""
    return -10 * (_unit(frames) - _unit(reference)).square().mean((1, 2, 3)).double().clamp_min(1e-12).log10()


def ssim(frames: Tensor, reference: Tensor) -> Tensor:
    """With an 11x11 Gaussian of sigma 1.5, where it fits whole; the mean over the colours."""
    x = _unit(frames)
    y = _unit(reference)
    side = min(11, *x.shape[2:])
    weights = torch.softmax(-((torch.arange(side, device=x.device) - side // 2) ** 2) / (2 * 1.5**2), 0)
    moments = torch.stack([x, y, x * x, y * y, x * y]).double()  # variances are small differences of these
    mx, my, xx, yy, xy = moments.unfold(4, side, 1).matmul(weights.double()).unfold(3, side, 1).matmul(weights.double())
    brightness = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    return (brightness * (2 * (xy - mx * my) + 0.03**2) / (xx - mx**2 + yy - my**2 + 0.03**2)).mean((1, 2, 3))


def load_lpips(device: torch.device) -> Fidelity:
    network = need("lpips", "lpips").LPIPS(net="alex", verbose=False).to(device)
    return torch.no_grad()(lambda frames, reference: network(_unit(frames), _unit(reference), normalize=True).flatten())


def sharpness(frames: Tensor, prompt: str) -> Tensor:
    """The mean size of the Laplacian, times 100: a stand-in for a model of imaging quality, with no download."""
    grey = _unit(frames).mean(1, keepdim=True)
    return 100 * F.conv2d(grey, grey.new_tensor([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]])).abs().mean((1, 2, 3))


def drift(qualities: Tensor, fps: int) -> float | None:
    """The standard deviation of the quality of whole 2-second segments; None with fewer than two."""
    length = SEGMENT_SECONDS * fps
    if len(qualities) < 2 * length:
        return None
    return float(qualities.double().unfold(0, length, length).mean(1).std(correction=0))


def chunk_error(latents: Tensor, reference: Tensor) -> float:
    """The root mean square distance, over the reference's standard deviation."""
    return float((latents - reference).square().mean().sqrt() / reference.std().clamp_min(1e-6))


def estimate(values: Sequence[float | None]) -> dict[str, float | None]:
    """The mean over videos, and its standard error."""
    known = [value for value in values if value is not None]
    return {"mean": statistics.fmean(known) if known else None, "error": standard_error(known)}


def ratio_estimate(above: Sequence[float], below: Sequence[float]) -> dict[str, float | None]:
    """The ratio of two paired means, with its standard error to first order."""
    if not (base := statistics.fmean(below)):
        return estimate([])
    ratio = statistics.fmean(above) / base
    return {**estimate([(a - ratio * b) / base for a, b in zip(above, below, strict=True)]), "mean": ratio}


def _unit(frames: Tensor) -> Tensor:
    return frames.permute(0, 3, 1, 2) / 255
