"""Wan's text encoder, UMT5, in diffusers' layout or in that of Wan's repository."""

import html
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.checks import VIDEO, need
from ..loading.hub import load_part
from ..offloading import OffloadedEncoder
from .parts import filled, read_tensors, shape_of

ATTENTION = {"attn_implementation": "eager"}  # with SDPA, each prompt length would need a new cuDNN plan
TO_TRANSFORMERS = {
    r"^token_embedding\.": "shared.",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks\.": "encoder.block.",
    r"\.norm1\.": ".layer.0.layer_norm.",
    r"\.attn\.": ".layer.0.SelfAttention.",
    r"\.pos_embedding\.embedding\.": ".layer.0.SelfAttention.relative_attention_bias.",
    r"\.norm2\.": ".layer.1.layer_norm.",
    r"\.ffn\.gate\.0\.": ".layer.1.DenseReluDense.wi_0.",
    r"\.ffn\.fc1\.": ".layer.1.DenseReluDense.wi_1.",
    r"\.ffn\.fc2\.": ".layer.1.DenseReluDense.wo.",
}


def load_text_encoder(file: Path, dtype: torch.dtype) -> Any:
    """Load a UMT5EncoderModel from its folder, or from Wan's file, whose tensors give its sizes."""
    if file.is_dir():
        return load_part(file.parent, file.name, "transformers", "UMT5EncoderModel", dtype=dtype, **ATTENTION)
    transformers = need("transformers", VIDEO)
    tensors = read_tensors(file, dtype)
    vocabulary, width = shape_of(file, tensors, "token_embedding.weight")
    buckets, heads = shape_of(file, tensors, "blocks.0.pos_embedding.embedding.weight")
    config = transformers.UMT5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=shape_of(file, tensors, "blocks.0.attn.q.weight")[0] // heads,
        d_ff=shape_of(file, tensors, "blocks.0.ffn.fc1.weight")[0],
        num_layers=sum(name.endswith(".attn.q.weight") for name in tensors),
        num_heads=heads,
        relative_attention_num_buckets=buckets,
        feed_forward_proj="gated-gelu",
        **ATTENTION,
    )
    with torch.device("meta"):
        model = transformers.UMT5EncoderModel(config)
    tensors = {_transformers_name(name): tensor for name, tensor in tensors.items()}
    filled(model, tensors | {"encoder.embed_tokens.weight": tensors["shared.weight"]}, file)
    model.encoder.embed_tokens.weight = model.shared.weight  # or a move to the GPU would make two copies
    return model


def _transformers_name(name: str) -> str:
    for pattern, replacement in TO_TRANSFORMERS.items():
        name = re.sub(pattern, replacement, name)
    return name


def clean_prompt(prompt: str) -> str:
    """Repair the text and collapse its white space, as Wan's training did."""
    return " ".join(html.unescape(html.unescape(need("ftfy", VIDEO).fix_text(prompt))).split())


def _load_tokenizer(folder: Path) -> Any:
    """Load tokenizer.json as it stands. transformers' T5 class would give it T5's unknown-token id, not umT5's."""
    transformers = need("transformers", VIDEO)
    file = folder / "tokenizer.json"
    if not file.is_file():  # a folder with SentencePiece's model alone
        return transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), pad_token="<pad>")


class TextEncoder(OffloadedEncoder):
    """Encodes prompts as [B, L, text_dim], with zeros past each prompt's end."""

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
        with self.running():
            embeds = self.model(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return embeds.masked_fill(tokens.attention_mask[..., None] == 0, 0)
