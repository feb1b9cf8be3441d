"""Which files of a folder hold the weights."""

from pathlib import Path

from ...utils.files import read_json

WEIGHT_FILES = ("diffusion_pytorch_model.safetensors", "model.safetensors")
SUBFOLDERS = ("", "transformer", "transformers", "ar_distilled_action_model")  # the last is HY-WorldPlay's
ADAPTER_FILES = (  # PEFT's and diffusers'
    "adapter_model.safetensors",
    "pytorch_lora_weights.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.bin",
)
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".gguf")


def model_files(path: Path) -> tuple[list[Path], Path | None]:
    """The weights of a checkpoint's file or folder, and its config if it has one."""
    if not path.is_dir():
        return [path], _config(path.parent) if path.name in WEIGHT_FILES else None
    for folder in (path / name for name in SUBFOLDERS):
        for name in WEIGHT_FILES:
            if (index := folder / f"{name}.index.json").is_file():
                return _shards(index), _config(folder)
            if (folder / name).is_file():
                return [folder / name], _config(folder)
    return [_only(path, _weight_files(path), f"{' or '.join(WEIGHT_FILES)}, and no index of shards")], _config(path)


def adapter_file(folder: Path) -> Path:
    for name in ADAPTER_FILES:
        if (folder / name).is_file():
            return folder / name
    named = [file for name in ADAPTER_FILES for file in sorted(folder.glob(f"*/{name}"))]  # PEFT's, but for "default"
    return _only(folder, named or _weight_files(folder), " or ".join(ADAPTER_FILES[:2]))


def _config(folder: Path) -> Path | None:
    return config if (config := folder / "config.json").is_file() else None


def _weight_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES and file.name[0] != ".")


def _only(folder: Path, files: list[Path], usual: str) -> Path:
    if len(files) != 1:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:6])
        raise FileNotFoundError(f"{folder} has no {usual}" + (f": give the path of one of {names}" if files else ""))
    return files[0]


def _shards(index: Path) -> list[Path]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(name and Path(str(name)).name == name for name in shards.values()):
        raise ValueError(f"{index} must have a weight_map from tensors to files in its own folder")
    return [index.with_name(name) for name in sorted(set(shards.values()))]
