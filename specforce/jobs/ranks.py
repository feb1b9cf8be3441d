"""Dividing jobs among torchrun's processes."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..engine.parallel import all_values, check_same
from ..utils.files import claimed
from ..utils.progress import tracked
from .journal import Journal

Job = TypeVar("Job")
TIMEOUT = 600  # seconds


@dataclass(frozen=True)
class Ranks:
    """This process's place in a process group. Without a group, it is the only rank."""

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
        """Lock `output` on rank 0, on behalf of all ranks. If another command holds the lock, every rank raises."""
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
        """Run `work` on every job, and return all the results on every rank. Results must be JSON.

        Jobs in any rank's journal are not run again. Ranks synchronise after each round of one job apiece, so a timeout
        has to cover only one job. With `together`, every rank runs every job, and rank 0 keeps the journal.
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
    """Yield torchrun's process group, or None for a single process. A rank that waits longer than `timeout` raises."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield None
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    yield dist.group.WORLD
    dist.destroy_process_group()  # skipped after an error, when it could deadlock with ranks that wait for this one
