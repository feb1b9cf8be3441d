"""Finding and reading the parts of a base folder, in diffusers' layout or in that of Wan's repository."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ...utils.files import check_tensors
from ..loading.sources import Weights

# For each folder of diffusers' layout, its counterpart in Wan's repository.
PARTS = {"tokenizer": "google/umt5-xxl", "text_encoder": "models_t5_umt5-xxl-enc-bf16.pth", "vae": "Wan2.1_VAE.pth"}


def has_part(base: Path, name: str) -> bool:
    return (base / name).is_dir() or (base / PARTS[name]).exists()


def find_part(base: Path, name: str) -> Path:
    """Return the path of the tokenizer, text_encoder or vae in a base folder of either layout."""
    if not has_part(base, name):
        raise FileNotFoundError(f"base must have a folder {name}, or Wan's own {PARTS[name]}; {base} has neither")
    return base / (name if (base / name).is_dir() else PARTS[name])


def vae_source(path: Path) -> Path:
    """Return a VAE's folder or Wan's own VAE file, given either of them or a base folder."""
    is_base = path.is_dir() and (has_part(path, "vae") or not (path / "config.json").is_file())
    return find_part(path, "vae") if is_base else path


def read_tensors(file: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = Weights(file, ("state_dict",))
    return {weights.stored_name(name): weights.read(name).to(dtype, copy=True) for name in weights.shapes}


def shape_of(file: Path, tensors: dict[str, Tensor], name: str) -> torch.Size:
    if name not in tensors:
        raise ValueError(f"{file} is not the network that Wan publishes under this name: it lacks {name}")
    return tensors[name].shape


def filled(outline: nn.Module, tensors: dict[str, Tensor], file: Path) -> nn.Module:
    found = {name: list(tensor.shape) for name, tensor in tensors.items()}
    check_tensors(file, found, {name: list(tensor.shape) for name, tensor in outline.state_dict().items()})
    outline.load_state_dict(tensors, assign=True)
    return outline.eval()
