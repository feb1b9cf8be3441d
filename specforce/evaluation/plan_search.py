"""The search for the step plan with the lowest error for its cost."""

import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..methods.recipe import BEST_REFRESH, FIRST_LAYER
from ..pipeline.method_spec import NO_REFRESH, MethodSpec
from ..utils.report import titled_table
from ..verifiers.fixed import geometric_shares
from .calibrator import (
    Calibrator,
    Choice,
)
from .metrics import estimate, ratio_estimate
from .summary import cell

MAX_SEARCHED_STEPS = 6
MOVES = (0.2, 0.1, 0.05)  # the share of tokens moved from one step to another, in each round of the search
HALVINGS = 4  # bisections of the range of mean steps, in a search for the cheapest plan


def uniform_plans(count: int, steps: int) -> list[tuple[float, ...]]:
    """Return the step plans that run `count` steps on every token.

    For a long schedule there are only two: the first steps, with or without the last.
    """
    choices = list(itertools.islice(itertools.combinations(range(1, steps), count - 1), MAX_SEARCHED_STEPS**2))
    if steps > MAX_SEARCHED_STEPS and count > 1:
        choices = [choices[0], (*choices[0][:-1], steps - 1)]
    return [tuple(float(step in chosen) for step in range(1, steps)) for chosen in choices]


class Trial(NamedTuple):
    keep: tuple[float, ...]
    refresh: str = NO_REFRESH
    approximations: tuple[str, ...] = ()


