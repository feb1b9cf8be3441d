"""What the commands that learn from rollouts share: their videos, their journal, and samples on disk."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..bench.report import Report
from ..jobs.job import Job, digest
from ..jobs.journal import Journal
from ..jobs.ranks import Ranks
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..utils.files import check_output, open_tensors, write_tensors
from ..utils.progress import tracked

HELD_OUT = 6  # prompts to learn from, for each one that is held out
Sample = dict[str, Tensor]
Samples = list[tuple[Path, dict[str, str]]]  # each one's file, and its tensors' names there. Memory holds few at once


def load_sample(file: Path, names: dict[str, str], device: Any) -> Sample:
    tensors = open_tensors(file)
    return {name: tensors.get_tensor(stored).to(device) for name, stored in names.items()}


@dataclass
class Training:
    runner: JobRunner
    jobs: list[Job]
    held_out: list[Job]  # they share no prompt and no seed with those
    journal: Journal
    output: Path
    recipe: dict[str, Any]

    def samples(self, label: str, jobs: Sequence[Job], recording: Callable[[], Any]) -> Samples:
        """Of every job that the journal lacks, `recording` makes a method that keeps a video's `samples`."""
        folder = self.journal.folder
        files = [self.journal.path(f"{label} {job.key}", ".safetensors") for job in jobs]
        left = [(job, file) for job, file in zip(jobs, files, strict=True) if not file.exists()]
        for done, (job, file) in enumerate(tracked(left, len(left), label, "video"), 1):
            self.runner.run(job, method := recording())
            tensors = {str(id(x)): x for sample in method.samples for x in sample.values()}  # a shared one is kept once
            names = [{name: str(id(x)) for name, x in sample.items()} for sample in method.samples]
            write_tensors(file, tensors, {"samples": json.dumps(names)})
            if (need := file.stat().st_size * (len(left) - done)) > (free := shutil.disk_usage(folder).free):
                room = f"{need / 1e9:,.1f} GB more in {folder}, which has {free / 1e9:,.1f} GB free"
                raise OSError(f"{label} need {room}; ask for fewer videos")
        return [(file, names) for file in files for names in json.loads(open_tensors(file).metadata()["samples"])]

    def report(self, network: Any, table: str, **figures: Any) -> Report:
        parameters = sum(x.numel() for x in network.parameters())
        counts = {"videos": len(self.jobs), "held_out": len(self.held_out), "parameters": parameters}
        entries = {"version": 1, **self.runner.setting, **self.recipe, **counts, **figures, "output": str(self.output)}
        return Report(entries, lambda _: f"{table}\nsaved {parameters:,} parameters to {self.output}")


@contextmanager
def training(
    runner: JobRunner, prompts: Prompts | None, videos: int, seed: int, output: PathLike, **recipe: Any
) -> Iterator[Training]:
    """Rollouts and checkpoints wait in a folder beside the output, from which a second call resumes."""
    output = Path(output)
    check_output(output)
    if output.suffix.lower() != ".safetensors":
        raise ValueError(f"the output must end in .safetensors; got {output}")
    distinct = list(dict.fromkeys(tuple(job.prompts.values()) for job in runner.jobs(prompts, seed)))
    if len(distinct) < 2:
        raise ValueError("--prompts must have at least two different prompts, as some are held out; got one")
    stride = HELD_OUT + 1
    jobs = runner.jobs([video for i, video in enumerate(distinct) if i % stride], seed, videos)
    held_out = runner.jobs(distinct[::stride], seed + videos, -(-videos // HELD_OUT))
    runner.expect_studied(jobs + held_out)

    recipe["seed"] = seed
    description = runner.description(**recipe, prompts=digest(repr(jobs + held_out)))
    with runner.journal(output.with_name(f"{output.name}.work"), description, Ranks()) as journal:
        yield Training(runner, jobs, held_out, journal, output, recipe)
        journal.remove()
