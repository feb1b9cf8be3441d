"""The parts of HunyuanVideo 1.5's repository in diffusers' layout."""

from pathlib import Path
from typing import Any

from ...utils.extras import VIDEO, need


def find_folder(base: Path, name: str) -> Path:
    if not (base / name).is_dir():
        raise FileNotFoundError(f"base must be HunyuanVideo 1.5 in diffusers' layout; {base} has no folder {name}")
    return base / name


def load_part(base: Path, name: str, library: str, kind: str, **options: Any) -> Any:
    """The network of class `kind` in a folder. Its library would leave a missing tensor random."""
    folder = find_folder(base, name)
    network, loading_info = getattr(need(library, VIDEO), kind).from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(f"{folder} is no whole {kind}: it lacks {', '.join(missing[:4])}")
    return network
