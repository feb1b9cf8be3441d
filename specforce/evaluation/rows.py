"""An evaluation's rows: those asked for, and the simple ways to save steps, which a verifier must beat."""

import itertools
import statistics
from collections.abc import Sequence

from ..jobs.job import Job
from ..pipeline.policies import DEFAULT_POLICY, Policy
from .calibration import Calibrator
from .comparison import Row
from .same_history import SameHistory

SHARE = 0.7  # of a chunk's tokens that must have converged: the best rule of the study in docs/quality.md
MAX_SEARCHED_STEPS = 6


def method_rows(
    policies: list[Policy], levels: Sequence[float], calibrator: Calibrator, with_baselines: bool
) -> list[Row]:
    """A row for each open policy at each level of mean steps, then one for each other policy.

    The first verifier at each level gets the baselines.
    """
    rows = []
    distinct = {str(policy): policy for policy in policies}
    look_alike = len({policy.text() for policy in policies}) < len(distinct)
    for level in [*levels, None]:
        chosen = [policy for policy in distinct.values() if policy.is_open == (level is not None)]
        first_verifier = next((policy for policy in chosen if policy.is_verifier and with_baselines), None)
        cost = "" if level is None else f" @{level:g}"
        for policy in chosen:
            label = (str(policy) if look_alike else policy.text()) + cost
            tuned = policy if level is None else calibrator.calibrated(calibrator.fitted(policy)[0], level)[0]
            baselines = (f"uniform steps{cost}", f"random depths{cost}") if policy is first_verifier else None
            rows.append(Row(label, tuned, tuned.method(calibrator.runner.pipe), baselines, level))
    return rows


def uniform_label(steps: int) -> str:
    return f"best uniform {steps}"


def yardstick_rows(levels: Sequence[float], calibrator: Calibrator) -> list[Row]:
    """The best schedule for each whole count of steps, and the chunk-wise rule at each level of mean steps."""
    pipe = calibrator.runner.pipe
    steps = len(pipe.schedule.timesteps)
    policies = {uniform_label(count): _best_schedule(count, steps, calibrator) for count in range(1, steps)}
    rows = [Row(label, policy, policy.method(pipe)) for label, policy in policies.items()]
    for level in levels:
        policy, _ = calibrator.calibrated(DEFAULT_POLICY.updated(share=SHARE), level)
        rows.append(Row(f"chunk-wise @{level:g}", policy, policy.method(pipe), level=level))
    return rows


def _best_schedule(count: int, steps: int, calibrator: Calibrator) -> Policy:
    """Which `count` of the steps to run on every token, for the least error on the calibration videos."""
    policies = {pattern: Policy("naive", {"schedule": pattern}) for pattern in _patterns(count, steps)}
    if len(policies) == 1:
        return next(iter(policies.values()))
    methods = {pattern: policy.method(calibrator.runner.pipe) for pattern, policy in policies.items()}

    def errors(job: Job) -> dict[str, float]:
        probe = SameHistory(methods, {}, job.seed)
        calibrator.runner.run(job, probe)
        return {pattern: probe.figures(pattern)["error"] for pattern in methods}

    videos = calibrator.each_job(f"schedules of {count}", f"choosing {count} steps", errors)
    return policies[min(policies, key=lambda pattern: statistics.fmean(video[pattern] for video in videos))]


def _patterns(count: int, steps: int) -> list[str]:
    """All that start with the first step. Of a long schedule's, only the first steps with or without the last."""
    choices = list(itertools.combinations(range(1, steps), count - 1))
    if steps > MAX_SEARCHED_STEPS and count > 1:
        choices = [choices[0], (*choices[0][:-1], steps - 1)]
    return ["".join("F" if step in (0, *chosen) else "-" for step in range(steps)) for chosen in choices]
