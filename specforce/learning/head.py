"""Training the learned verifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine import Schedule, Video, save_auxiliary
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..jobs.sparing import spares_inputs
from ..pipeline import Pipeline
from ..sampling.oracle import DenseRun, replay
from ..sampling.sampler import Denoised, Method, Noise
from ..sampling.speculative import SpeculativeForcing
from ..utils.report import Report
from ..verifiers import Draft, Learned, Oracle, Verifier
from ..verifiers.ablations import gap
from ..verifiers.base import Wrapper
from ..verifiers.learned import FORMAT, Head
from .training import Sample, Samples, fit, load_sample, training

TOLERANCES = (0.20, 0.24, 0.28)
KNEE = 0.1  # the smooth L1 loss's beta. At torch's 1, the few large gaps drown the small ones, where thresholds lie


def _sample(draft: Draft) -> Sample:
    assert draft.hidden is not None
    hidden = draft.hidden.to("cpu", torch.bfloat16, copy=True)
    return {"hidden": hidden, "gap": gap(draft).cpu(), "active": draft.active.cpu(), "step": torch.tensor(draft.step)}


class _RecordingVerifier(Wrapper):
    def __init__(self, verifier: Verifier, final: Tensor, samples: list[Sample]) -> None:
        super().__init__(verifier)
        self.final = final
        self.samples = samples

    def score(self, draft: Draft) -> Tensor:
        self.samples.append(_sample(draft._replace(final=self.final)))
        return super().score(draft)


@dataclass(eq=False)
class _Labelling(Method):
    """Rolls out under the oracle, or on a head's own sparse steps, and labels each draft with its gap."""

    verifier: Verifier
    samples: list[Sample] = field(default_factory=list)

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        if video.start == 0:
            return SpeculativeForcing(None).denoise(video, noise, schedule)
        dense = DenseRun(video, noise, schedule)
        if not self.verifier.reads_final:
            recorder = _RecordingVerifier(self.verifier, dense.result.latents, self.samples)
            return SpeculativeForcing(recorder).denoise(video, noise, schedule)
        self.samples += map(_sample, dense.drafts[:-1])
        return replay(dense, self.verifier)


def _loss(head: Head, sample: Sample) -> Tensor:
    hidden = sample["hidden"]
    with torch.autocast(hidden.device.type, torch.bfloat16, enabled=hidden.is_cuda):
        gaps = head(hidden.float())
    return (F.smooth_l1_loss(gaps, sample["gap"], reduction="none", beta=KNEE) * sample["active"]).mean()


def auroc(scores: Tensor, positive: Tensor) -> float | None:
    """Return the chance that a positive scores above a negative, ties counting half; None if either kind is missing."""
    positives = scores[positive]
    negatives = scores[~positive].sort().values
    if not len(positives) or not len(negatives):
        return None
    below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return float(below.double().mean()) / (2 * len(negatives))


@torch.no_grad()
def accuracy(head: Head, samples: Samples, tolerances: Sequence[float]) -> dict[str, dict[str, float | None]]:
    """Return the AUROC of detecting a gap above each tolerance, by step and tolerance."""
    pairs: dict[int, list[Tensor]] = {}
    for sample in (load_sample(*stored, "cpu") for stored in samples):
        scores = head(sample["hidden"].to(head.norm.weight)).cpu()
        pairs.setdefault(int(sample["step"]), []).append(torch.stack([scores, sample["gap"]]).flatten(1))
    steps = {step: torch.cat(pairs[step], 1) for step in sorted(pairs)}
    return {str(step): {f"{t:g}": auroc(x, gaps > t) for t in tolerances} for step, (x, gaps) in steps.items()}


@spares_inputs()
def train_verifier(
    pipe: Pipeline,
    prompts: Prompts | None = None,
    *,
    architecture: str = "conv",
    epsilon: float = 0.24,
    on_policy: bool = False,
    updates: int = 2000,
    batch: int = 4,
    rate: float = 1e-3,
    videos: int = 64,
    output: PathLike = "verifier.safetensors",
    seed: int = 200_000,
    **settings: Any,
) -> Report:
    """Train a head for `Learned` on oracle rollouts under the threshold `epsilon`. This is `specforce train-verifier`.

    `settings` are the command's other flags: `frames` counts video frames (81) or seconds ("5s"), and `size` pixels. A
    `Pipeline` call counts latents instead.
    """
    device = pipe.model.device
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        head = Head(pipe.model.config.dim, architecture).to(device).channels_last()
    recipe = {"architecture": architecture, "epsilon": epsilon, "on_policy": on_policy}
    recipe |= {"updates": updates, "batch": batch, "rate": rate}
    with training(JobRunner(pipe, **settings), prompts, videos, seed, output, **recipe) as run:
        metadata = {**run.runner.identity, "architecture": architecture}

        def train(name: str, samples: Samples) -> None:
            optimiser = torch.optim.Adam(head.parameters(), rate)
            fit(head, optimiser, partial(_loss, head), samples, updates, batch, run.journal.path(name, ".safetensors"))

        samples = run.samples("oracle rollouts", run.jobs, partial(_Labelling, Oracle(epsilon)))
        tests = run.samples("held-out rollouts", run.held_out, partial(_Labelling, Oracle(epsilon)))
        train("first round", samples)
        if on_policy:
            path = run.journal.path("first head", ".safetensors")
            save_auxiliary(path, FORMAT, head, metadata)
            samples += run.samples("on-policy rollouts", run.jobs, partial(_Labelling, Learned(path, epsilon)))
            train("second round", samples)
        save_auxiliary(run.output, FORMAT, head, metadata)
        areas = accuracy(Learned(run.output).head.network.to(device), tests, TOLERANCES)
    rows = {f"step {step}": {f"gap > {gap}": x for gap, x in row.items()} for step, row in areas.items()}
    return run.report(head, "AUROC", rows, samples=len(samples), auroc=areas)
