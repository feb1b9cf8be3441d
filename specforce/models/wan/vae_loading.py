"""Loading Wan's VAE as diffusers' class, from its folder or from Wan's own file."""

from pathlib import Path
from typing import Any

import torch

from ...utils.checks import VIDEO, need
from ..loading.hub import load_part
from .parts import filled, read_tensors, shape_of


def load_vae(file: Path) -> Any:
    """Load an AutoencoderKLWan. The latents' statistics are not in Wan's file, so that class's defaults are used."""
    if file.is_dir():
        vae = load_part(file.parent, file.name, "diffusers", "AutoencoderKLWan")
        if vae.config.get("patch_size"):
            raise ValueError(f"{file} must be Wan 2.1's VAE; got one with patches, like Wan 2.2's")
        return vae
    diffusers = need("diffusers", VIDEO)
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    tensors = convert_wan_vae_to_diffusers(read_tensors(file, torch.float32))
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan(base_dim=shape_of(file, tensors, "encoder.conv_in.weight")[0])
    return filled(vae, tensors, file)
