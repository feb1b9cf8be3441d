"""Does token-wise commitment do better on some of the four steps than on all? python benchmarks/which_steps.py MODEL

Each row runs on the chunks of a dense rollout, with its history and its noise. The result is CSV.
"""

import argparse
import csv
import statistics
import sys
from dataclasses import dataclass

import numpy as np

from specforce import Pipeline, Schedule
from specforce.engine.video import Video
from specforce.evaluation.metrics import SameHistory
from specforce.generation import as_method
from specforce.method import Denoised, Method, Noise
from specforce.verifiers import FixedBudget, TrainingFree, Verifier

UNIFORM = ((1,), (1, 3), (1, 4), (1, 3, 4))
BUDGETS = {(1, 2, 3, 4): (1.5, 2, 2.5), (1, 3, 4): (2,), (1, 4): (1.5,)}


@dataclass(frozen=True, eq=False)
class OnSteps(Method):
    """The sampler on these steps of the schedule, each with its own noise."""

    steps: tuple[int, ...]
    verifier: Verifier | None = None

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        steps = self.steps if video.start else (1,)  # the first chunk is not scored
        columns = schedule.timesteps, schedule.sigmas, schedule.noise_sigmas
        shorter = Schedule(*([column[step - 1] for step in steps] for column in columns))
        verifier = self.verifier if video.start else None
        return as_method(verifier).denoise(video, lambda index: noise(steps[index] - 1), shorter)


def rows() -> dict[tuple[str, tuple[int, ...], float], Method]:
    methods = {("uniform", steps, len(steps)): OnSteps(steps) for steps in UNIFORM}
    for steps, budgets in BUDGETS.items():
        for budget in budgets:
            verifier = FixedBudget.for_mean_steps(TrainingFree(), budget, len(steps))
            methods["fixed budget", steps, budget] = OnSteps(steps, verifier)
    return methods


def main(model: str, videos: int, frames: int) -> None:
    pipe = Pipeline.from_pretrained(model)
    methods = rows()
    errors = {row: [] for row in methods}
    for number in range(videos):
        probe = SameHistory(methods, {}, seed=0)
        pipe(pipe.prompts[number % len(pipe.prompts)], frames=frames, seed=1000 + number, method=probe)
        for row in methods:
            errors[row].append(probe.figures(row)["error"])

    means = {row: statistics.fmean(values) for row, values in errors.items()}
    best = [min(means["uniform", steps, count] for steps in UNIFORM if len(steps) == count) for count in (1, 2, 3)]
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["rule", "steps", "mean_steps", "error", "standard_error", "over_best_uniform"])
    for (name, steps, budget), values in errors.items():
        error = statistics.fmean(values)
        figures = error, statistics.stdev(values) / videos**0.5, error / np.interp(budget, (1, 2, 3), best)
        table.writerow([name, " ".join(map(str, steps)), budget, *(f"{figure:.3f}" for figure in figures)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("demo", "demo-pan"))
    parser.add_argument("--videos", type=int, default=12)
    parser.add_argument("--frames", type=int, default=9)
    main(**vars(parser.parse_args()))
