"""The rule by which an 8-bit cache's scales follow its video, and its reference implementation.

A layer keeps two float32 tables [3, B, H, D], with an entry for each video and channel:
extremes:  the lowest key, the highest key and the largest |value| that the video has written
scales:    the keys' centre, the keys' scale and the values' scale

Every write first widens the extremes by its rows. A channel that then no longer fits gets a new scale with headroom,
and its stored codes are rounded again. Other channels keep their codes, so rounding errors hardly add up.
"""

import torch
from torch import Tensor

from .linear import E4M3, E4M3_MAX, LEAST_PEAK

INT8_MAX = 127
# How far later numbers may exceed those that set a scale. It costs int8 precision, and e4m3 next to nothing.
KEY_HEADROOM = 1.5
VALUE_HEADROOM = 8.0  # or down to half of that, since a power of two lets values be rescaled without rounding
LEAST_SCALE = 1e-30  # the scale of a channel that has held nothing but zeros
FLOAT32_EXPONENT = 0x7F800000  # keeping only these bits rounds a positive number down to a power of two


def widen_extremes(extremes: Tensor, k: Tensor, v: Tensor, turning: int) -> None:
    """Widen one video's extremes [3, H, D] by the finite numbers of rotated keys and values [N, H, D].

    turning:  a head's first channels, which RoPE turns with the frame. In a long video each such pair points every
              way, so its extremes are plus and minus its length
    """
    pairs = k[..., :turning].unflatten(2, (turning // 2, 2))
    lengths = pairs.norm(dim=3).repeat_interleave(2, 2)
    lows = torch.cat([-lengths, k[..., turning:]], 2)
    highs = torch.cat([lengths, k[..., turning:]], 2)
    low, high, value_peak = extremes
    low.copy_(torch.minimum(low, lows.where(lows.isfinite(), torch.inf).amin(0)))
    high.copy_(torch.maximum(high, highs.where(highs.isfinite(), -torch.inf).amax(0)))
    value_peak.copy_(torch.maximum(value_peak, v.abs().where(v.isfinite(), 0).amax(0)))


def rescale_keys(keys: Tensor, scales: Tensor, extremes: Tensor, headroom: float) -> None:
    """Fit one video's key scales to its extremes, and round its int8 keys [S, H, D] again where they change."""
    low, high, _ = extremes
    old_centre, old_scale, _ = scales
    has_keys = low <= high
    peaks = ((high - low) / 2).where(has_keys, 0).clamp_min(LEAST_PEAK)
    # An outlier channel would cost the others their bits, so those under half the head's peak get finer scales.
    # q is multiplied by these before it is rounded and pays in turn, so the square root shares the loss out.
    head_peak = peaks.amax(1, keepdim=True)
    scale = head_peak * (2 * peaks / head_peak).clamp(1 / 64, 1).sqrt() * (headroom / INT8_MAX)

    reach = torch.maximum(high - old_centre, old_centre - low)
    is_too_narrow = reach > old_scale * (INT8_MAX - 1)  # a sink's rotation may round up by one
    is_too_fine = scale > 2 * old_scale  # beside an outlier that has appeared since
    changes = has_keys & (is_too_narrow | is_too_fine)
    if changes.any():
        centre = ((low + high) / 2).where(changes, old_centre)
        scale = scale.where(changes, old_scale)
        codes = keys * (old_scale / scale) + (old_centre - centre) / scale
        keys.copy_(codes.round().clamp(-INT8_MAX, INT8_MAX))
        old_centre.copy_(centre)
        old_scale.copy_(scale)


def rescale_values(values: Tensor, scales: Tensor, extremes: Tensor) -> None:
    """Fit one video's value scales to its extremes, and rescale its e4m3 values [S, H, D] where they change."""
    old_scale = scales[2]
    peak = extremes[2]
    changes = peak > old_scale * E4M3_MAX
    if changes.any():
        exponent_bits = (peak * (VALUE_HEADROOM / E4M3_MAX)).view(torch.int32) & FLOAT32_EXPONENT
        scale = exponent_bits.view(torch.float32).where(changes, old_scale)
        codes = (values.view(E4M3).float() * (old_scale / scale)).to(E4M3)
        values.view(torch.uint8).copy_(codes.view(torch.uint8))
        old_scale.copy_(scale)
