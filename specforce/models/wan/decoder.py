"""The decoder of Wan's VAE on our kernels and cuDNN's convolutions, as a codec."""

import os
import threading
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...ops.backends import pick_backend
from ...ops.checks import FLOATS, check_shape
from ...utils.files import check_tensors
from ...utils.memory import usable_device
from .decoder_layers import Layers, State, prepared
from .text import vae_source
from .vae import WanVae
from .vae_weights import CONFIG, decoder_shapes, random_weights, read_decoder, uncovered


class WanDecoder:
    """A codec that gives what diffusers' `AutoencoderKLWan` does. Its class methods make one."""

    state_name = "WanVae"  # in a saved stream. Both have one form of state

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
        origin: object = "the VAE",
    ) -> None:
        if setting := uncovered(config):
            raise ValueError(f"{origin} has {setting}, which WanDecoder does not cover")
        if dtype not in FLOATS:
            raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype!r}")
        shapes = decoder_shapes(config)
        found = {name: list(x.shape) for name, x in tensors.items() if name.startswith(("decoder.", "post_quant"))}
        check_tensors(origin, found, shapes)
        self.device = torch.empty(0, device="meta" if str(device) == "meta" else usable_device(device)).device
        self.dtype = dtype
        self.backend = pick_backend(backend, self.device)
        self.channels = config["z_dim"]
        self._weights = prepared({name: tensors[name].detach().float() for name in shapes}, config, self.device, dtype)
        self._encoder: Callable[[], WanVae] | None = None
        self._lock = threading.Lock()
        self._layers_for = lru_cache(2)(partial(Layers, self._weights, self.backend))  # by the videos and their size

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
    ) -> "WanDecoder":
        """From a VAE's folder in diffusers' layout, from Wan's `Wan2.1_VAE.pth`, or from a folder that has either."""
        source = vae_source(Path(path).expanduser())
        decoder = cls(*read_decoder(source), device, dtype, backend, source)
        decoder._encoder = cache(partial(WanVae.load, source, decoder.device, dtype))
        return decoder

    @classmethod
    def from_diffusers(cls, vae: Any, dtype: torch.dtype | None = None, backend: str = "auto") -> "WanDecoder":
        """From a copy of an `AutoencoderKLWan`'s weights, on its device."""
        like = vae.post_quant_conv.weight
        return cls(CONFIG | dict(vae.config), vae.state_dict(), like.device, dtype or like.dtype, backend)

    @classmethod
    def random(
        cls, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, backend: str = "auto", **sizes: Any
    ) -> "WanDecoder":
        """For benchmarks. `sizes` are keywords of `AutoencoderKLWan`."""
        return cls(CONFIG | sizes, random_weights(CONFIG | sizes), device, dtype, backend)

    def decode(self, latents: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Float32 pixels [B, 3, T, 8H, 8W] in [-1, 1] from latents [B, C, F, H, W], and the state after them.

        `state` is what the call before returned, or None at a video's start. It is left unchanged.
        """
        pixels, _, state = self._decode(latents, state and list(state), torch.float32)
        return pixels.movedim(4, 1), state

    def decode_frames(self, latents: Tensor, state: State | None) -> tuple[Tensor, Tensor, State]:
        """The same as uint8 [B, T, H, W, 3], with whether all were numbers. To spare memory, it empties `state`."""
        return self._decode(latents, state, torch.uint8)

    def encode(self, pixels: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Through diffusers, in float32."""
        if self._encoder is None:
            raise ValueError("only a WanDecoder from `load` has an encoder")
        return self._encoder().encode(pixels, state)

    def _decode(self, latents: Tensor, state: State | None, dtype: torch.dtype) -> tuple[Tensor, Tensor, State]:
        check_shape({"C": self.channels}, "B C F H W", latents=latents)
        if not latents.numel():
            raise ValueError(f"latents must not be empty; got {list(latents.shape)}")
        no_autocast = torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), no_autocast:
            layers = self._layers_for(len(latents), *latents.shape[3:])
            return layers.decode(latents.to(self.device, torch.float32).movedim(1, 4), state, dtype)