@dataclass(eq=False)
class Search:
    """Searches step plans by their error on the chunks of exact rollouts.

    It is deterministic, so a journal resumes it.
    """

    videos: Calibrator
    scorer: MethodSpec
    refresh: str | None
    mean_steps: float
    max_error: float | None

    def __post_init__(self) -> None:
        self.steps = self.videos.runner.pipe.schedule.later_steps
        self.under = cache(self.videos.runner.under)
        self.errors: dict[Trial, np.ndarray] = {}  # per video
        self.costs: dict[Trial, float] = {}
        self.uniform: list[Trial] = []  # the best schedule for each count of steps

    def run(self, consider: Sequence[str], checks: Calibrator) -> Choice:
        """Run the search, and check the result on `checks`.

        Each approximation in `consider` is kept only if it helps.
        """
        counts = [list(map(Trial, uniform_plans(count, self.steps))) for count in range(1, self.steps + 1)]
        self._measure(itertools.chain(*counts), "uniform schedules")
        self.uniform = [min(same, key=lambda trial: self.errors[trial].mean()) for same in counts]
        best = self._explore(tuple(self.videos.runner.approximations))
        for option in consider:
            best = min(best, self._explore((*best.approximations, option)), key=self._rank)

        finalists = self._finalists(best)
        self.videos = checks
        self.errors = {}
        if self.max_error:
            best = self._first_within_error(finalists, self.max_error)
        self._measure([best, *self.uniform], "held out")
        uniform = self.uniform[round(sum(best.keep))]
        numbers = [str(step) for step, share in enumerate((1, *uniform.keep), 1) if share]
        rows = {"recipe": self._figures(best), f"best uniform: steps {', '.join(numbers)}": self._figures(uniform)}
        cells = [(label, dict(cell(*figure) for figure in row.items())) for label, row in rows.items()]
        choice = " ".join([self._spec(best).text(), *best.approximations])
        lines = [choice, titled_table(f"{len(checks.jobs)} videos held out", cells), "cost: FLOPs over every step's"]
        figures = {"max_error": self.max_error, "steps": 1 + sum(best.keep), "held_out": rows}
        return self.under(best.approximations), self._spec(best), figures, lines

    def _finalists(self, best: Trial) -> list[Trial]:
        """Return the best trial, and then those with its approximations and less error, the cheapest first."""
        alike = [trial for trial in self.errors if trial.approximations == best.approximations]
        finalists = [best]
        for trial in sorted(alike, key=self.costs.__getitem__):
            if self.errors[trial].mean() < self.errors[finalists[-1]].mean():
                finalists.append(trial)
        every_step = Trial((1.0,) * (self.steps - 1), NO_REFRESH, tuple(self.videos.runner.approximations))
        return [*finalists, every_step]

    def _first_within_error(self, finalists: list[Trial], most: float) -> Trial:
        """Return the first finalist within the bound on held-out videos, where a plan that only just met it often
        fails.
        """
        for trial in finalists:
            self._measure([trial], "held out")
            if self.errors[trial].mean() <= most:
                return trial
        cause = " and ".join(trial.approximations) or "rounding"
        least = self.errors[trial].mean()
        raise ValueError(f"no recipe has an error of at most {most:g}: with {cause}, even every step has {least:.3g}")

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
        """Return the best starting plan: falling, rising or even shares, or a uniform schedule with one step thinned to
        fit.
        """
        falling = geometric_shares(mean, self.steps)
        plans = [_changed(x, {}) for x in (falling, falling[::-1], [(mean - 1) / len(falling) for _ in falling])]
        for whole in uniform_plans(math.ceil(mean), self.steps):
            plans += [_changed(whole, {step: mean - math.ceil(mean)}) for step in np.flatnonzero(whole)[-3:]]
        trials = [Trial(plan, NO_REFRESH, approximations) for plan in plans]
        runner = self.under(approximations)
        refreshes = [self.refresh] if self.refresh else [BEST_REFRESH, FIRST_LAYER]
        for refresh in refreshes:
            with suppress(ValueError):  # the model, its schedule or an 8-bit cache may not support this refresh
                runner.check(self.videos.jobs[0], runner.method(self._spec(trials[0]._replace(refresh=refresh))))
                trials += [trial._replace(refresh=refresh) for trial in trials]
                break
        self._measure(trials, f"plans of {mean:.2f} steps")
        return min(trials, key=self._rank)

    def _climbed(self, best: Trial) -> Trial:
        """Hill-climb from `best`, by moving ever smaller shares between nearby steps."""
        pairs = [(a, b) for a, b in itertools.permutations(range(self.steps - 1), 2) if abs(a - b) <= 2]
        for move in MOVES:
            plans = [_changed(best.keep, {a: -move, b: move}) for a, b in pairs]
            near = [best._replace(keep=plan) for plan in plans if 0 <= min(plan) <= max(plan) <= 1]
            self._measure(near, f"moving shares by {move}")
            best = min([best, *near], key=self._rank)
        return best

    def _rank(self, trial: Trial) -> tuple[float, float]:
        """Return the sort key: the error for the cost or, with `max_error`, the cost within that error."""
        if self.max_error:
            return max(self.errors[trial].mean() - self.max_error, 0), self.costs[trial]
        return self.errors[trial].mean() / max(self._uniform_errors(trial).mean(), 1e-9), self.costs[trial]

    def _uniform_errors(self, trial: Trial) -> np.ndarray:
        """Return each video's error under the best uniform schedules, interpolated to the trial's cost."""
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
            specs = {trial: self._spec(trial) for trial in same}
            found = self.videos.same_history(self.under(approximations), list(specs.values()), label)
            for trial, figures in zip(specs, zip(*found, strict=True), strict=True):
                self.errors[trial] = np.array([video["error"] for video in figures])
                self.costs[trial] = figures[0]["cost"]

    def _spec(self, trial: Trial) -> MethodSpec:
        return self.scorer.updated(keep=list(trial.keep)).with_refresh(trial.refresh)


def _changed(plan: Sequence[float], changes: dict[Any, float]) -> tuple[float, ...]:
    # Adding 0.0 turns -0.0 into 0.0.
    return tuple(round(share + changes.get(step, 0), 3) + 0.0 for step, share in enumerate(plan))
