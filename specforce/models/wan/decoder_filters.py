"""The filters that Wan's decoder runs. Each is rewritten once, in float64, into a form with the same result."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.winograd import TRANSFORMS

# Doubling and then 3 taps is 2 taps on the small picture. For an even and an odd pixel, the old taps in each new one:
FOLDED_TAPS = (((1, 0, 0), (0, 1, 1)), ((1, 1, 0), (0, 0, 1)))
OUTPUT_BLOCK = (2, 4)  # rows and columns of pixels that the last convolution makes at once


def output_block(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return OUTPUT_BLOCK, cut to what divides every picture of this VAE."""
    upscale = 2 ** (len(config["dim_mult"]) - 1)
    rows, columns = OUTPUT_BLOCK
    return min(rows, upscale), min(columns, upscale)


def prepare_weights(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], device: torch.device, dtype: torch.dtype, winograd: bool
) -> dict[str, Tensor]:
    """Return filters in `dtype` and channels last, and biases and gains in float32, from diffusers' float32 tensors.

    A filter has its layer's name. With `winograd`, a layer that makes 2 or 4 frames has "NAME.winograd" instead: the
    stack [frames + 2, outputs, inputs, 3, 3] of its 2-D filters.
    """
    tensors = {name.removeprefix("decoder."): x.to(device) for name, x in tensors.items()}
    mean, std = torch.tensor([config["latents_mean"], config["latents_std"]], device=device)
    quantiser = tensors.pop("post_quant_conv.weight").flatten(1)
    weights = {"quantiser": quantiser * std, "quantiser.bias": tensors.pop("post_quant_conv.bias") + quantiser @ mean}
    frames = 1  # how many frames one latent frame has become by this layer
    for name, x in tensors.items():
        layer = name.removesuffix(".weight")
        if name.endswith("conv2.bias"):
            x = x + tensors.get(name.replace("conv2", "conv_shortcut"), 0)
        if layer == name:
            weights[name] = x.flatten().clone()
        elif winograd and layer.endswith(("conv1", "conv2")) and frames in TRANSFORMS:
            weights[f"{layer}.winograd"] = _channels_last(_winograd_filters(x, frames), dtype, axis=2)
        elif layer.endswith("resample.1"):
            weights[layer] = _channels_last(_with_upsampling(x), dtype)
        elif layer == "conv_out":
            weights[layer] = _channels_last(_for_a_block(x, *output_block(config)), dtype)
        else:
            weights[layer] = _channels_last(x, dtype)
        if layer.endswith("time_conv"):
            frames *= 2
    return weights


def _winograd_filters(weight: Tensor, frames: int) -> Tensor:
    transform = torch.tensor(TRANSFORMS[frames].filter, dtype=torch.float64, device=weight.device)
    return torch.einsum("pt,octyx->pocyx", transform, weight.double())


def _with_upsampling(weight: Tensor) -> Tensor:
    """Fold a doubling of the picture into the 3x3 filter after it: four 2x2 filters, as `ops.norm_silu` reads them."""
    taps = torch.tensor(FOLDED_TAPS, dtype=torch.float64, device=weight.device)
    return torch.einsum("apy,bqx,ocyx->abocpq", taps, taps, weight.double()).flatten(0, 2)


def _for_a_block(weight: Tensor, rows: int, columns: int) -> Tensor:
    """Shift a filter to each pixel of a block, for a convolution whose stride is that block.

    Three colours would leave a tensor core's tile nearly empty. The outputs are in the order row, column, colour.
    """
    shifted = [F.pad(weight, (x, columns - 1 - x, y, rows - 1 - y)) for y in range(rows) for x in range(columns)]
    return torch.cat(shifted)


def _channels_last(weight: Tensor, dtype: torch.dtype, axis: int = 1) -> Tensor:
    stored = weight.movedim(axis, -1).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return stored.movedim(-1, axis)
