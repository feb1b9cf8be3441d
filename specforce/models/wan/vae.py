"""Wan's VAE, a piece of a video at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.extras import VIDEO, need
from .repository import find_part, load_vae


class WanVae:
    """diffusers' AutoencoderKLWan. Its own calls start a new video each time, so this calls its encoder and decoder."""

    def __init__(self, base: Path, device: torch.device, dtype: torch.dtype) -> None:
        source = find_part(base, "vae")
        vae = _from_diffusers(source) if source.is_dir() else load_vae(source)
        self.vae = torch.nn.Module.to(vae, device)
        self.vae.post_quant_conv.to(dtype)  # the encoder stays in float32, as in Wan's code
        self.vae.decoder.to(dtype)
        self.device = device
        self.dtype = dtype
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=device)
        self.mean, self.std = statistics.view(2, -1, 1, 1, 1)
        self.channels = len(self.mean)
        self._empty_cache = [None for module in vae.modules() if isinstance(module, torch.nn.Conv3d)]

    @torch.no_grad()
    def decode(self, latents: Tensor, state: Any) -> tuple[Tensor, Any]:
        cache = list(state or self._empty_cache)
        unscaled = (latents * self.std + self.mean).to(self.dtype)
        pieces: list[Tensor] = []
        for frame in self.vae.post_quant_conv(unscaled).split(1, 2):
            is_first = not state and not pieces
            pieces.append(self.vae.decoder(frame, feat_cache=cache, feat_idx=[0], first_chunk=is_first))
        return torch.cat(pieces, 2).clamp(-1, 1), cache

    @torch.no_grad()
    def encode(self, pixels: Tensor, state: Any) -> tuple[Tensor, Any]:
        cache = list(state or self._empty_cache)
        lengths = [1] if state is None else []  # a video's first frame is a latent by itself
        lengths += [4] * ((pixels.shape[2] - len(lengths)) // 4)
        groups = pixels.split(lengths, 2)
        pieces = [self.vae.encoder(x.to(self.device, torch.float32), feat_cache=cache, feat_idx=[0]) for x in groups]
        means = self.vae.quant_conv(torch.cat(pieces, 2)).chunk(2, 1)[0]
        return (means - self.mean) / self.std, cache


def _from_diffusers(folder: Path) -> Any:
    autoencoder = need("diffusers", VIDEO).AutoencoderKLWan
    vae, loading_info = autoencoder.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(f"{folder} lacks {', '.join(missing[:4])}")
    if vae.config.get("patch_size"):
        raise ValueError(f"{folder} must be Wan 2.1's VAE; got one with patches, like Wan 2.2's")
    return vae
