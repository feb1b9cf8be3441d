"""Fetching from Hugging Face, or from its cache when offline."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...utils.extras import VIDEO, need


def fetch_file(repo: str, file: str, instead: str) -> Path:
    return _fetch(lambda hub: hub.hf_hub_download(repo, file), repo, instead)


def fetch_folder(repo: str, patterns: list[str], instead: str) -> Path:
    return _fetch(lambda hub: hub.snapshot_download(repo, allow_patterns=patterns), repo, instead)


def _fetch(download: Callable[[Any], str], repo: str, instead: str) -> Path:
    hub = need("huggingface_hub", VIDEO)
    try:
        return Path(download(hub))
    except Exception as error:  # its errors share no base, and differ from release to release
        cause = " ".join(str(error).split())[:600]  # "not found" and "gated" come after its first line
        raise OSError(f"cannot fetch {repo} ({cause}); give a local copy as {instead} (--{instead})") from error
