"""Trials on the calibration videos, and the search for thresholds that give a mean number of steps."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..engine import Video
from ..jobs.job import Job
from ..jobs.journal import Journal
from ..jobs.ranks import Ranks
from ..jobs.runner import JobRunner
from ..methods import TeaCache
from ..methods.step_pattern import State, Step, embed, full_pass, indicator
from ..pipeline.method_spec import MethodSpec
from .metrics import SameHistory, later_steps

TOLERANCE = 0.02  # of mean steps
MOST_TRIALS = 10
WIDEST = 8.0  # the largest amount by which the knobs turn, either way
# A search's result: the runner, the method spec, its figures, and those as text.
Choice = tuple[JobRunner, MethodSpec, dict[str, Any], list[str]]


def solve(cost: Callable[[float], float], wanted: float, known: dict[float, float]) -> float:
    """Return where a decreasing function, perhaps a step function, comes nearest to `wanted`.

    Adds trials to `known`.
    """
    for trial in range(MOST_TRIALS):
        if any(abs(value - wanted) <= TOLERANCE for value in known.values()):
            break
        guess = _next_guess(known, wanted, margin=0.1 if trial < 5 else 0.35)
        x = min(max(guess, -WIDEST), WIDEST)
        if x in known:
            break
        known[x] = cost(x)
    return min(known, key=lambda x: abs(known[x] - wanted))


def _next_guess(known: dict[float, float], wanted: float, margin: float) -> float:
    """Search outwards until `wanted` is bracketed, then interpolate. The `margin` keeps a plateau from stalling it."""
    low = max((x for x, value in known.items() if value > wanted), default=None)
    high = min((x for x, value in known.items() if value < wanted and (low is None or x > low)), default=None)
    if low is not None and high is not None:
        share = (known[low] - wanted) / (known[low] - known[high])
        return low + (high - low) * min(max(share, margin), 1 - margin)
    if low is not None:
        return low + max(0.7, abs(low))
    if high is not None:
        return high - max(0.7, abs(high))
    return 0.0


@dataclass(frozen=True, eq=False)
class _ChangeRecorder(TeaCache):
    """Runs full steps, and records the relative change of the indicator and of the residual from each to the next."""

    pairs: list[list[float]] | None = None

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        flow, hidden = full_pass(video, step)
        embedded = embed(video, step)
        now = indicator(video, step, embedded), hidden.float() - embedded
        if step.k and self.pairs is not None:
            grid = video.all_tokens.mask.shape
            changes = [self.relative_change(new, old, grid) for new, old in zip(now, state.before, strict=True)]
            self.pairs.append([float(change) for change in changes])
        state.before = now
        return flow, True


@dataclass
class Calibrator:
    """Runs trials, each a real rollout of every job. Searches are deterministic, so the journal can resume them."""

    runner: JobRunner
    jobs: Sequence[Job]
    journal: Journal
    ranks: Ranks

    def __post_init__(self) -> None:
        self._trials: dict[str, dict[float, float]] = {}

    def steps(self, spec: MethodSpec) -> float:
        how = self.runner.method(spec), spec.clean_pass
        videos = self.each_job(spec.key, spec.text(), lambda job: later_steps(self.runner.run(job, *how)))
        return statistics.fmean(videos)

    def fitted(self, spec: MethodSpec) -> tuple[MethodSpec, float | None]:
        """Return the spec with a fitted polynomial, if it takes one and was given none; and the fit's R^2."""
        if not spec.entry.fits_polynomial or {"slope", "offset"} & set(spec.options):
            return spec, None

        def changes(job: Job) -> list[list[float]] | None:
            method = _ChangeRecorder(0, pairs=[], schedule="F" * self.runner.pipe.schedule.steps)
            self.runner.run(job, method)
            return method.pairs

        x, y = np.concatenate(self.each_job("polynomial", "fitting the polynomial", changes)).T
        slope, offset = (float(f"{value:.6g}") for value in np.polyfit(x, y, 1))
        return spec.updated(slope=slope, offset=offset), float(np.corrcoef(x, y)[0, 1] ** 2)

    def calibrated(self, spec: MethodSpec, wanted: float, ratio: float | None = None) -> tuple[MethodSpec, float]:
        """Return the spec whose mean steps after the first chunk come nearest to `wanted`, and those steps.

        For a spec with two knobs, `ratio` is the second over the first; by default the preset's.
        """

        def at(amount: float) -> MethodSpec:
            turned = spec.turned(self.runner.pipe, amount)
            if ratio is None:
                return turned
            first, second = spec.entry.knobs
            return turned.updated(**{second: ratio * turned.options[first]})

        known = self._trials.setdefault(f"{spec} {ratio}", {})
        amount = solve(lambda x: self.steps(at(x)), wanted, known)
        return at(amount), known[amount]

    def same_history(self, runner: JobRunner, specs: list[MethodSpec], label: str) -> list[list[dict[str, float]]]:
        """Return each job's figures for each spec, under the runner's approximations.

        No spec may need the first chunk.
        """
        methods = {spec.key: runner.method(spec) for spec in specs}

        def figures(job: Job) -> list[dict[str, float]]:
            return list(map(SameHistory(methods, {}, job.seed, skips_first=True).on(runner, job).figures, methods))

        return self.each_job(repr((list(methods), runner.approximations, runner.setting["inputs"])), label, figures)

    def each_job(self, key: str, label: str, work: Callable[[Job], Any]) -> list[Any]:
        """Return the result of `work` for every job, from the journal where it has them under `key`."""
        return self.ranks.share({f"{key} {job.key}": job for job in self.jobs}, work, self.journal, label)


def check_mean_steps(wanted: float, steps: int) -> float:
    if not (math.isfinite(wanted) and 0 < wanted <= steps):
        raise ValueError(f"mean steps must be above 0 and at most the schedule's {steps}; got {wanted}")
    return wanted


def find_thresholds(
    spec: MethodSpec, wanted: float, ratio: float | None, trials: Calibrator, checks: Calibrator
) -> Choice:
    """Calibrate the spec's thresholds to `wanted` mean steps on `trials`, and check them on the held-out `checks`."""
    spec, r_squared = trials.fitted(spec)
    spec, found = trials.calibrated(spec, wanted, ratio)
    held_out = checks.steps(spec)
    lines = [spec.text(), f"{found:.2f} mean steps after the first chunk; {held_out:.2f} on videos held out"]
    if abs(found - wanted) > 2 * TOLERANCE:
        lines.append(f"no threshold gave {wanted:.2f} mean steps, and this one comes nearest")
    if r_squared is not None:
        lines.append(f"the polynomial's R^2 is {r_squared:.2f}")
    figures = {"wanted_steps": wanted, "steps": found, "held_out_steps": held_out, "r_squared": r_squared}
    return trials.runner, spec, figures, lines
