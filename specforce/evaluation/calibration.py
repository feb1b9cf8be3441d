"""`specforce calibrate`: it runs one of the two searches, and keeps the result as a recipe."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..jobs.ranks import Ranks
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..methods.recipe import FORMAT, VERSION, moved
from ..pipeline import Pipeline
from ..pipeline.policies import NO_REFRESH, TRAINING_FREE, Policy
from ..utils.arithmetic import cdiv
from ..utils.files import check_output
from ..utils.report import Report
from .calibrator import (
    Calibrator,
    check_mean_steps,
    find_thresholds,
)
from .plan_search import Search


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
    held_out = videos if finds_plan else cdiv(videos, 2)
    jobs = runner.jobs(prompts, seed, videos + held_out)
    runner.expect_studied(jobs)
    if full is not None:
        whole = policy.options.get("full_first_chunk", True) and not runner.given  # chunks that take every step
        chunks = (runner.options["frames"] - runner.given) // window.chunk
        mean_steps = (full - whole * pipe.schedule.steps) / (chunks - whole)
    wanted = 0 if mean_steps is None else check_mean_steps(mean_steps, pipe.schedule.steps)
    guess = policy.turned(pipe, 0)
    tried = guess.updated(budget=wanted or 1).with_refresh(refresh or NO_REFRESH) if finds_plan else guess
    runner.check(jobs[0], runner.method(tried))
    if finds_plan:  # a mistake should not wait for the search
        runner.under(runner.approximations).request(jobs[0])
        for option in consider:
            runner.under([*runner.approximations, option]).request(jobs[0])

    with runner.journal(output.with_name(f"{output.name}.work"), runner.description(seed=seed), Ranks()) as journal:
        trials, checks = (Calibrator(runner, part, journal, Ranks()) for part in (jobs[:videos], jobs[videos:]))
        if finds_plan:
            runner, policy, figures, lines = Search(trials, guess, refresh, wanted, max_error).run(consider, checks)
        else:
            runner, policy, figures, lines = find_thresholds(policy, wanted, ratio, trials, checks)
        options, context = moved(policy.options, runner.context, lambda file: os.path.relpath(file, output.parent))
        entries = {"format": FORMAT, "version": VERSION, **runner.identity, "name": policy.name, "options": options}
        entries |= {"context": context, "precision": runner.precision, "attention": runner.attention}
        report = Report(entries | figures | {"setting": runner.setting}, lambda _: "\n".join(lines))
        report.save(output)
        journal.remove()
    return report
