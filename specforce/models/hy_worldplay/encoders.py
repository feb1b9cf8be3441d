"""HunyuanVideo 1.5's encoders of the prompt and the image, and its VAE, through diffusers.

diffusers' VAE decodes only whole videos. Its decoder is causal, so its layers are run here one latent frame at a time.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.checks import VIDEO, need
from ..loading.hub import find_folder, load_part
from ..offloading import OffloadedEncoder
from .scene import join_prompt

TEXT_PARTS = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
IMAGE_PARTS = ("feature_extractor", "image_encoder")
History = dict[nn.Module, Tensor]  # what each layer keeps of the frames so far


def _their_pipeline(**parts: Any) -> Any:
    absent = dict.fromkeys((*TEXT_PARTS, *IMAGE_PARTS, "transformer", "scheduler", "guider"))
    pipeline = need("diffusers", VIDEO).HunyuanVideo15ImageToVideoPipeline
    with torch.device("meta"):
        outline = need("diffusers", VIDEO).AutoencoderKLHunyuanVideo15()  # the pipeline reads only the VAE's sizes
    return pipeline(**absent | parts, vae=outline)


class HunyuanTextEncoder(OffloadedEncoder):
    """Runs Qwen2.5-VL on the prompt and ByT5 on its parts in double quotes, and joins them with `join_prompt`."""

    def __init__(self, base: Path, device: torch.device, dtype: torch.dtype, stays: bool) -> None:
        tokenizer = need("transformers", VIDEO).AutoTokenizer.from_pretrained
        self.theirs = _their_pipeline(
            tokenizer=tokenizer(find_folder(base, "tokenizer")),
            tokenizer_2=tokenizer(find_folder(base, "tokenizer_2")),
            text_encoder=load_part(base, "text_encoder", "transformers", "Qwen2_5_VLTextModel", dtype=dtype),
            text_encoder_2=load_part(base, "text_encoder_2", "transformers", "T5EncoderModel", dtype=torch.float32),
        )
        both = nn.ModuleDict({"text": self.theirs.text_encoder, "glyphs": self.theirs.text_encoder_2})
        super().__init__(both, device, stays)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> Tensor:
        with self.running():
            encoded = self.theirs.encode_prompt(list(prompts), self.device, batch_size=len(prompts))
        text, text_mask, glyphs, glyph_mask = encoded
        for what, mask in (("a prompt fills", text_mask), ("a prompt's quoted parts fill", glyph_mask)):
            if mask.all(1).any():
                warnings.warn(f"{what} the model's {mask.shape[1]} tokens; any more are cut off", stacklevel=2)
        prompt = join_prompt(text, text_mask, glyphs, glyph_mask)
        used = prompt.any(2).any(0).nonzero()
        return prompt[:, : int(used.max()) + 1].clone()


class HunyuanImageEncoder:
    """Runs SigLIP on an image, uint8 [H, W, 3], to give its embeddings [1, V, vision_dim]."""

    def __init__(self, base: Path, device: torch.device, dtype: torch.dtype) -> None:
        processor = need("transformers", VIDEO).SiglipImageProcessor
        self.device = device
        self.dtype = dtype
        self.theirs = _their_pipeline(
            feature_extractor=processor.from_pretrained(find_folder(base, "feature_extractor")),
            image_encoder=load_part(base, "image_encoder", "transformers", "SiglipVisionModel", dtype=dtype).to(device),
        )

    @torch.no_grad()
    def __call__(self, image: Tensor) -> Tensor:
        """Encode the image. As in training, it is cropped to the nearest standard shape, whatever the video's size."""
        theirs = self.theirs
        size = theirs.video_processor.calculate_default_height_width(*image.shape[:2], theirs.target_size)
        return theirs.encode_image(covering(image, size).numpy(), 1, self.device, self.dtype)


def covering(frame: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize uint8 [H, W, 3] as HunyuanVideo does: scale with Lanczos until it covers `size`, and crop the centre."""
    from PIL import Image

    image = Image.fromarray(frame.numpy())
    height, width = size
    scale = max(height / image.height, width / image.width)
    scaled = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
    left = (scaled.width - width) / 2
    top = (scaled.height - height) / 2
    box = round(left), round(top), round(left) + width, round(top) + height
    return torch.from_numpy(np.array(scaled.crop(box)))


class HunyuanVae:
    """HunyuanVideo 1.5's VAE as a `Codec`, decoding one latent frame at a time."""

    def __init__(self, base: Path, device: torch.device, dtype: torch.dtype) -> None:
        vae = load_part(base, "vae", "diffusers", "AutoencoderKLHunyuanVideo15")
        self.vae = nn.Module.to(vae, device)
        self.vae.decoder.to(dtype)  # the encoder sees one image, and stays in float32
        if device.type == "cuda":  # or torch 2.9 bypasses cuDNN, with an 11 GB temporary (pytorch/pytorch#166643)
            nn.utils.convert_conv3d_weight_memory_format(self.vae.decoder, torch.channels_last_3d)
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
        """Encode a whole video in one call."""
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
    """Run a causal convolution, with earlier frames as its padding in time. At a video's start, frame 0 is repeated."""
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
    """Attend from one frame to itself and all earlier frames. This layer's history therefore grows with the video."""
    normed = block.norm(x)
    q, k, v = (layer(normed).flatten(2).mT[:, None].contiguous() for layer in (block.to_q, block.to_k, block.to_v))
    seen = torch.stack([k, v])
    history[block] = seen = torch.cat([history[block], seen], 3) if block in history else seen
    attended = F.scaled_dot_product_attention(q, *seen)
    return x + block.proj_out(attended[:, 0].mT.reshape(x.shape))


def _upsample(layer: Any, x: Tensor, history: History, is_first: bool) -> Tensor:
    """Upsample by turning channels into rows, columns and perhaps frames. A video's first frame stays one frame."""
    y = _convolve(layer.conv, x, history)
    if not layer.add_temporal_upsample:
        return _unfold(y + x.repeat_interleave(layer.repeats, 1), 1)
    if is_first:
        return _unfold(y, 1).chunk(2, 1)[0] + _unfold(x, 1).repeat_interleave(layer.repeats // 2, 1)
    return _unfold(y, 2) + _unfold(x, 2).repeat_interleave(layer.repeats, 1)


def _unfold(x: Tensor, stride: int) -> Tensor:
    """Rearrange [B, stride * 4 * C, T, H, W] into [B, C, stride * T, 2H, 2W]."""
    B, _, T, H, W = x.shape
    parts = x.unflatten(1, (stride, 2, 2, -1))
    return parts.permute(0, 4, 5, 1, 6, 2, 7, 3).reshape(B, -1, stride * T, 2 * H, 2 * W)
