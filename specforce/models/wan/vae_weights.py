"""The weights of the decoder of Wan's VAE, under diffusers' names: which there are, and reading them from a file."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...ops.checks import check_shape
from ...utils.files import read_json
from .parts import read_tensors

CONFIG: dict[str, Any] = {  # the config of Wan 2.1's VAE, whose own file has none
    "base_dim": 96,
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],
    "latents_mean": [
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ],
    "latents_std": [
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160,
    ],
}  # fmt: skip
UNCOVERED = {"is_residual": False, "patch_size": None, "out_channels": 3}  # any other value makes another network
TO_DIFFUSERS = {
    r"^conv2\.": "post_quant_conv.",
    r"^decoder\.conv1\.": "decoder.conv_in.",
    r"\.middle\.1\.": ".mid_block.attentions.0.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
}


def uncovered(config: Mapping[str, Any]) -> str | None:
    """Return the setting for which a VAE needs diffusers' own decoder, or None."""
    odd = [name for name, usual in UNCOVERED.items() if config.get(name, usual) != usual]
    return f"{odd[0]}={config[odd[0]]}" if odd else None


def decoder_dtype(device: torch.device, model_dtype: torch.dtype) -> torch.dtype:
    """Return a decoder's dtype beside a generator: float16 on a GPU, unless the generator is in float32.

    Float16 is eight times as exact as bfloat16, and cuDNN has tiles for 96 and 192 channels only in it.
    """
    return torch.float16 if device.type != "cpu" and model_dtype != torch.float32 else torch.float32


def check_latents(latents: Tensor, channels: int) -> None:
    check_shape({"C": channels}, "B C F H W", latents=latents)
    if not latents.numel():
        raise ValueError(f"latents must not be empty; got {list(latents.shape)}")


def read_config(source: Path) -> dict[str, Any]:
    """Return the config of a VAE's folder, or of Wan's own file."""
    return CONFIG | read_json(source / "config.json") if source.is_dir() else CONFIG


def read_decoder(source: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = read_tensors(source, torch.float32)
    if source.is_dir():
        return read_config(source), tensors
    tensors = {_diffusers_name(name): x for name, x in tensors.items()}
    widths = {"base_dim": len(tensors["decoder.norm_out.gamma"])} if "decoder.norm_out.gamma" in tensors else {}
    return CONFIG | widths, tensors


def _diffusers_name(name: str) -> str:
    for pattern, replacement in TO_DIFFUSERS.items():
        name = re.sub(pattern, replacement, name)
    if match := re.match(r"decoder\.upsamples\.(\d+)(.*)", name):
        block, place = divmod(int(match[1]), 4)
        return f"decoder.up_blocks.{block}.{f'resnets.{place}' if place < 3 else 'upsamplers.0'}{match[2]}"
    return name


def decoder_shapes(config: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return the shape of every tensor, in the order in which the layers run."""
    shapes = {}

    def convolution(name: str, outputs: int, inputs: int, *kernel: int) -> None:
        shapes[f"{name}.weight"] = [outputs, inputs, *kernel]
        shapes[f"{name}.bias"] = [outputs]

    def resnet(name: str, outputs: int, inputs: int) -> None:
        for number, width in ((1, inputs), (2, outputs)):
            shapes[f"{name}.norm{number}.gamma"] = [width, 1, 1, 1]
            convolution(f"{name}.conv{number}", outputs, width, 3, 3, 3)
        if inputs != outputs:
            convolution(f"{name}.conv_shortcut", outputs, inputs, 1, 1, 1)

    base = config.get("decoder_base_dim") or config["base_dim"]
    widths = [base * factor for factor in reversed(config["dim_mult"])]
    width = widths[0]
    convolution("post_quant_conv", config["z_dim"], config["z_dim"], 1, 1, 1)
    convolution("decoder.conv_in", width, config["z_dim"], 3, 3, 3)
    resnet("decoder.mid_block.resnets.0", width, width)
    shapes["decoder.mid_block.attentions.0.norm.gamma"] = [width, 1, 1]
    convolution("decoder.mid_block.attentions.0.to_qkv", 3 * width, width, 1, 1)
    convolution("decoder.mid_block.attentions.0.proj", width, width, 1, 1)
    resnet("decoder.mid_block.resnets.1", width, width)
    for block, outputs in enumerate(widths):
        for place in range(config["num_res_blocks"] + 1):
            resnet(f"decoder.up_blocks.{block}.resnets.{place}", outputs, width)
            width = outputs
        if block + 1 < len(widths):
            if config["temperal_downsample"][-1 - block]:
                convolution(f"decoder.up_blocks.{block}.upsamplers.0.time_conv", 2 * width, width, 3, 1, 1)
            convolution(f"decoder.up_blocks.{block}.upsamplers.0.resample.1", width // 2, width, 3, 3)
            width //= 2
    shapes["decoder.norm_out.gamma"] = [width, 1, 1, 1]
    convolution("decoder.conv_out", 3, width, 3, 3, 3)
    return shapes


def random_weights(config: Mapping[str, Any] = CONFIG) -> dict[str, Tensor]:
    """Return seeded weights, scaled so that activations stay near unit size."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in decoder_shapes(config).items():
        spread = math.sqrt(3 / math.prod(shape[1:])) if name.endswith("weight") else 0.2
        weights[name] = torch.empty(shape).uniform_(-spread, spread, generator=generator) + name.endswith("gamma")
    return weights
