"""Wan's text encoder, UMT5, through transformers."""

import html
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..extras import VIDEO, need


def clean_prompt(prompt: str) -> str:
    """As Wan's training did."""
    return " ".join(html.unescape(html.unescape(need("ftfy", VIDEO).fix_text(prompt))).split())


class TextEncoder:
    """From prompts to [B, L, text_dim], zero past each prompt's end. Unless it `stays`, it rests in host memory."""

    def __init__(self, base: Path, device: torch.device, dtype: torch.dtype, limit: int, stays: bool) -> None:
        transformers = need("transformers", VIDEO)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base / "tokenizer")
        dtype = torch.float32 if dtype == torch.float16 else dtype  # T5 overflows float16
        self.model, found = transformers.UMT5EncoderModel.from_pretrained(
            base / "text_encoder", dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        if missing := sorted(found["missing_keys"]):  # it would leave them random
            raise ValueError(f"{base / 'text_encoder'} lacks {', '.join(missing[:4])}")
        self.device, self.limit, self.stays = device, limit, stays

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> Tensor:
        texts = [clean_prompt(prompt) for prompt in prompts]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.limit, return_tensors="pt")
        if tokens.input_ids.shape[1] == self.limit:
            warnings.warn(f"a prompt fills the model's {self.limit} tokens; any more are cut off", stacklevel=2)
        tokens = tokens.to(self.device)
        try:
            rows = self.model.to(self.device)(tokens.input_ids, tokens.attention_mask).last_hidden_state
        finally:
            if not self.stays and self.device.type == "cuda":
                self.model.to("cpu")
                torch.cuda.empty_cache()
        return rows.masked_fill(tokens.attention_mask[..., None] == 0, 0)
