"""What the commands that learn from rollouts share: their videos, samples on disk, and the loop of updates."""

import json
import math
import random
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..jobs.environment import versions
from ..jobs.job import Job, digest
from ..jobs.journal import Journal
from ..jobs.ranks import Ranks
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..utils.arithmetic import cdiv
from ..utils.files import check_output, open_tensors, write_tensors
from ..utils.progress import tracked
from ..utils.report import Report, titled_table

SAVE_EVERY = 30  # seconds
HELD_OUT = 6  # prompts to learn from, for each one that is held out
Sample = dict[str, Tensor]
# Each sample's file, and its tensors' names there. Only a few are in memory at once.
Samples = list[tuple[Path, dict[str, str]]]


def load_sample(file: Path, names: dict[str, str], device: Any) -> Sample:
    tensors = open_tensors(file)
    return {name: tensors.get_tensor(stored).to(device) for name, stored in names.items()}


@dataclass
class Training:
    """One training run: its videos, its journal and its output."""

    runner: JobRunner
    jobs: list[Job]
    held_out: list[Job]  # these share no prompt and no seed with `jobs`
    journal: Journal
    output: Path
    recipe: dict[str, Any]

    def samples(self, label: str, jobs: Sequence[Job], recording: Callable[[], Any]) -> Samples:
        """Return the jobs' samples. A job that the journal lacks runs under `recording()`, a method that keeps
        `samples`.
        """
        folder = self.journal.folder
        files = [self.journal.path(f"{label} {job.key}", ".safetensors") for job in jobs]
        left = [(job, file) for job, file in zip(jobs, files, strict=True) if not file.exists()]
        for done, (job, file) in enumerate(tracked(left, len(left), label, "video"), 1):
            method = recording()
            self.runner.run(job, method)
            # A shared tensor is stored once.
            tensors = {str(id(x)): x for sample in method.samples for x in sample.values()}
            names = [{name: str(id(x)) for name, x in sample.items()} for sample in method.samples]
            write_tensors(file, tensors, {"samples": json.dumps(names)})
            if (need := file.stat().st_size * (len(left) - done)) > (free := shutil.disk_usage(folder).free):
                room = f"{need / 1e9:,.1f} GB more in {folder}, which has {free / 1e9:,.1f} GB free"
                raise OSError(f"{label} need {room}; ask for fewer videos")
        return [(file, names) for file in files for names in json.loads(open_tensors(file).metadata()["samples"])]

    def report(self, network: Any, title: str, rows: dict[str, Any], **figures: Any) -> Report:
        parameters = sum(x.numel() for x in network.parameters())
        counts = {"videos": len(self.jobs), "held_out": len(self.held_out), "parameters": parameters}
        entries = {"version": 1, **self.runner.setting, **self.recipe, **counts, **figures, "output": str(self.output)}
        entries["versions"] = versions()
        table = titled_table(f"{title} on {len(self.held_out)} videos held out", rows.items())
        return Report(entries, lambda _: f"{table}\n{parameters:,} parameters")


def work_folder(output: PathLike) -> Path:
    return Path(output).with_name(f"{Path(output).name}.work")


@contextmanager
def training(
    runner: JobRunner, prompts: Prompts | None, videos: int, seed: int, output: PathLike, **recipe: Any
) -> Iterator[Training]:
    """Set up a training run. Rollouts and checkpoints go into a folder beside the output, so a rerun resumes."""
    output = Path(output)
    check_output(output)
    if output.suffix.lower() != ".safetensors":
        raise ValueError(f"the output must end in .safetensors; got {output}")
    distinct = list(dict.fromkeys(tuple(job.prompts.values()) for job in runner.jobs(prompts, seed)))
    if len(distinct) < 2:
        raise ValueError("--prompts must have at least two different prompts, as some are held out; got one")
    stride = HELD_OUT + 1
    jobs = runner.jobs([video for i, video in enumerate(distinct) if i % stride], seed, videos)
    held_out = runner.jobs(distinct[::stride], seed + videos, cdiv(videos, HELD_OUT))
    runner.expect_studied(jobs + held_out)

    recipe["seed"] = seed
    description = runner.description(**recipe, prompts=digest(repr(jobs + held_out)))
    with runner.journal(work_folder(output), description, Ranks()) as journal:
        yield Training(runner, jobs, held_out, journal, output, recipe)
        journal.remove()


def fit(
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    loss: Callable[[Sample], Tensor],
    samples: Samples,
    updates: int,
    batch: int,
    checkpoint: Path,
) -> None:
    """Train `network` on the samples. Learning rates fall to zero over the last third of the updates.

    A batch is taken one sample at a time, so its size costs no memory. A run that is killed and resumed ends with the
    same weights as one that was not.
    """
    rates = [group["lr"] for group in optimiser.param_groups]
    device = next(network.parameters()).device
    first = _restore(checkpoint, network, optimiser) if checkpoint.exists() else 0
    saved_at = time.monotonic()
    for update in tracked(range(first, updates), updates - first, "training", "update"):
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * min(1, 3 * (1 - update / updates))
        optimiser.zero_grad()
        for sample in random.Random(f"{checkpoint.name} {update}").choices(samples, k=batch):
            (loss(load_sample(*sample, device)) / batch).backward()
        if not math.isfinite(nn.utils.clip_grad_norm_(network.parameters(), 1)):
            raise FloatingPointError(f"the gradient is not finite at update {update + 1}; lower the learning rate")
        optimiser.step()
        if time.monotonic() - saved_at > SAVE_EVERY or update == updates - 1:
            _save(checkpoint, network, optimiser, updates=update + 1)
            saved_at = time.monotonic()


def _save(checkpoint: Path, network: nn.Module, optimiser: torch.optim.Optimizer, updates: int) -> None:
    tensors = dict(network.state_dict())
    for number, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{number}/{name}": x for name, x in state.items()}
    write_tensors(checkpoint, tensors, {"updates": updates})


def _restore(checkpoint: Path, network: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    file = open_tensors(checkpoint)
    state: dict[int, dict[str, Tensor]] = {}
    network.load_state_dict({name: file.get_tensor(name) for name in network.state_dict()})
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    for key in file.keys():  # noqa: SIM118 (not a dict)
        if "/" in key:
            number, name = key.split("/")
            x = file.get_tensor(key)
            like = torch.empty_like(weights[int(number)] if x.ndim else x)  # in the weight's memory layout
            state.setdefault(int(number), {})[name] = like.copy_(x)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return int(file.metadata()["updates"])
