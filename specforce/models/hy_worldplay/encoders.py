"""HY-WorldPlay's encoders of the prompt and the image, through diffusers' pipeline for HunyuanVideo 1.5."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...utils.extras import VIDEO, need
from ..loading.hub import find_folder, load_part
from ..offloading import OffloadedEncoder
from .scene import join_prompt

TEXT_PARTS = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
IMAGE_PARTS = ("feature_extractor", "image_encoder")


def _their_pipeline(**parts: Any) -> Any:
    absent = dict.fromkeys((*TEXT_PARTS, *IMAGE_PARTS, "transformer", "scheduler", "guider"))
    pipeline = need("diffusers", VIDEO).HunyuanVideo15ImageToVideoPipeline
    with torch.device("meta"):
        outline = need("diffusers", VIDEO).AutoencoderKLHunyuanVideo15()  # it reads the VAE's sizes, and no more
    return pipeline(**absent | parts, vae=outline)


class HunyuanTextEncoder(OffloadedEncoder):
    """Qwen2.5-VL on the prompt, and ByT5 on its parts in double quotes. It gives what `join_prompt` does."""

    def __init__(self, base: Path, device: torch.device, dtype: torch.dtype, stays: bool) -> None:
        tokenizer = need("transformers", VIDEO).AutoTokenizer.from_pretrained
        self.theirs = _their_pipeline(
            tokenizer=tokenizer(find_folder(base, "tokenizer")),
            tokenizer_2=tokenizer(find_folder(base, "tokenizer_2")),
            text_encoder=load_part(base, "text_encoder", "transformers", "Qwen2_5_VLTextModel", dtype=dtype),
            text_encoder_2=load_part(base, "text_encoder_2", "transformers", "T5EncoderModel", dtype=torch.float32),
        )
        super().__init__(nn.ModuleList([self.theirs.text_encoder, self.theirs.text_encoder_2]), device, stays)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> Tensor:
        with self.visit():
            self.model.to(self.device)
            encoded = self.theirs.encode_prompt(list(prompts), self.device, batch_size=len(prompts))
        text, text_mask, glyphs, glyph_mask = encoded
        for what, mask in (("a prompt fills", text_mask), ("a prompt's quoted parts fill", glyph_mask)):
            if mask.all(1).any():
                warnings.warn(f"{what} the model's {mask.shape[1]} tokens; any more are cut off", stacklevel=2)
        prompt = join_prompt(text, text_mask, glyphs, glyph_mask)
        used = prompt.any(2).any(0).nonzero()
        return prompt[:, : int(used.max()) + 1].clone()


class HunyuanImageEncoder:
    """SigLIP, from an image, uint8 [H, W, 3], to its rows [1, V, vision_dim]."""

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
        """As in training, it sees the image cropped to the nearest standard shape, whatever the video's size."""
        theirs = self.theirs
        size = theirs.video_processor.calculate_default_height_width(*image.shape[:2], theirs.target_size)
        return theirs.encode_image(covering(image, size).numpy(), 1, self.device, self.dtype)


def covering(frame: Tensor, size: tuple[int, int]) -> Tensor:
    """HunyuanVideo's way: scale uint8 [H, W, 3] with Lanczos until it covers the size, and crop its centre."""
    from PIL import Image

    image = Image.fromarray(frame.numpy())
    height, width = size
    scale = max(height / image.height, width / image.width)
    scaled = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
    left = (scaled.width - width) / 2
    top = (scaled.height - height) / 2
    box = round(left), round(top), round(left) + width, round(top) + height
    return torch.from_numpy(np.array(scaled.crop(box)))
