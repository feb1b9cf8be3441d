"""The decoder of Wan's VAE, a chunk at a time. A video that overflows float16 goes on in bfloat16."""

import os
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...ops.backends import pick_backend
from ...ops.checks import FLOATS, check_type
from ...utils.description import sample_digest
from ...utils.files import check_tensors
from ...utils.memory import usable_device
from .decoder_filters import prepare_weights
from .decoder_workspace import Decoded, DecoderWorkspace, State
from .parts import vae_source
from .vae import WanVae
from .vae_weights import CONFIG, check_latents, decoder_shapes, random_weights, read_decoder, uncovered

PathLike = str | os.PathLike[str]
Device = torch.device | str
MAX_WORKSPACES = 2  # each takes gigabytes at full size


class WanDecoder:
    """A codec that gives the same result as diffusers' `AutoencoderKLWan`. Make one with `load` or `from_diffusers`.

    The constructors take `winograd`: whether the convolutions use Winograd's form along time, which has a third fewer
    FLOPs. By default they do, except in bfloat16, which has no precision to spare.
    """

    state_name = "WanVae"  # its name in a saved stream, shared with `WanVae`, whose state has the same form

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
        self.fingerprint = sample_digest(own)  # identifies the weights in a saved stream
        self._new_workspace = partial(DecoderWorkspace, config, weights, self.backend)
        self._workspaces: dict[tuple[int, int, int], DecoderWorkspace] = {}  # by shape, the latest used last
        self._in_bfloat16: Callable[[], WanDecoder] | None = None  # made when a video first needs it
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
        """Load a VAE's folder in diffusers' layout, Wan's `Wan2.1_VAE.pth`, or a folder that has either."""
        source = vae_source(Path(path).expanduser())
        decoder = cls(*read_decoder(source), device, dtype, backend, winograd, source)
        decoder._encoder = cache(partial(WanVae.load, source, decoder.device, dtype))
        return decoder

    @classmethod
    def from_diffusers(
        cls, vae: Any, dtype: torch.dtype | None = None, backend: str = "auto", *, winograd: bool | None = None
    ) -> "WanDecoder":
        """Build a decoder from a copy of an `AutoencoderKLWan`'s weights, on its device."""
        tensors = {name.replace("_orig_mod.", ""): x for name, x in vae.state_dict().items()}  # torch.compile's wrapper
        if _is_offloaded(vae):
            raise ValueError(
                "the VAE's weights are offloaded: call from_diffusers before offloading, or WanDecoder.load"
            )
        like = tensors["post_quant_conv.weight"]
        return cls(CONFIG | dict(vae.config), tensors, like.device, dtype or like.dtype, backend, winograd)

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
        """Build a decoder with random weights, for benchmarks. `sizes` are keywords of `AutoencoderKLWan`."""
        return cls(CONFIG | sizes, random_weights(CONFIG | sizes), device, dtype, backend, winograd)

    def decode(self, latents: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Decode latents [B, C, F, H, W]. Return float32 pixels [B, 3, T, 8H, 8W] in [-1, 1], and the next state.

        The latents are normalised, as a generator gives them. diffusers' `decode` takes them only after they have
        been multiplied by `latents_std` and moved by `latents_mean`.

        `state` is what the call before returned, or None at a video's start. It is left unchanged. In float16, the
        call waits for the GPU, to see whether the chunk has overflowed.
        """
        decoder = self._decoder_of(state)
        decoded = decoder._launch(latents, state, torch.float32)
        if decoder._in_bfloat16 is not None and not decoded.is_finite.all() and latents.isfinite().all():
            del decoded
            decoder._workspaces.clear()  # so that the second try needs no more memory than the first
            decoded = decoder._in_bfloat16()._launch(latents, state, torch.float32)
        return decoded.pixels.movedim(4, 1), decoded.state()

    def launch_frames(self, latents: Tensor, state: State | None) -> Decoded:
        """Launch the decoding into uint8 frames, and wait for nothing. If they prove not finite, call `decode`.

        `state` must be as it was returned.
        """
        return self._decoder_of(state)._launch(latents, state, torch.uint8, is_unedited=True)

    def encode(self, pixels: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Encode pixels with diffusers' VAE, in float32. Return the latents, and the state for the next call."""
        if self._encoder is None:
            raise ValueError("only a WanDecoder from `load` has an encoder")
        return self._encoder().encode(pixels, state)

    def _decoder_of(self, state: State | None) -> "WanDecoder":
        """Return the decoder for this state: a video that has moved to bfloat16 stays in it."""
        if self._in_bfloat16 is not None and state and state[0].dtype == torch.bfloat16:
            return self._in_bfloat16()
        return self

    def _launch(self, latents: Tensor, state: State | None, dtype: torch.dtype, is_unedited: bool = False) -> Decoded:
        check_latents(latents, self.channels)
        B, _, _, H, W = latents.shape
        no_autocast = torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), no_autocast:
            workspace = self._workspace_for((B, H, W), is_new_video=not state)
            return workspace.decode(latents.to(self.device, torch.float32).movedim(1, 4), state, dtype, is_unedited)

    def _workspace_for(self, shape: tuple[int, int, int], is_new_video: bool) -> DecoderWorkspace:
        """Return the workspace for a shape.

        Only a new video evicts one, or three live shapes would recapture every chunk.
        """
        is_kept = shape in self._workspaces
        if not is_kept and len(self._workspaces) == MAX_WORKSPACES:
            if not is_new_video:
                return self._new_workspace(shape, graphs=False)
            del self._workspaces[next(iter(self._workspaces))]
        self._workspaces[shape] = self._workspaces.pop(shape) if is_kept else self._new_workspace(shape)
        return self._workspaces[shape]


def _is_offloaded(vae: Any) -> bool:
    """Whether accelerate's or diffusers' hooks hold its weights. Its parameters are then placeholders."""
    for module in vae.modules():
        if hasattr(module, "_hf_hook") and any(weight.is_meta for weight in module.parameters()):
            return True
        if hasattr(module, "_diffusers_hook") and module._diffusers_hook.get_hook("group_offloading"):
            return True
    return False
