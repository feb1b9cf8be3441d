"""Wan's VAE through diffusers, a piece of a video at a time: for encoding, and for VAEs that `WanDecoder` lacks."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.description import sample_digest
from .parts import vae_source
from .vae_loading import load_vae


class WanVae:
    """Wraps diffusers' AutoencoderKLWan.

    Its own methods start a new video each time, so this calls its parts directly.
    """

    def __init__(self, vae: Any, device: torch.device, dtype: torch.dtype) -> None:
        decoder = {name: x for name, x in vae.state_dict().items() if name.startswith(("decoder.", "post_quant"))}
        self.fingerprint = sample_digest(decoder)  # identifies the weights in a saved stream, as `WanDecoder`'s does
        self.vae = torch.nn.Module.to(vae, device)
        self.vae.post_quant_conv.to(dtype)  # the encoder stays in float32, as in Wan's code
        self.vae.decoder.to(dtype)
        self.device = device
        self.dtype = dtype
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=device)
        self.mean, self.std = statistics.view(2, -1, 1, 1, 1)
        self.channels = len(self.mean)
        self._empty_cache = [None for module in vae.modules() if isinstance(module, torch.nn.Conv3d)]

    @classmethod
    def load(cls, path: Path, device: torch.device, dtype: torch.dtype) -> "WanVae":
        return cls(load_vae(vae_source(path)), device, dtype)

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
