"""Loading a Wan folder."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from ..files import open_tensors, read_json
from ..ops.checks import FLOATS
from .config import WanConfig
from .names import checkpoint_views
from .wan import Wan, allocate, outline

WEIGHTS = "diffusion_pytorch_model.safetensors"
TEXT_WEIGHT = "text_embedding.0.weight"


def load_model(
    path: str | os.PathLike[str], *, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Wan:
    """Load a Wan folder: `config.json` beside `diffusion_pytorch_model.safetensors`, or beside its shards and index.

    A tensor that is missing, left over or of the wrong shape is refused by name, before any memory is taken.
    """
    if dtype not in FLOATS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype!r}")
    device, folder = usable_device(device), Path(path).expanduser()
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"path must be a folder with config.json and {WEIGHTS}; {folder} has no config.json")
    sources = _open_weights(folder)
    shapes = {name: source.get_slice(name).get_shape() for name, source in sources.items()}
    model = outline(_read_config(folder / "config.json", shapes), dtype)
    _check_tensors(folder, shapes, {name: list(view.shape) for name, view in checkpoint_views(model).items()})

    for name, view in checkpoint_views(allocate(model, device)).items():
        tensor = sources[name].get_tensor(name)
        if tensor.dtype not in (*FLOATS, torch.float64):
            raise ValueError(f"{name} in {folder} must be a float of 16 bits or more; got {tensor.dtype}")
        view.copy_(tensor)
    return model


def usable_device(device: torch.device | str) -> torch.device:
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1'; got {device!r}") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device; got {device}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} is not there: torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def _open_weights(folder: Path) -> dict[str, Any]:
    """The open file that holds each tensor."""
    files, index = [WEIGHTS], folder / f"{WEIGHTS}.index.json"
    if index.is_file():
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
            raise ValueError(f"{index} must have a weight_map from tensors to files in its own folder")
        files = sorted(set(shards.values()))
    sources = {}
    for file in files:
        source = open_tensors(folder / file)
        for name in source.keys():  # noqa: SIM118 (not a dict)
            if name in sources:
                raise ValueError(f"{name} is in two files of {folder}, one of them {file}")
            sources[name] = source
    return sources


def _read_config(path: Path, shapes: dict[str, list[int]]) -> WanConfig:
    entries = read_json(path)
    if missing := [name for name in ("dim", "ffn_dim", "num_heads", "num_layers") if name not in entries]:
        raise ValueError(f"{path} is not a Wan config: it lacks {', '.join(missing)}")
    if shapes.get(TEXT_WEIGHT):
        entries.setdefault("text_dim", shapes[TEXT_WEIGHT][-1])  # Wan's own config leaves it out
    try:
        return WanConfig(**{field.name: entries[field.name] for field in fields(WanConfig) if field.name in entries})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _check_tensors(origin: object, found: dict[str, list[int]], wanted: dict[str, list[int]]) -> None:
    misshapen = [name for name in wanted if name in found and found[name] != wanted[name]]
    faults = {
        "missing": [name for name in wanted if name not in found],
        "left over": [name for name in found if name not in wanted],
        "wrong shape": [f"{name} is {found[name]}, expected {wanted[name]}" for name in misshapen],
    }
    reports = [
        f"{kind}: {', '.join(names[:4])}" + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        for kind, names in faults.items()
        if names
    ]
    if reports:
        raise ValueError(f"the tensors of {origin} do not fit the model; {'; '.join(reports)}")
