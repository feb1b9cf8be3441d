"""Wan's text encoder, UMT5, and the parts of a base folder, in diffusers' layout or in that of Wan's repository."""

import html
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.checks import VIDEO, need
from ...utils.files import check_tensors
from ..loading.hub import load_part
from ..loading.sources import Weights
from ..offloading import OffloadedEncoder

# What stands in place of each folder of diffusers' layout.
PARTS = {"tokenizer": "google/umt5-xxl", "text_encoder": "models_t5_umt5-xxl-enc-bf16.pth", "vae": "Wan2.1_VAE.pth"}
ATTENTION = {"attn_implementation": "eager"}  # with SDPA, cuDNN would make a plan for each length of prompt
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


def has_part(base: Path, name: str) -> bool:
    return (base / name).is_dir() or (base / PARTS[name]).exists()


def find_part(base: Path, name: str) -> Path:
    """The tokenizer, text_encoder or vae of a base folder in either layout."""
    if not has_part(base, name):
        raise FileNotFoundError(f"base must have a folder {name}, or Wan's own {PARTS[name]}; {base} has neither")
    return base / (name if (base / name).is_dir() else PARTS[name])


def vae_source(path: Path) -> Path:
    """A VAE's folder or Wan's own file, given either or a base."""
    is_base = path.is_dir() and (has_part(path, "vae") or not (path / "config.json").is_file())
    return find_part(path, "vae") if is_base else path


def load_vae(file: Path) -> Any:
    """An AutoencoderKLWan. The latents' statistics are in Wan's code, not its file, and are that class's defaults."""
    if file.is_dir():
        vae = load_part(file.parent, file.name, "diffusers", "AutoencoderKLWan")
        if vae.config.get("patch_size"):
            raise ValueError(f"{file} must be Wan 2.1's VAE; got one with patches, like Wan 2.2's")
        return vae
    diffusers = need("diffusers", VIDEO)
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    tensors = convert_wan_vae_to_diffusers(read_tensors(file, torch.float32))
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan(base_dim=_shape(file, tensors, "encoder.conv_in.weight")[0])
    return _fill(vae, tensors, file)


def load_text_encoder(file: Path, dtype: torch.dtype) -> Any:
    """A UMT5EncoderModel, from its folder or from Wan's file, whose tensors give its sizes."""
    if file.is_dir():
        return load_part(file.parent, file.name, "transformers", "UMT5EncoderModel", dtype=dtype, **ATTENTION)
    transformers = need("transformers", VIDEO)
    tensors = read_tensors(file, dtype)
    vocabulary, width = _shape(file, tensors, "token_embedding.weight")
    buckets, heads = _shape(file, tensors, "blocks.0.pos_embedding.embedding.weight")
    config = transformers.UMT5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=_shape(file, tensors, "blocks.0.attn.q.weight")[0] // heads,
        d_ff=_shape(file, tensors, "blocks.0.ffn.fc1.weight")[0],
        num_layers=sum(name.endswith(".attn.q.weight") for name in tensors),
        num_heads=heads,
        relative_attention_num_buckets=buckets,
        feed_forward_proj="gated-gelu",
        **ATTENTION,
    )
    with torch.device("meta"):
        model = transformers.UMT5EncoderModel(config)
    tensors = {_transformers_name(name): tensor for name, tensor in tensors.items()}
    _fill(model, tensors | {"encoder.embed_tokens.weight": tensors["shared.weight"]}, file)
    model.encoder.embed_tokens.weight = model.shared.weight  # or a move to the GPU would make two copies
    return model


def _transformers_name(name: str) -> str:
    for pattern, replacement in TO_TRANSFORMERS.items():
        name = re.sub(pattern, replacement, name)
    return name


def read_tensors(file: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = Weights(file, ("state_dict",))
    return {weights.stored_name(name): weights.read(name).to(dtype, copy=True) for name in weights.shapes}


def _shape(file: Path, tensors: dict[str, Tensor], name: str) -> torch.Size:
    if name not in tensors:
        raise ValueError(f"{file} is not the network that Wan publishes under this name: it lacks {name}")
    return tensors[name].shape


def _fill(outline: nn.Module, tensors: dict[str, Tensor], file: Path) -> nn.Module:
    found = {name: list(tensor.shape) for name, tensor in tensors.items()}
    check_tensors(file, found, {name: list(tensor.shape) for name, tensor in outline.state_dict().items()})
    outline.load_state_dict(tensors, assign=True)
    return outline.eval()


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
