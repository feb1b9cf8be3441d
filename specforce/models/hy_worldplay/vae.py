"""HunyuanVideo 1.5's VAE, which HY-WorldPlay uses.

diffusers' class decodes only whole videos. Its decoder is causal, so this runs its layers a latent frame at a time.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..loading.hub import load_part

History = dict[nn.Module, Tensor]  # what each layer keeps of the frames so far


class HunyuanVae:
    def __init__(self, base: Path, device: torch.device, dtype: torch.dtype) -> None:
        vae = load_part(base, "vae", "diffusers", "AutoencoderKLHunyuanVideo15")
        self.vae = nn.Module.to(vae, device)
        self.vae.decoder.to(dtype)  # the encoder sees one image, and stays in float32
        self.device = device
        self.dtype = dtype
        self.channels: int = vae.config.latent_channels
        self.scale: float = vae.config.scaling_factor

    @torch.no_grad()
    def decode(self, latents: Tensor, state: History | None) -> tuple[Tensor, History]:
        history = dict(state or {})
        frames = (latents / self.scale).to(self.dtype).split(1, 2)
        pieces = [_decode_frame(self.vae.decoder, frame, history) for frame in frames]
        return torch.cat(pieces, 2).clamp(-1, 1), history

    @torch.no_grad()
    def encode(self, pixels: Tensor, state: Any) -> tuple[Tensor, Any]:
        """A whole video in one call."""
        if state is not None:
            raise ValueError("HunyuanVideo's VAE encodes a video in one call; got the state of an earlier one")
        means = self.vae.encoder(pixels.to(self.device, torch.float32)).chunk(2, 1)[0]
        return means * self.scale, "encoded"


def _decode_frame(decoder: Any, latent: Tensor, history: History) -> Tensor:
    is_first = not history
    x = _convolve(decoder.conv_in, latent, history) + latent.repeat_interleave(decoder.repeat, 1)
    first, *others = decoder.mid_block.resnets
    x = _resnet(first, x, history)
    for attention, resnet in zip(decoder.mid_block.attentions, others, strict=True):
        x = _resnet(resnet, _attend(attention, x, history), history)
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            x = _resnet(resnet, x, history)
        for upsampler in block.upsamplers or ():
            x = _upsample(upsampler, x, history, is_first)
    return _convolve(decoder.conv_out, F.silu(decoder.norm_out(x)), history)


def _convolve(layer: Any, x: Tensor, history: History) -> Tensor:
    """The frames before x take the place of padding in time. Before a video's start, its first frame is repeated."""
    *sides, reach, _ = layer.time_causal_padding
    before = history[layer] if layer in history else x[:, :, :1].expand(-1, -1, reach, -1, -1)
    x = torch.cat([before, x], 2)
    history[layer] = x[:, :, x.shape[2] - reach :].clone()
    return layer.conv(F.pad(x, (*sides, 0, 0), mode=layer.pad_mode))


def _resnet(block: Any, x: Tensor, history: History) -> Tensor:
    y = _convolve(block.conv1, F.silu(block.norm1(x)), history)
    y = _convolve(block.conv2, F.silu(block.norm2(y)), history)
    return y + (x if block.conv_shortcut is None else block.conv_shortcut(x))


def _attend(block: Any, x: Tensor, history: History) -> Tensor:
    """One frame sees itself and all before it, so this history grows with the video."""
    normed = block.norm(x)
    q, k, v = (layer(normed).flatten(2).mT[:, None].contiguous() for layer in (block.to_q, block.to_k, block.to_v))
    seen = torch.stack([k, v])
    history[block] = seen = torch.cat([history[block], seen], 3) if block in history else seen
    attended = F.scaled_dot_product_attention(q, *seen)
    return x + block.proj_out(attended[:, 0].mT.reshape(x.shape))


def _upsample(layer: Any, x: Tensor, history: History, is_first: bool) -> Tensor:
    """Channels become rows, columns and perhaps frames. A video's first frame stays one frame."""
    y = _convolve(layer.conv, x, history)
    if not layer.add_temporal_upsample:
        return _unfold(y + x.repeat_interleave(layer.repeats, 1), 1)
    if is_first:
        return _unfold(y, 1).chunk(2, 1)[0] + _unfold(x, 1).repeat_interleave(layer.repeats // 2, 1)
    return _unfold(y, 2) + _unfold(x, 2).repeat_interleave(layer.repeats, 1)


def _unfold(x: Tensor, stride: int) -> Tensor:
    """From [B, stride * 4 * C, T, H, W] to [B, C, stride * T, 2H, 2W]."""
    B, _, T, H, W = x.shape
    parts = x.unflatten(1, (stride, 2, 2, -1))
    return parts.permute(0, 4, 5, 1, 6, 2, 7, 3).reshape(B, -1, stride * T, 2 * H, 2 * W)
