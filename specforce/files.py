"""Reading and writing users' files: errors name the file, and a write happens whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 16 << 20


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in UTF-8 or UTF-16, with or without a byte-order mark."""
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise ValueError(f"{path} must be at most {MAX_JSON_BYTES >> 20} MiB; got {size:,} bytes")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; got {type(content).__name__}")
    return content


def open_tensors(path: Path) -> Any:
    """A safetensors file, from which tensors are read one at a time."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


def check_output(path: Path) -> None:
    """Refuse now an output that could not be written after the work."""
    if path.exists() and not path.is_file():
        raise ValueError(f"the output must be a plain file; {path} is not one")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"the output needs a folder that exists and is writable; got {path.parent}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    path = path.resolve()
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
