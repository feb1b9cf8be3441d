"""`specforce calibrate`: the searches for thresholds and for a plan, and the recipe that keeps their result."""

import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..bench.report import Report, titled_table
from ..engine import Video
from ..jobs.job import Job
from ..jobs.journal import Journal, Ranks
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..methods import TeaCache
from ..methods.step_pattern import State, Step, embed, full_pass, indicator
from ..pipeline import Pipeline
from ..pipeline.policies import NO_REFRESH, TRAINING_FREE, Policy
from ..recipe import BEST_REFRESH, FIRST_LAYER, FORMAT, VERSION, moved
from ..utils.files import check_output
from ..verifiers.fixed import geometric_shares
from .metrics import SameHistory, estimate, later_steps, ratio_estimate
from .summary import cell

TOLERANCE = 0.02  # of mean steps
MOST_TRIALS = 10
WIDEST = 8.0  # the largest amount by which the knobs turn, either way
MAX_SEARCHED_STEPS = 6
MOVES = (0.2, 0.1, 0.05)  # the share that passes from one step to another, in each round of the search
HALVINGS = 4  # of the range of mean steps, in a search for the cheapest
Choice = tuple[JobRunner, Policy, dict[str, Any], list[str]]  # with its figures, and their lines of text


def calibrate(
    pipe: Pipeline,
    prompts: Prompts | None = None,
    *,
    mean_steps: float | None = None,
    full: float | None = None,
    max_error: float | None = None,
    consider: Sequence[str] = (),
    refresh: str | None = None,
    method: str | Policy | None = None,
    ratio: float | None = None,
    videos: int = 8,
    output: PathLike = "calibration.json",
    seed: int = 100_000,
    **settings: Any,
) -> Report:
    """The best plan of `mean_steps` after the first chunk, or the cheapest within `max_error`.

    With `method`, `full` or `ratio` it finds the thresholds that give `mean_steps`, or `full` passes a video.
    """
    policy = Policy.parse(method or TRAINING_FREE).on(pipe)
    finds_plan = not (method or full or ratio)
    output = Path(output)
    check_output(output)
    if not policy.is_open:
        raise ValueError(f"{policy} has no threshold left to calibrate")
    if ratio and len(policy.entry.knobs) != 2:
        raise ValueError(f"--ratio needs the training-free verifier; got {policy.name}")
    if [mean_steps, full, max_error].count(None) != 2:
        raise ValueError("give one aim: --mean-steps, --full or --max-error")
    if not finds_plan and (max_error or consider or refresh):
        raise ValueError("--max-error, --consider and --refresh are for plans: leave out --method, --full and --ratio")
    runner = JobRunner(pipe, **settings)
    window = runner.window
    enough = runner.given + (math.ceil((window.size or pipe.frames) / window.chunk) + 1) * window.chunk
    if finds_plan and runner.frames is None and enough < runner.options["frames"]:  # later chunks see no more history
        runner = replace(runner, frames=pipe.preset.units.video_frames(enough))
    jobs = runner.jobs(prompts, seed, videos + (videos if finds_plan else -(-videos // 2)))  # the further are held out
    runner.expect_studied(jobs)
    if full is not None:
        whole = policy.options.get("full_first_chunk", True) and not runner.given  # chunks that take every step
        chunks = (runner.options["frames"] - runner.given) // window.chunk
        mean_steps = (full - whole * pipe.schedule.steps) / (chunks - whole)
    wanted = 0 if mean_steps is None else check_mean_steps(mean_steps, pipe.schedule.steps)
    guess = policy.turned(pipe, 0)
    tried = guess.updated(budget=wanted or 1).with_refresh(refresh or NO_REFRESH) if finds_plan else guess
    runner.check(jobs[0], runner.method(tried))
    for more in [(), *zip(consider)] if finds_plan else ():  # a mistake should not wait for the search
        runner.under([*runner.approximations, *more]).request(jobs[0])

    with runner.journal(output.with_name(f"{output.name}.work"), runner.description(seed=seed), Ranks()) as journal:
        trials, checks = (Calibrator(runner, part, journal, Ranks()) for part in (jobs[:videos], jobs[videos:]))
        if finds_plan:
            runner, policy, figures, lines = Search(trials, guess, refresh, wanted, max_error).run(consider, checks)
        else:
            runner, policy, figures, lines = _thresholds(policy, wanted, ratio, trials, checks)
        options, context = moved(policy.options, runner.context, lambda file: os.path.relpath(file, output.parent))
        entries = {"format": FORMAT, "version": VERSION, **runner.identity, "name": policy.name, "options": options}
        entries |= {"context": context, "precision": runner.precision, "attention": runner.attention}
        report = Report(entries | figures | {"setting": runner.setting}, lambda _: "\n".join(lines))
        report.save(output)
        journal.remove()
    return report


def solve(cost: Callable[[float], float], wanted: float, known: dict[float, float]) -> float:
    """Where a decreasing function, perhaps a step function, comes nearest to `wanted`. Trials are added to `known`."""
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
    """Full steps that record, from each to the next, the relative change of the indicator and of the residual."""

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
    """Every trial is a real rollout of every job. The search is deterministic, so a journal resumes it."""

    runner: JobRunner
    jobs: Sequence[Job]
    journal: Journal
    ranks: Ranks

    def __post_init__(self) -> None:
        self._trials: dict[str, dict[float, float]] = {}

    def steps(self, policy: Policy) -> float:
        how = self.runner.method(policy), policy.clean_pass
        videos = self.each_job(policy.key, policy.text(), lambda job: later_steps(self.runner.run(job, *how)))
        return statistics.fmean(videos)

    def fitted(self, policy: Policy) -> tuple[Policy, float | None]:
        """With its polynomial, if it takes one and was given none; and that fit's R^2."""
        if not policy.entry.fits_polynomial or {"slope", "offset"} & set(policy.options):
            return policy, None

        def changes(job: Job) -> list[list[float]] | None:
            method = _ChangeRecorder(0, pairs=[], schedule="F" * self.runner.pipe.schedule.steps)
            self.runner.run(job, method)
            return method.pairs

        x, y = np.concatenate(self.each_job("polynomial", "fitting the polynomial", changes)).T
        slope, offset = (float(f"{value:.6g}") for value in np.polyfit(x, y, 1))
        return policy.updated(slope=slope, offset=offset), float(np.corrcoef(x, y)[0, 1] ** 2)

    def calibrated(self, policy: Policy, wanted: float, ratio: float | None = None) -> tuple[Policy, float]:
        """The policy whose mean steps after the first chunk come nearest to `wanted`, and those steps.

        For a policy with two knobs, `ratio` is the second over the first; by default the preset's.
        """

        def at(amount: float) -> Policy:
            turned = policy.turned(self.runner.pipe, amount)
            if ratio is None:
                return turned
            first, second = policy.entry.knobs
            return turned.updated(**{second: ratio * turned.options[first]})

        known = self._trials.setdefault(f"{policy} {ratio}", {})
        amount = solve(lambda x: self.steps(at(x)), wanted, known)
        return at(amount), known[amount]

    def same_history(self, runner: JobRunner, policies: list[Policy], label: str) -> list[list[dict[str, float]]]:
        """Each job's figures for each policy, under the runner's approximations. None may need the first chunk."""
        methods = {policy.key: runner.method(policy) for policy in policies}

        def figures(job: Job) -> list[dict[str, float]]:
            return list(map(SameHistory(methods, {}, job.seed, skips_first=True).on(runner, job).figures, methods))

        return self.each_job(repr((list(methods), runner.approximations, runner.setting["inputs"])), label, figures)

    def each_job(self, key: str, label: str, work: Callable[[Job], Any]) -> list[Any]:
        """The work's result for every job, from the journal where it has them under `key`."""
        return self.ranks.share({f"{key} {job.key}": job for job in self.jobs}, work, self.journal, label)


def check_mean_steps(wanted: float, steps: int) -> float:
    if not (math.isfinite(wanted) and 0 < wanted <= steps):
        raise ValueError(f"mean steps must be above 0 and at most the schedule's {steps}; got {wanted}")
    return wanted


def uniform_plans(count: int, steps: int) -> list[tuple[float, ...]]:
    """The shares of the schedules of `count` steps. Of a long one's, only the first steps with or without the last."""
    choices = list(itertools.islice(itertools.combinations(range(1, steps), count - 1), MAX_SEARCHED_STEPS**2))
    if steps > MAX_SEARCHED_STEPS and count > 1:
        choices = [choices[0], (*choices[0][:-1], steps - 1)]
    return [tuple(float(step in chosen) for step in range(1, steps)) for chosen in choices]


def _thresholds(policy: Policy, wanted: float, ratio: float | None, trials: Calibrator, checks: Calibrator) -> Choice:
    policy, r_squared = trials.fitted(policy)
    policy, found = trials.calibrated(policy, wanted, ratio)
    held_out = checks.steps(policy)
    lines = [policy.text(), f"{found:.2f} mean steps after the first chunk; {held_out:.2f} on videos held out"]
    if abs(found - wanted) > 2 * TOLERANCE:
        lines.append(f"no threshold gave {wanted:.2f} mean steps, and this one comes nearest")
    if r_squared is not None:
        lines.append(f"the polynomial's R^2 is {r_squared:.2f}")
    figures = {"wanted_steps": wanted, "steps": found, "held_out_steps": held_out, "r_squared": r_squared}
    return trials.runner, policy, figures, lines


class Trial(NamedTuple):
    keep: tuple[float, ...]
    refresh: str = NO_REFRESH
    approximations: tuple[str, ...] = ()


@dataclass(eq=False)
class Search:
    """It judges plans by their error on the chunks of exact rollouts. It is deterministic, so a journal resumes it."""

    videos: Calibrator
    scorer: Policy
    refresh: str | None
    mean_steps: float
    max_error: float | None

    def __post_init__(self) -> None:
        self.steps = len(self.videos.runner.pipe.schedule.timesteps)
        self.under = cache(self.videos.runner.under)
        self.errors: dict[Trial, np.ndarray] = {}  # of each video
        self.costs: dict[Trial, float] = {}
        self.uniform: list[Trial] = []  # the best schedule for each count of steps

    def run(self, consider: Sequence[str], checks: Calibrator) -> Choice:
        """Each option to consider stays if the best trial then has it."""
        counts = [list(map(Trial, uniform_plans(count, self.steps))) for count in range(1, self.steps + 1)]
        self._measure(itertools.chain(*counts), "uniform schedules")
        self.uniform = [min(same, key=lambda trial: self.errors[trial].mean()) for same in counts]
        best = self._explore(tuple(self.videos.runner.approximations))
        for option in consider:
            best = min(best, self._explore((*best.approximations, option)), key=self._rank)

        self.videos = checks
        self.errors = {}
        self._measure([best, *self.uniform], "held out")
        uniform = self.uniform[round(sum(best.keep))]
        numbers = [str(step) for step, share in enumerate((1, *uniform.keep), 1) if share]
        rows = {"recipe": self._figures(best), f"best uniform: steps {', '.join(numbers)}": self._figures(uniform)}
        cells = [(label, dict(cell(*figure) for figure in row.items())) for label, row in rows.items()]
        choice = " ".join([self._policy(best).text(), *best.approximations])
        lines = [choice, titled_table(f"{len(checks.jobs)} videos held out", cells), "cost: FLOPs over every step's"]
        if self.max_error and self.errors[best].mean() > self.max_error:
            lines.append(f"on these videos the error is above {self.max_error:g}: ask for less, or for more --videos")
        figures = {"max_error": self.max_error, "steps": 1 + sum(best.keep), "held_out": rows}
        return self.under(best.approximations), self._policy(best), figures, lines

    def _explore(self, approximations: tuple[str, ...]) -> Trial:
        if not self.max_error:
            return self._climbed(self._first(self.mean_steps, approximations))
        low, high = 1.0, float(self.steps)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            is_within = self.errors[self._first(middle, approximations)].mean() <= self.max_error
            low, high = (low, middle) if is_within else (middle, high)
        return min(self._first(high, approximations), self._climbed(self._first(low, approximations)), key=self._rank)

    def _first(self, mean: float, approximations: tuple[str, ...]) -> Trial:
        """Among falling, rising and even shares, and the uniform schedules with one step thinned to fit."""
        falling = geometric_shares(mean, self.steps)
        plans = [_changed(x, {}) for x in (falling, falling[::-1], [(mean - 1) / len(falling) for _ in falling])]
        for whole in uniform_plans(math.ceil(mean), self.steps):
            plans += [_changed(whole, {step: mean - math.ceil(mean)}) for step in np.flatnonzero(whole)[-3:]]
        trials = [Trial(plan, NO_REFRESH, approximations) for plan in plans]
        runner = self.under(approximations)
        for refresh in [self.refresh] if self.refresh else [BEST_REFRESH, FIRST_LAYER]:
            with suppress(ValueError):  # the model, its schedule or an 8-bit cache does not take it
                runner.check(self.videos.jobs[0], runner.method(self._policy(trials[0]._replace(refresh=refresh))))
                trials += [trial._replace(refresh=refresh) for trial in trials]
                break
        self._measure(trials, f"plans of {mean:.2f} steps")
        return min(trials, key=self._rank)

    def _climbed(self, best: Trial) -> Trial:
        pairs = [(a, b) for a, b in itertools.permutations(range(self.steps - 1), 2) if abs(a - b) <= 2]
        for move in MOVES:
            plans = [_changed(best.keep, {a: -move, b: move}) for a, b in pairs]
            near = [best._replace(keep=plan) for plan in plans if 0 <= min(plan) <= max(plan) <= 1]
            self._measure(near, f"moving shares by {move}")
            best = min([best, *near], key=self._rank)
        return best

    def _rank(self, trial: Trial) -> tuple[float, float]:
        """The least error for its cost; or the least cost within the error."""
        if self.max_error:
            return max(self.errors[trial].mean() - self.max_error, 0), self.costs[trial]
        return self.errors[trial].mean() / max(self._uniform_errors(trial).mean(), 1e-9), self.costs[trial]

    def _uniform_errors(self, trial: Trial) -> np.ndarray:
        """Each video's under the best uniform schedules, interpolated to the trial's cost."""
        by_video = zip(*map(self.errors.__getitem__, self.uniform), strict=True)
        return np.array([np.interp(self.costs[trial], [self.costs[x] for x in self.uniform], row) for row in by_video])

    def _figures(self, trial: Trial) -> dict[str, Any]:
        errors = self.errors[trial].tolist()
        known = {"steps": estimate([1 + sum(trial.keep)]), "cost": estimate([self.costs[trial]])}
        over_best = ratio_estimate(errors, self._uniform_errors(trial).tolist())
        return known | {"error": estimate(errors), "error_over_best": over_best}

    def _measure(self, trials: Iterable[Trial], label: str) -> None:
        new = [trial for trial in dict.fromkeys(trials) if trial not in self.errors]
        for approximations, same in itertools.groupby(new, lambda trial: trial.approximations):
            policies = {trial: self._policy(trial) for trial in same}
            found = self.videos.same_history(self.under(approximations), list(policies.values()), label)
            for trial, figures in zip(policies, zip(*found, strict=True), strict=True):
                self.errors[trial] = np.array([video["error"] for video in figures])
                self.costs[trial] = figures[0]["cost"]

    def _policy(self, trial: Trial) -> Policy:
        unused = [0.0] * (self.videos.runner.pipe.schedule.steps - self.steps)  # a first chunk may have more steps
        return self.scorer.updated(keep=[*trial.keep, *unused]).with_refresh(trial.refresh)


def _changed(plan: Sequence[float], changes: dict[Any, float]) -> tuple[float, ...]:
    return tuple(round(share + changes.get(step, 0), 3) + 0.0 for step, share in enumerate(plan))  # and never -0.0
