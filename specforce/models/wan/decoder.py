"""The decoder of Wan's VAE, a chunk at a time. A video that overflows float16 goes on in bfloat16."""

import os
import threading
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...ops.backends import pick_backend
from ...ops.checks import FLOATS, check_type
from ...utils.files import check_tensors
from ...utils.memory import usable_device
from .decoder_filters import prepare_weights
from .decoder_workspace import Decoded, DecoderWorkspace, State
from .parts import vae_source
from .vae import WanVae
from .vae_weights import CONFIG, check_latents, decoder_shapes, random_weights, read_decoder, uncovered

PathLike = str | os.PathLike[str]
Device = torch.device | str


class WanDecoder:
    """A codec that gives what diffusers' `AutoencoderKLWan` does. Its class methods make one.

    They take `winograd`, whether the convolutions use Winograd's form along time, which has a third fewer FLOPs. By
    default they do, except in bfloat16, which has no precision to spare.
    """

    state_name = "WanVae"  # in a saved stream. Both have one form of state

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        device: Device,
        dtype: torch.dtype,
        backend: str,
        winograd: bool | None = None,
        origin: object = "the VAE",
    ) -> None:
        if setting := uncovered(config):
            raise ValueError(f"{origin} has {setting}, which WanDecoder does not cover")
        if dtype not in FLOATS:
            raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype!r}")
        check_type("winograd", winograd, bool | None, "True, False or None")
        shapes = decoder_shapes(config)
        found = {name: list(x.shape) for name, x in tensors.items() if name.startswith(("decoder.", "post_quant"))}
        check_tensors(origin, found, shapes)
        self.device = torch.empty(0, device="meta" if str(device) == "meta" else usable_device(device)).device
        self.dtype = dtype
        self.backend = pick_backend(backend, self.device)
        self.winograd = dtype != torch.bfloat16 if winograd is None else winograd
        self.channels = config["z_dim"]
        self._encoder: Callable[[], WanVae] | None = None
        self._lock = threading.Lock()

        own = {name: tensors[name].detach().float() for name in shapes}
        weights = prepare_weights(own, config, self.device, dtype, self.winograd)
        self._workspace_for = lru_cache(2)(partial(DecoderWorkspace, config, weights, self.backend))
        self._in_bfloat16: Callable[[], WanDecoder] | None = None  # is made when a video first needs it
        if dtype == torch.float16 and self.device.type != "meta":
            on_host = {name: x.to("cpu", copy=True) for name, x in own.items()}
            self._in_bfloat16 = cache(partial(WanDecoder, config, on_host, self.device, torch.bfloat16, backend))

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: Device = "cpu",
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
        *,
        winograd: bool | None = None,
    ) -> "WanDecoder":
        """From a VAE's folder in diffusers' layout, from Wan's `Wan2.1_VAE.pth`, or from a folder that has either."""
        source = vae_source(Path(path).expanduser())
        decoder = cls(*read_decoder(source), device, dtype, backend, winograd, source)
        decoder._encoder = cache(partial(WanVae.load, source, decoder.device, dtype))
        return decoder

    @classmethod
    def from_diffusers(
        cls, vae: Any, dtype: torch.dtype | None = None, backend: str = "auto", *, winograd: bool | None = None
    ) -> "WanDecoder":
        """From a copy of an `AutoencoderKLWan`'s weights, on its device."""
        like = vae.post_quant_conv.weight
        return cls(CONFIG | dict(vae.config), vae.state_dict(), like.device, dtype or like.dtype, backend, winograd)

    @classmethod
    def random(
        cls,
        device: Device = "cpu",
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
        *,
        winograd: bool | None = None,
        **sizes: Any,
    ) -> "WanDecoder":
        """For benchmarks. `sizes` are keywords of `AutoencoderKLWan`."""
        return cls(CONFIG | sizes, random_weights(CONFIG | sizes), device, dtype, backend, winograd)

    def decode(self, latents: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Float32 pixels [B, 3, T, 8H, 8W] in [-1, 1] from latents [B, C, F, H, W], and the state after them.

        `state` is what the call before returned, or None at a video's start. It is left unchanged. In float16, the
        call waits for the GPU, to see whether the chunk has overflowed.
        """
        decoder = self._decoder_of(state)
        decoded = decoder._launch(latents, state, torch.float32)
        if decoder._in_bfloat16 is not None and not decoded.is_finite.all() and latents.isfinite().all():
            del decoded
            decoder._workspace_for.cache_clear()  # so that the second try needs no more memory than the first
            decoded = decoder._in_bfloat16()._launch(latents, state, torch.float32)
        return decoded.pixels.movedim(4, 1), decoded.state()

    def launch_frames(self, latents: Tensor, state: State | None) -> Decoded:
        """Launch the decoding into uint8 frames, and wait for nothing. If they prove not finite, call `decode`."""
        return self._decoder_of(state)._launch(latents, state, torch.uint8)

    def encode(self, pixels: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Through diffusers, in float32."""
        if self._encoder is None:
            raise ValueError("only a WanDecoder from `load` has an encoder")
        return self._encoder().encode(pixels, state)

    def _decoder_of(self, state: State | None) -> "WanDecoder":
        """A video whose state is in bfloat16 stays in it."""
        if self._in_bfloat16 is not None and state and state[0].dtype == torch.bfloat16:
            return self._in_bfloat16()
        return self

    def _launch(self, latents: Tensor, state: State | None, dtype: torch.dtype) -> Decoded:
        check_latents(latents, self.channels)
        B, _, _, H, W = latents.shape
        no_autocast = torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), no_autocast:
            workspace = self._workspace_for((B, H, W))
            return workspace.decode(latents.to(self.device, torch.float32).movedim(1, 4), state, dtype)
