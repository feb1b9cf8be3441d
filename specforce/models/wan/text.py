"""Wan's text encoder, UMT5, through transformers."""

import html
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.extras import VIDEO, need
from ..offloading import OffloadedEncoder
from .repository import load_text_encoder


def clean_prompt(prompt: str) -> str:
    """Repair the text and collapse its white space, as Wan's training did."""
    return " ".join(html.unescape(html.unescape(need("ftfy", VIDEO).fix_text(prompt))).split())


def _load_tokenizer(folder: Path) -> Any:
    """tokenizer.json as it stands. transformers' T5 class rebuilds it with T5's id for unknown text, not umT5's."""
    transformers = need("transformers", VIDEO)
    file = folder / "tokenizer.json"
    if not file.is_file():  # a folder with SentencePiece's model alone
        return transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), pad_token="<pad>")


class TextEncoder(OffloadedEncoder):
    """From prompts to [B, L, text_dim], zero past each prompt's end."""

    def __init__(
        self, tokenizer: Path, weights: Path, device: torch.device, dtype: torch.dtype, limit: int, stays: bool
    ) -> None:
        self.tokenizer = _load_tokenizer(tokenizer)
        dtype = torch.float32 if dtype == torch.float16 else dtype  # T5 overflows float16
        super().__init__(load_text_encoder(weights, dtype), device, stays)
        self.limit = limit

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> Tensor:
        texts = [clean_prompt(prompt) for prompt in prompts]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.limit, return_tensors="pt")
        if tokens.input_ids.shape[1] == self.limit:
            warnings.warn(f"a prompt fills the model's {self.limit} tokens; any more are cut off", stacklevel=2)
        tokens = tokens.to(self.device)
        with self.visit():
            embeds = self.model.to(self.device)(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return embeds.masked_fill(tokens.attention_mask[..., None] == 0, 0)
