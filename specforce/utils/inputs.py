"""The files that naming a path can make a command read. Journals digest them, and outputs must spare them."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from .files import file_digest, open_tensors

WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".gguf")
READ_IN_FOLDERS = (*WEIGHTS, ".json", ".npy", ".npz", ".model", ".txt")
COMPANIONS = {".npy": ("intrinsics.npy",)} | dict.fromkeys(WEIGHTS, ("config.json", "adapter_config.json"))


def files_behind(name: str | os.PathLike[str]) -> list[Path]:
    """A file with those that are read beside it, or a folder's weights and settings. Other text gives none."""
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in READ_IN_FOLDERS)
    elif os.path.isfile(path):
        files = [path, *map(path.with_name, COMPANIONS.get(path.suffix.lower(), ()))]
    else:
        return []
    return [file for file in dict.fromkeys(files) if file.is_file()]


def content_digest(*names: str | os.PathLike[str]) -> str:
    return " ".join(file_digest(file) for name in names for file in files_behind(name))


def check_spared(inputs: Iterable[str | os.PathLike[str]], outputs: Iterable[Path]) -> None:
    """Refuse an output that is one of the inputs' files, under any name or link."""
    if existing := {_identity(output): output for output in outputs if output.is_file()}:
        for name in inputs:
            for file in files_behind(name):
                if output := existing.get(_identity(file)):
                    raise ValueError(f"the output {output} would overwrite an input, {name}; choose another")


def read_tensor(file: Path, name: str) -> Tensor:
    """The tensor `name` of a safetensors file, or its only one."""
    tensors = open_tensors(file)
    names = tensors.keys()
    if name not in names and len(names) != 1:
        raise ValueError(f"{file} must hold a tensor named {name}, or only one; got {', '.join(names[:6]) or 'none'}")
    return tensors.get_tensor(name if name in names else names[0])


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino
