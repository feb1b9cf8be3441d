"""Users' files: errors name the file, a write happens whole or not at all, and an output spares every input."""

import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .inputs import note_read, refusing

MAX_JSON_BYTES = 16 << 20
LFS_POINTER = b"version https://git-lfs"
CHECKSUM = "specforce-crc32"  # in the metadata of our own files of tensors
WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".gguf")
READ_IN_FOLDERS = (*WEIGHTS, ".json", ".npy", ".npz", ".model", ".txt")
COMPANIONS = {".npy": ("intrinsics.npy",)} | dict.fromkeys(WEIGHTS, ("config.json", "adapter_config.json"))


def read_bytes(path: Path, most: int) -> bytes:
    """Read a whole file or pipe of at most `most` bytes. The size is counted while reading, as a pipe states none."""
    note_read(path)
    with path.open("rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise ValueError(f"{path} must be at most {most >> 20} MiB; it holds more")
    return data


def check_no_pointer(path: Path, data: bytes | None = None) -> None:
    """Raise if the file is a Git LFS pointer: the few lines that a clone without LFS has in place of a large file.

    It also notes the file as read, on behalf of the readers of images, clips and arrays.
    """
    note_read(path)
    if data is None and path.is_file():  # a pipe can be read only once
        with path.open("rb") as file:
            data = file.read(len(LFS_POINTER))
    if data and data.startswith(LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_json(path: Path, kind: Any = dict) -> Any:
    """Read a JSON object, or any value of type `kind`, in UTF-8 or UTF-16, with or without a byte-order mark."""
    data = read_bytes(path, MAX_JSON_BYTES)
    check_no_pointer(path, data)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise ValueError(f"{path} must hold a JSON object; got {type(content).__name__}")
    return content


def open_tensors(path: Path) -> Any:
    """Open a safetensors file, whose tensors are then read one at a time. Verify its checksum if it has one."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    note_read(path)
    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        check_no_pointer(path)
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    stated = (file.metadata() or {}).get(CHECKSUM)
    if stated and stated != _checksum(map(file.get_tensor, sorted(file.keys()))):
        raise ValueError(f"{path} is damaged: its tensors are not those that were written")
    return file


def _checksum(tensors: Iterable[Tensor]) -> str:
    crc = 0
    for x in tensors:
        crc = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def file_digest(path: Path) -> str:
    if not path.expanduser().is_file():
        raise FileNotFoundError(f"{path} is not a file")
    note_read(path.expanduser())
    digest = hashlib.sha256()
    with path.expanduser().open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:16]


def check_format(path: Path, entries: dict[str, Any] | None, kind: str, version: int) -> None:
    """Require that a file's header names this format, in a version that this release reads."""
    if (found := (entries or {}).get("format")) != kind:
        raise ValueError(f"{path} must have the format {kind}; got {found or 'none'}")
    found = (entries or {}).get("version")
    if not str(found).isdecimal():
        raise ValueError(f"{path} must have a whole number as its version; got {found!r}")
    if str(found) not in map(str, range(1, version + 1)):
        raise ValueError(f"{path} is {kind} version {found}, and this release reads up to {version}: upgrade specforce")


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n")


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any] | None = None) -> None:
    from safetensors.torch import save

    stored = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    header = {name: str(value) for name, value in (metadata or {}).items()}
    if header:
        header[CHECKSUM] = _checksum(stored[name] for name in sorted(stored))
    with replacing(path) as temporary:
        temporary.write_bytes(save(stored, header or None))


def check_output(path: Path) -> None:
    """Refuse now an output that could not be written after the work."""
    if path.exists() and not path.is_file():
        raise ValueError(f"the output must be a plain file; {path} is not one")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"the output needs a folder that exists and is writable; got {path.parent}")


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Refuse an output that another call is making. The system lifts the lock when its process ends in any way."""
    from filelock import FileLock, Timeout

    path = output.resolve()
    name = hashlib.blake2b(os.fsencode(path.name), digest_size=8).hexdigest()
    file = path.with_name(f".specforce-{name}.lock")
    lock = FileLock(file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another call is writing {output}; wait for it, or choose another output") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes no open file, and there the release does it
            file.unlink()
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path`, and its permissions, if the block succeeds."""
    path = path.resolve()
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        if path.exists():
            temporary.touch(path.stat().st_mode & 0o777 | 0o600)
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_tensors(origin: object, found: dict[str, list[int]], wanted: dict[str, list[int]]) -> None:
    misshapen = [name for name in wanted if name in found and found[name] != wanted[name]]
    faults = {
        "missing": [name for name in wanted if name not in found],
        "left over": [name for name in found if name not in wanted],
        "wrong shape": [f"{name} is {found[name]}, expected {wanted[name]}" for name in misshapen],
    }
    reports = [f"{kind}: {first_few(names)}" for kind, names in faults.items() if names]
    if reports:
        raise ValueError(f"the tensors of {origin} do not fit the model; {'; '.join(reports)}")


def first_few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def files_behind(name: str | os.PathLike[str]) -> list[Path]:
    """Return a file and those that are read beside it, or a folder's weights and settings. Other text gives none."""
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
    existing = [output for output in outputs if output.is_file()]
    if not existing:  # so no input folder needs to be listed
        return
    check = refusing(existing)
    for name in inputs:
        for file in files_behind(name):
            check(file)


def read_tensor(file: Path, name: str) -> Tensor:
    """Read the tensor `name` of a safetensors file, or its only one."""
    tensors = open_tensors(file)
    names = tensors.keys()
    if name not in names and len(names) != 1:
        raise ValueError(f"{file} must hold a tensor named {name}, or only one; got {', '.join(names[:6]) or 'none'}")
    return tensors.get_tensor(name if name in names else names[0])
