"""Published networks: fetching them from Hugging Face or its cache, and loading them with their own libraries."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...utils.checks import VIDEO, need
from ...utils.files import first_few


def fetch_file(repo: str, file: str, instead: str) -> Path:
    with _hub(repo, instead) as hub:
        return Path(hub.hf_hub_download(repo, file))


def fetch_folder(repo: str, patterns: list[str], instead: str) -> Path:
    with _hub(repo, instead) as hub:
        return Path(hub.snapshot_download(repo, allow_patterns=patterns))


def check_published(repo: str, file: str | None, others: Mapping[str, Sequence[str]]) -> None:
    """Before a generator is downloaded, check that the repositories in `others` have the files that it will need."""
    hub = need("huggingface_hub", VIDEO)
    is_cached = hub.try_to_load_from_cache(repo, file or "model.safetensors.index.json")
    will_download = not (is_cached or hub.constants.HF_HUB_OFFLINE)
    if will_download:
        for other, names in others.items():
            with _hub(other, "base"):
                found = {part for path in hub.list_repo_files(other) for part in (path, path.partition("/")[0])}
                if missing := [name for name in names if name not in found]:
                    raise FileNotFoundError(f"it lacks {first_few(missing)}")


@contextmanager
def _hub(repo: str, instead: str) -> Iterator[Any]:
    hub = need("huggingface_hub", VIDEO)
    try:
        yield hub
    except Exception as error:  # the hub's errors share no base class, and differ from release to release
        cause = " ".join(str(error).split())
        raise OSError(f"cannot fetch {repo} ({cause}); give a local copy as {instead} (--{instead})") from error


def find_folder(base: Path, name: str) -> Path:
    if not (base / name).is_dir():
        raise FileNotFoundError(f"base must be a repository in diffusers' layout; {base} has no folder {name}")
    return base / name


def load_part(base: Path, name: str, library: str, kind: str, **options: Any) -> Any:
    """Load the network of class `kind` from a folder.

    Raise for a missing tensor, which its library would leave random.
    """
    folder = find_folder(base, name)
    network, loading_info = getattr(need(library, VIDEO), kind).from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(f"{folder} is not a whole {kind}: it lacks {first_few(missing)}")
    return network
