"""Finding the thresholds that give a wanted cost, and the file that keeps them."""

import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..bench.report import Report
from ..engine import Request, Video
from ..generation import Result
from ..jobs.job import Job
from ..jobs.journal import Journal, Ranks
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..methods import TeaCache
from ..methods.step_pattern import State, Step, embed, full_pass, indicator
from ..pipeline import Pipeline
from ..pipeline.policies import DEFAULT_POLICY, Policy
from ..utils.files import check_output

FORMAT = "specforce-calibration"
TOLERANCE = 0.02  # of mean steps
MOST_TRIALS = 10
WIDEST = 8.0  # the largest amount by which the knobs turn, either way


def calibrate(
    pipe: Pipeline,
    prompts: Prompts | None = None,
    *,
    mean_steps: float | None = None,
    full: float | None = None,
    method: str | Policy = DEFAULT_POLICY,
    ratio: float | None = None,
    videos: int = 8,
    output: PathLike = "calibration.json",
    seed: int = 100_000,
    **settings: Any,
) -> Report:
    """`specforce calibrate`: the thresholds that give `mean_steps` after the first chunk, or `full` passes a video."""
    policy = Policy.parse(method)
    output = Path(output)
    check_output(output)
    if not policy.is_open:
        raise ValueError(f"{policy} has no threshold left to calibrate")
    if ratio and len(policy.entry.knobs) != 2:
        raise ValueError(f"--ratio needs the training-free verifier; got {policy.name}")
    if (mean_steps is None) == (full is None):
        raise ValueError("give one cost: --mean-steps or --full")
    runner = JobRunner(pipe, **settings)
    jobs = runner.jobs(prompts, seed, videos + -(-videos // 2))  # half as many again are held out
    runner.expect_studied(jobs)
    if full is not None:
        mean_steps = _steps_of(full, policy, runner.request(jobs[0]))
    wanted = check_mean_steps(mean_steps or 0, pipe.schedule.steps)
    runner.check(jobs[0], runner.method(policy.turned(pipe, 0)))

    with runner.journal(output.with_name(f"{output.name}.work"), runner.description(seed=seed), Ranks()) as journal:
        calibrator = Calibrator(runner, jobs[:videos], journal, Ranks())
        policy, r_squared = calibrator.fitted(policy)
        policy, found = calibrator.calibrated(policy, wanted, ratio)
        held_out = replace(calibrator, jobs=jobs[videos:]).steps(policy)
        # Paths are relative, so that the files can be moved together.
        options = policy.options | {name: os.path.relpath(file, output.parent) for name, file in policy.files.items()}
        entries = {"format": FORMAT, "version": 1, **runner.identity, "name": policy.name, "options": options}
        figures = {"wanted_steps": wanted, "steps": found, "held_out_steps": held_out, "r_squared": r_squared}
        text = _text(policy, wanted, found, held_out, r_squared)
        report = Report(entries | figures | {"setting": runner.setting}, lambda _: text)
        report.save(output)
        journal.remove()
    return report


def _steps_of(full_passes: float, policy: Policy, request: Request) -> float:
    """The mean steps after the first chunk that give a video so many passes."""
    chunks = (request.new_frames or 0) // request.layout.window.chunk
    if policy.options.get("full_first_chunk", True) and not request.given:
        return (full_passes - request.config.schedule.steps) / (chunks - 1)
    return full_passes / chunks


def _text(policy: Policy, wanted: float, found: float, held_out: float, r_squared: float | None) -> str:
    lines = [policy.text(), f"{found:.2f} mean steps after the first chunk; {held_out:.2f} on videos held out"]
    if abs(found - wanted) > 2 * TOLERANCE:
        lines.append(f"no threshold gave {wanted:.2f} mean steps, and this one comes nearest")
    if r_squared is not None:
        lines.append(f"the polynomial's R^2 is {r_squared:.2f}")
    return "\n".join(lines)


def later_steps(result: Result) -> float:
    """Mean steps without a video's first chunk, which takes every step: the figure that a long video tends to."""
    return float(result.depths[:, result.given or result.chunk :].double().mean())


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
        method = self.runner.method(policy)

        def trial(job: Job) -> float:
            return later_steps(self.runner.run(job, method, policy.clean_pass))

        return statistics.fmean(self.each_job(policy.key, policy.text(), trial))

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

    def each_job(self, key: str, label: str, work: Callable[[Job], Any]) -> list[Any]:
        """The work's result for every job, from the journal where it has them under `key`."""
        return self.ranks.share({f"{key} {job.key}": job for job in self.jobs}, work, self.journal, label)


def check_mean_steps(wanted: float, steps: int) -> float:
    if not (math.isfinite(wanted) and 0 < wanted <= steps):
        raise ValueError(f"mean steps must be above 0 and at most the schedule's {steps}; got {wanted}")
    return wanted


def read_calibration(path: PathLike, given: Policy | None = None) -> Policy:
    """The file's method, which only its own model takes. The options of `given` replace the file's."""
    path = Path(path)
    try:
        content = Report.load(path, FORMAT)
        policy = _stored_policy(content)
    except ValueError as error:
        raise ValueError(f"{path} is not a valid calibration ({error}); `specforce calibrate` writes one") from None
    policy = policy.updated(**{option: str(path.parent / file) for option, file in policy.files.items()})
    if given is not None and given.name != policy.name:
        raise ValueError(f"{path} is a calibration of {policy.name}; got {given.name}")
    given_options = given.options if given else {}
    for option in policy.entry.code_options:
        if option in policy.options and option not in given_options:
            cure = f"give --method {policy.name}:{option}=... too"
            raise ValueError(f"{path} names a {option}, and a file may not run code: {cure}")
    return replace(policy.updated(**given_options), calibration=(path, content))


def _stored_policy(content: dict[str, Any]) -> Policy:
    if not isinstance(content.get("name"), str) or not isinstance(content.get("options"), dict):
        raise ValueError("it must have a name and options")
    if ":" in content["name"]:
        raise ValueError("it names a class, and a file may not run code")
    if "width" not in content:
        raise ValueError("it must have the width of its model")
    policy = Policy.checked(content["name"], list(content["options"].items()))
    for option, value in policy.options.items():
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"{option} must be a number; got NaN")
    if policy.is_open:
        raise ValueError(f"its options must set {' and '.join(policy.entry.knobs)}")
    return policy
