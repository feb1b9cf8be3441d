"""The decoder of Wan's VAE, a latent frame at a time: channels last, with one kernel between two convolutions."""

import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import OPS, Graphs
from ...ops.backends import kernels, pick_backend
from ...ops.checks import FLOATS
from ...utils.files import check_tensors
from ...utils.memory import usable_device
from .text import vae_source
from .vae import WanVae
from .vae_weights import CONFIG, check_latents, decoder_shapes, random_weights, read_decoder, uncovered

State = list[Any]  # each causal convolution's last input frames [B, C, 2, H, W], in diffusers' order
STAGE = re.compile(r".*(resnets|attentions|upsamplers)\.\d+")
HISTORY = 2  # frames
ALIGNED = 8  # channels, which tensor cores need of the last convolution too
# Doubling and then 3 taps is 2 taps on the small picture. For an even and an odd pixel, the old taps in each new one:
FOLDED_TAPS = (((1, 0, 0), (0, 1, 1)), ((1, 1, 0), (0, 0, 1)))
PathLike = str | os.PathLike[str]
Device = torch.device | str


class Sum(NamedTuple):
    """A convolution's result, whose bias and residual the next kernel adds."""

    x: Tensor  # [B, T, H, W, C]
    bias: Tensor
    residual: Tensor | None = None
    upsampled: bool = False  # see `ops.norm_silu`

    def empty(self, more_frames: int = 0) -> Tensor:
        B, T, H, W, C = self.x.shape
        picture = (2 * H - 2, 2 * W - 2, C // 4) if self.upsampled else (H, W, C)
        return self.x.new_empty((B, more_frames + T, *picture))


def prepared(
    tensors: dict[str, Tensor], config: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Convolutions in `dtype` and channels last, with all that can be folded into them. The rest stays in float32."""
    tensors = {name.removeprefix("decoder."): x.to(device) for name, x in tensors.items()}
    mean, std = torch.tensor([config["latents_mean"], config["latents_std"]], device=device)
    quantiser = tensors.pop("post_quant_conv.weight").flatten(1)
    weights = {"quantiser": quantiser * std, "quantiser.bias": tensors.pop("post_quant_conv.bias") + quantiser @ mean}
    tensors["conv_out.weight"] = F.pad(tensors["conv_out.weight"], (0, 0) * 4 + (0, ALIGNED - 3))
    taps = torch.tensor(FOLDED_TAPS, dtype=torch.float32, device=device)
    for name, x in tensors.items():
        if name.endswith("resample.1.weight"):
            x = torch.einsum("apy,bqx,ocyx->abocpq", *(part.double() for part in (taps, taps, x))).flatten(0, 2)
        if name.endswith("conv2.bias"):
            x = x + tensors.get(name.replace("conv2", "conv_shortcut"), 0)
        if name.endswith(".weight"):
            channels_last = x.movedim(1, -1).to(dtype, memory_format=torch.contiguous_format, copy=True)
            weights[name.removesuffix(".weight")] = channels_last.movedim(-1, 1)
        else:
            weights[name] = x.flatten().clone()
    return weights


class Layers:
    """The history and the graphs for videos of one shape. It decodes a latent frame at a time."""

    def __init__(self, weights: dict[str, Tensor], backend: str, videos: int, height: int, width: int) -> None:
        self.weights = weights
        self.backend = backend
        self.stages = list(dict.fromkeys(match[0] for match in map(STAGE.match, weights) if match))
        like = weights["conv_in"]
        self.shapes = {}
        for name, weight in weights.items():
            if weight.ndim == 5 and weight.shape[2] > 1:
                self.shapes[name] = torch.Size((videos, HISTORY, height, width, weight.shape[1]))
            elif name.endswith("resample.1"):
                height, width = 2 * height, 2 * width
        self.memory = like.new_empty(sum(shape.numel() for shape in self.shapes.values()))
        self.history = dict(zip(self.shapes, self._views(self.memory), strict=True))
        self.holds: Callable[[], Tensor | None] = lambda: None  # the first tensor of the state that `memory` equals

        stride = 2 ** sum(name.endswith("time_conv") for name in weights)
        has_graphs = like.is_cuda and backend == "triton" and not kernels().INTERPRETED
        self.graphs = Graphs(like.device, videos * stride * height * width) if has_graphs else None
        self.picture = height, width, 3

    def decode(self, latents: Tensor, state: State | None, dtype: torch.dtype) -> tuple[Tensor, Tensor, State]:
        is_first = not state
        self._take(state or [])
        self.holds = lambda: None
        pieces: list[Tensor] = []
        flags = []
        run = partial(self.graphs.run, "frame", self._frame) if self.graphs else self._frame
        for frame in latents.split(1, 1):
            pixels, is_number = run(frame, is_first and not pieces, dtype)
            pieces.append(pixels.view(len(latents), -1, *self.picture).clone())
            flags.append(is_number.clone())
        if state:
            state.clear()
        after = [x.movedim(4, 1) for x in self._views(self.memory.clone())]
        self.holds = weakref.ref(after[0])
        return torch.cat(pieces, 1), torch.cat(flags), after

    def _views(self, memory: Tensor) -> list[Tensor]:
        parts = memory.split([shape.numel() for shape in self.shapes.values()])
        return [part.view(shape) for part, shape in zip(parts, self.shapes.values(), strict=True)]

    def _take(self, state: State) -> None:
        """After a video's first frame, diffusers' state has one frame, or a word, where ours has zeros too."""
        if state and state[0] is self.holds():
            return
        self.memory.zero_()
        for history, frames in zip(self.history.values(), state, strict=False):
            if isinstance(frames, Tensor):
                own = history.movedim(4, 1)[:, :, -frames.shape[2] :]
                if own.shape != frames.shape:
                    raise ValueError(f"the state is of videos of another shape: it has {list(frames.shape)}")
                own.copy_(frames)

    def _frame(self, latent: Tensor, is_first: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weights = self.weights
        x = Sum(F.linear(latent, weights["quantiser"]).to(self.memory.dtype), weights["quantiser.bias"])
        x = self._causal("conv_in", x)
        for name in self.stages:
            if "resnets" in name:
                x = self._resnet(name, x)
            else:
                x = self._attention(name, x) if "attentions" in name else self._upsample(name, x, is_first)
        rgb, bias, _, _ = self._causal("conv_out", x, "norm_out")
        pixels = rgb.new_empty((*rgb.shape[:4], 3), dtype=dtype)
        OPS.clamp_pixels.default(rgb[..., :3], bias, pixels, self.backend)
        return pixels.view(1, -1, 3), ~rgb.isnan().any().view(1, 1, 1)

    def _write(self, x: Sum, out: Tensor, norm: str | None = None, total: Tensor | None = None) -> Tensor:
        gain = self.weights[f"{norm}.gamma"] if norm else None
        OPS.norm_silu.default(x.x, x.bias, x.residual, gain, total, out, x.upsampled, self.backend)
        return out

    def _causal(self, name: str, x: Sum, norm: str | None = None, total: Tensor | None = None) -> Sum:
        """Its input has room for its history in front, and cuDNN pads the sides."""
        weight = self.weights[name]
        frames = x.empty(HISTORY)
        frames[:, :HISTORY] = self.history[name]
        self._write(x, frames[:, HISTORY:], norm, total)
        self.history[name].copy_(frames[:, -HISTORY:])
        side = weight.shape[3] // 2
        y = F.conv3d(frames.movedim(4, 1), weight, padding=(0, side, side))
        return Sum(y.movedim(1, 4), self.weights[f"{name}.bias"])

    def _resnet(self, name: str, x: Sum) -> Sum:
        total = x.empty()
        x = self._causal(f"{name}.conv1", x, f"{name}.norm1", total)
        x = self._causal(f"{name}.conv2", x, f"{name}.norm2")
        shortcut = self.weights.get(f"{name}.conv_shortcut")
        return x._replace(residual=total if shortcut is None else F.linear(total, shortcut.flatten(1)))

    def _attention(self, name: str, x: Sum) -> Sum:
        """Of one head, within each frame."""
        weights = self.weights
        total = self._write(x, x.empty())
        rows = total.flatten(0, 1).flatten(1, 2)[:, None]
        normed = F.normalize(rows.float(), dim=3) * (weights[f"{name}.norm.gamma"] * rows.shape[3] ** 0.5)
        projection = weights[f"{name}.to_qkv"].flatten(1), weights[f"{name}.to_qkv.bias"].to(rows.dtype)
        q, k, v = F.linear(normed.to(rows.dtype), *projection).chunk(3, 3)
        y = F.linear(F.scaled_dot_product_attention(q, k, v), weights[f"{name}.proj"].flatten(1))
        return Sum(y.view_as(total), weights[f"{name}.proj.bias"], total)

    def _upsample(self, name: str, x: Sum, is_first: bool) -> Sum:
        """Each frame but a video's first may become two. The large picture is never made before its convolution."""
        if f"{name}.time_conv" in self.weights and not is_first:
            both, biases, _, _ = self._causal(f"{name}.time_conv", x)
            frames = x.empty(both.shape[1])
            for parity, half in enumerate(zip(both.chunk(2, 4), biases.chunk(2), strict=True)):
                self._write(Sum(*half), frames[:, parity::2])
        else:
            frames = self._write(x, x.empty())
        y = F.conv2d(frames.flatten(0, 1).movedim(3, 1), self.weights[f"{name}.resample.1"], padding=1)
        y = y.movedim(1, 3).unflatten(0, frames.shape[:2])
        return Sum(y, self.weights[f"{name}.resample.1.bias"], upsampled=True)


class WanDecoder:
    """A codec that gives what diffusers' `AutoencoderKLWan` does. Its class methods make one."""

    state_name = "WanVae"  # in a saved stream. Both have one form of state

    def __init__(
        self, config: Any, tensors: Any, device: Device, dtype: torch.dtype, backend: str, origin: object = "the VAE"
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
        cls, path: PathLike, device: Device = "cpu", dtype: torch.dtype = torch.float32, backend: str = "auto"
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
        cls, device: Device = "cpu", dtype: torch.dtype = torch.float32, backend: str = "auto", **sizes: Any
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
        check_latents(latents, self.channels)
        no_autocast = torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), no_autocast:
            layers = self._layers_for(len(latents), *latents.shape[3:])
            return layers.decode(latents.to(self.device, torch.float32).movedim(1, 4), state, dtype)
