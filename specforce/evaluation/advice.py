"""What an evaluation's figures mean for its user: which rows missed their budget, and what to use."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..pipeline.policies import Policy
from .comparison import DENSE, Figures
from .metrics import ratio_estimate
from .rows import uniform_label

MISS = 0.1  # mean steps by which a row may differ from its budget
Rows = dict[str, dict[str, Any]]


def over_best_uniform(videos: list[Figures], label: str, steps: int) -> dict[str, float | None]:
    """A row's error over that of the best uniform schedules, interpolated to its FLOPs, a refresh's included."""
    errors = []
    for video in videos:
        figures = video[label]
        cost = figures["same_history_steps"] + figures.get("refresh_steps", 0)
        uniform = [video[uniform_label(count)]["error"] for count in range(1, steps)]
        errors.append(float(np.interp(cost, range(1, steps + 1), [*uniform, 0])))
    return ratio_estimate([video[label]["error"] for video in videos], errors)


def best_options(rows: Rows, policies: dict[str, Policy], budgets: Sequence[float]) -> list[dict[str, Any]]:
    """For each budget of mean steps, the row within it that has the least error, and its flags.

    The uniform schedule within the budget is its `plain` alternative, unless it beats such by a standard error.
    """
    flags = {DENSE: "--method none"} | {label: _flags(policy) for label, policy in policies.items()}
    judged = [label for label in flags if rows[label]["error"]["mean"] is not None]
    options = []
    for budget in budgets:
        if within := [label for label in judged if rows[label]["steps"]["mean"] <= budget + MISS]:
            best = min(within, key=lambda label: rows[label]["error"]["mean"])
            ratio = rows[best]["error_over_best"]
            uniform = uniform_label(math.floor(budget + MISS))
            ties = uniform in flags and uniform != best and (ratio["mean"] or 0) + (ratio["error"] or 0) >= 1
            plain = {"row": uniform, "flags": flags[uniform]} if ties else None
            options.append({"mean_steps": budget, "row": best, "flags": flags[best], "plain": plain})
    return options


def _flags(policy: Policy) -> str:
    """Maps get a flag of their own, where a comma in their name is no separator."""
    options = dict(policy.options)
    maps = [f"--refresh={options.pop('refresh')}"] if "refresh" in policy.files else []
    return shlex.join(["--method", str(replace(policy, options=options)), *maps])
