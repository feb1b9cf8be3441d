"""The text encoder and the VAE, from a diffusers folder or from Wan's own repository."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.extras import VIDEO, need
from ...utils.files import check_tensors
from ..loading.hub import load_part
from ..loading.sources import Weights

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


def load_vae(base: Path) -> Any:
    """An AutoencoderKLWan. The latents' statistics are in Wan's code, not its file, and are that class's defaults."""
    if (file := find_part(base, "vae")).is_dir():
        vae = load_part(base, "vae", "diffusers", "AutoencoderKLWan")
        if vae.config.get("patch_size"):
            raise ValueError(f"{file} must be Wan 2.1's VAE; got one with patches, like Wan 2.2's")
        return vae
    diffusers = need("diffusers", VIDEO)
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    tensors = convert_wan_vae_to_diffusers(_read(file, torch.float32))
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan(base_dim=_shape(file, tensors, "encoder.conv_in.weight")[0])
    return _fill(vae, tensors, file)


def load_text_encoder(file: Path, dtype: torch.dtype) -> Any:
    """A UMT5EncoderModel, from its folder or from Wan's file, whose tensors give its sizes."""
    if file.is_dir():
        return load_part(file.parent, file.name, "transformers", "UMT5EncoderModel", dtype=dtype, **ATTENTION)
    transformers = need("transformers", VIDEO)
    tensors = _read(file, dtype)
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


def _read(file: Path, dtype: torch.dtype) -> dict[str, Tensor]:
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
