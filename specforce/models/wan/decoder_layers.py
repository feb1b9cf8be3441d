"""One latent frame through the decoder of Wan's VAE: channels last, with one kernel between two convolutions."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ...ops.winograd import HISTORY

STAGE = re.compile(r".*(resnets|attentions|upsamplers)\.\d+")


class Sum(NamedTuple):
    """A convolution's result, whose bias and residual the next kernel adds."""

    planes: list[Tensor]  # each [B, H, W, C]: the frames, or a Winograd convolution's products
    bias: Tensor
    residual: Tensor | None = None  # [B, T, H, W, C]
    upsampled: bool = False  # see `ops.norm_silu`
    is_winograd: bool = False

    @classmethod
    def of(cls, frames: Tensor, bias: Tensor, residual: Tensor | None = None, upsampled: bool = False) -> "Sum":
        return cls(list(frames.unbind(1)), bias, residual, upsampled)

    @property
    def frames(self) -> int:
        return len(self.planes) - HISTORY if self.is_winograd else len(self.planes)

    def empty(self, frames: int, by_frame: bool = False) -> Tensor:
        """Allocate [B, frames, H, W, C] at this result's size. With `by_frame`, each frame's batch is dense."""
        like = self.planes[0]
        B, H, W, C = like.shape
        picture = (2 * H - 2, 2 * W - 2, C // 4) if self.upsampled else (H, W, C)
        if by_frame:
            return like.new_empty((frames, B, *picture)).transpose(0, 1)
        return like.new_empty((B, frames, *picture))


class Layers:
    """The network on given buffers. `history` has each causal convolution's last input frames [B, 2, H, W, C]."""

    def __init__(self, weights: Mapping[str, Tensor], history: Mapping[str, Tensor], backend: str) -> None:
        self.weights = weights
        self.history = history
        self.backend = backend
        self.stages = list(dict.fromkeys(match[0] for match in map(STAGE.match, weights) if match))

    def __call__(self, latent: Tensor, is_first: bool) -> Tensor:
        """Decode a latent frame [B, 1, H, W, C] to the last convolution's blocks of pixels, without their bias.

        Each step's input is dropped as soon as it has been read, since one plane can be 77 MB.
        """
        weights = self.weights
        unscaled = F.linear(latent, weights["quantiser"]).to(weights["conv_in"].dtype)
        x = self._convolve("conv_in", self._input("conv_in", Sum.of(unscaled, weights["quantiser.bias"])))
        for name in self.stages:
            if "resnets" in name:
                total = x.empty(x.frames)
                planes = self._input(f"{name}.conv1", x, f"{name}.norm1", total)
                del x
                planes = self._input(f"{name}.conv2", self._convolve(f"{name}.conv1", planes), f"{name}.norm2")
                x = self._convolve(f"{name}.conv2", planes)._replace(residual=self._shortcut(name, total))
                del planes, total
            elif "attentions" in name:
                x = self._attention(name, x)
            else:
                x = self._upsample(name, x, is_first)

        frames = self._input("conv_out", x, "norm_out")
        last = weights["conv_out"]
        return ops.conv3d(frames, last, stride=(1, last.shape[3] - 2, last.shape[4] - 2))

    def _write(
        self,
        x: Sum,
        out: Tensor,
        norm: str | None = None,
        total: Tensor | None = None,
        history: Tensor | None = None,
        to_winograd: bool = False,
    ) -> Tensor:
        return ops.causal_norm_silu(
            x.planes,
            x.bias,
            self.weights[f"{norm}.gamma"] if norm else None,
            out,
            history=history,
            residual=x.residual,
            total=total,
            upsampled=x.upsampled,
            from_winograd=x.is_winograd,
            to_winograd=to_winograd,
            backend=self.backend,
        )

    def _input(self, name: str, x: Sum, norm: str | None = None, total: Tensor | None = None) -> Tensor:
        """Return what the causal convolution `name` reads: its history and the new frames, or their Winograd planes."""
        has_2d_filters = f"{name}.winograd" in self.weights
        out = x.empty(HISTORY + x.frames, by_frame=has_2d_filters)
        return self._write(x, out, norm, total, self.history[name], to_winograd=has_2d_filters and x.frames > 1)

    def _convolve(self, name: str, planes: Tensor) -> Sum:
        """Run a causal convolution on what `_input` returned. cuDNN pads the sides."""
        bias = self.weights[f"{name}.bias"]
        filters = self.weights.get(f"{name}.winograd")
        if filters is None:
            return Sum.of(ops.conv3d(planes, self.weights[name]), bias)
        if planes.shape[1] == HISTORY + 1:  # a video's first frame follows zeros, so only the newest tap counts
            return Sum([ops.conv2d(planes[:, -1], filters[-1])], bias)
        products = [ops.conv2d(plane, weight) for plane, weight in zip(planes.unbind(1), filters, strict=True)]
        return Sum(products, bias, is_winograd=True)

    def _shortcut(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights.get(f"{name}.conv_shortcut")
        return x if weight is None else F.linear(x, weight.flatten(1))

    def _attention(self, name: str, x: Sum) -> Sum:
        """Attend with one head, within each frame."""
        weights = self.weights
        total = self._write(x, x.empty(x.frames))
        rows = total.flatten(0, 1).flatten(1, 2)[:, None]
        normed = F.normalize(rows.float(), dim=3) * (weights[f"{name}.norm.gamma"] * rows.shape[3] ** 0.5)
        projection = weights[f"{name}.to_qkv"].flatten(1), weights[f"{name}.to_qkv.bias"].to(rows.dtype)
        qkv = F.linear(normed.to(rows.dtype), *projection)
        q, k, v = qkv.chunk(3, 3)
        y = F.linear(ops.frame_attention(q, k, v), weights[f"{name}.proj"].flatten(1))
        # Attention can turn an overflow of q or k into finite numbers. `overflow` is then NaN, and otherwise zero.
        overflow = 0 * qkv.sum(dtype=torch.float32)
        return Sum.of(y.view_as(total), weights[f"{name}.proj.bias"] + overflow, total)

    def _upsample(self, name: str, x: Sum, is_first: bool) -> Sum:
        """Upsample, doubling each frame but a video's first if the layer does.

        The large image is never materialised.
        """
        time_conv = f"{name}.time_conv"
        if time_conv in self.weights and not is_first:
            both = self._convolve(time_conv, self._input(time_conv, x))
            frames = x.empty(2 * x.frames)
            for parity, bias in enumerate(both.bias.chunk(2)):
                half = [plane.chunk(2, 3)[parity] for plane in both.planes]
                self._write(Sum(half, bias), frames[:, parity::2])
        else:
            frames = self._write(x, x.empty(x.frames))
        y = ops.conv2d(frames.flatten(0, 1), self.weights[f"{name}.resample.1"]).unflatten(0, frames.shape[:2])
        return Sum.of(y, self.weights[f"{name}.resample.1.bias"], upsampled=True)
