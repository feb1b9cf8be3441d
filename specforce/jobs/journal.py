"""Work that resumes: a folder of finished jobs, and dealing the rest out among torchrun's processes."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..parallel import all_values, check_same
from ..utils.description import describe, differences
from ..utils.files import check_format, claimed, read_json, write_json
from ..utils.progress import tracked

FORMAT = "specforce-journal"
VERSION = 2
OWN_FILE = re.compile(r"[0-9a-f]{24}\.\w+")
# An older journal lacks some settings. Those that could have had only one value are implied, and the rest are unknown.
IMPLIED = {"decoder": "wan", "attention": "auto", "precision": "native"}
UNKNOWN = ("signs", "weights", "config", "seed", "method", "base")
Job = TypeVar("Job")
TIMEOUT = 600  # seconds


class Journal:
    """Results by key. It refuses a folder whose work was done under other `settings`."""

    def __init__(self, folder: Path, settings: dict[str, Any], implied: dict[str, Any] = IMPLIED) -> None:
        self.folder = folder
        header = folder / "settings.json"
        settings = json.loads(json.dumps(settings, default=str))
        stored = read_json(header) if header.exists() else None
        if stored is not None:
            check_format(header, stored, FORMAT, VERSION)
        if stored is not None and self._files():
            self.version = int(stored["version"])
            self._check_settings(stored.get("settings"), settings, implied)
        else:
            self.version = VERSION
            folder.mkdir(parents=True, exist_ok=True)
            write_json(header, {"format": FORMAT, "version": VERSION, "settings": settings})

    def path(self, key: str, suffix: str = ".json") -> Path:
        return self.folder / (hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=12).hexdigest() + suffix)

    def get(self, key: str) -> Any:
        return _read_entry(path)[1] if (path := self.path(key)).exists() else None

    def entries(self) -> dict[str, Any]:
        return dict(_read_entry(path) for path in self._files() if path.suffix == ".json")

    def put(self, key: str, value: Any) -> Any:
        write_json(self.path(key), {"key": key, "value": value})
        return value

    def remove(self) -> None:
        """Only its own files go. The folder stays if it has any other."""
        for path in (*self._files(), self.folder / "settings.json"):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def _files(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if OWN_FILE.fullmatch(path.name)]

    def _check_settings(self, stored: Any, settings: dict[str, Any], implied: dict[str, Any]) -> None:
        if not isinstance(stored, dict):
            raise ValueError(f"{self.folder / 'settings.json'} has lost its settings; remove {self.folder}")
        stored = {name: value for name, value in implied.items() if name in settings} | stored
        settings = {name: value for name, value in settings.items() if name in stored or name not in UNKNOWN}
        if changes := differences(describe("", stored), describe("", settings), "{} was {} and is now {}"):
            cure = "remove it, or choose another output"
            raise ValueError(f"{self.folder} holds work under other settings ({changes}); {cure}")


def _read_entry(path: Path) -> tuple[str, Any]:
    entry = read_json(path)
    if not isinstance(entry.get("key"), str) or "value" not in entry:
        raise ValueError(f"{path} must have a key and a value; remove it, and its work is done again")
    return entry["key"], entry["value"]


@dataclass(frozen=True)
class Ranks:
    """This process among others. Without a group it is alone."""

    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def count(self) -> int:
        return 1 if self.group is None else self.group.size()

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.group is None else all_values(value, self.group, torch.device("cpu"))

    def check_same(self, settings: dict[str, Any]) -> None:
        if self.group is not None:
            check_same(settings, self.group, torch.device("cpu"))

    @contextmanager
    def claimed(self, output: Path | None) -> Iterator[None]:
        """The first rank locks the output for all. If it is busy, all refuse."""
        with ExitStack() as stack:
            problem = None
            try:
                if self.rank == 0 and output is not None:
                    stack.enter_context(claimed(output))
            except ValueError as error:
                problem = str(error)
            if problem := self.gather(problem)[0]:
                raise ValueError(problem)
            yield

    def share(
        self, jobs: Mapping[str, Job], work: Callable[[Job], Any], journal: Journal, label: str, together: bool = False
    ) -> list[Any]:
        """Every job's result, which must be JSON, on every rank. Those in any rank's journal are not done again.

        Ranks meet after each round of one job apiece, so a timeout has to cover one job and not all. If they work
        `together`, every rank runs every job, and the first keeps the journal.
        """
        own = {key: value for key in jobs if (value := journal.get(key)) is not None}
        results = {key: value for known in self.gather(own) for key, value in known.items()}
        left = [key for key in jobs if key not in results]
        place, count = (0, 1) if together else (self.rank, self.count)
        rounds = range(0, len(left), count)
        for first in tracked(rounds, len(rounds), label, "video" if count == 1 else "round"):
            own = {key: work(jobs[key]) for key in left[first + place : first + place + 1]}
            own = {key: journal.put(key, value) for key, value in own.items() if place == self.rank}
            results |= {key: value for made in self.gather(own) for key, value in made.items()}
        return [results[key] for key in jobs]


@contextmanager
def joined(device: torch.device, timeout: float = TIMEOUT) -> Iterator[Any]:
    """The group of torchrun's ranks, or None if there is one. A rank that waits longer than `timeout` raises."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield None
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    yield dist.group.WORLD
    dist.destroy_process_group()  # not after an error: it could wait for ranks that are waiting for this one
