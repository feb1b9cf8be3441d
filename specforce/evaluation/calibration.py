"""`specforce calibrate`: search for a step plan or for thresholds, and save the result as a recipe."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..jobs.environment import versions
from ..jobs.job import Job
from ..jobs.ranks import Ranks
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..jobs.sparing import spares_inputs
from ..methods.recipe import FORMAT, VERSION, moved
from ..pipeline import Pipeline
from ..pipeline.method_spec import NO_REFRESH, TRAINING_FREE, MethodSpec
from ..utils.arithmetic import cdiv
from ..utils.files import check_output
from ..utils.report import Report
from .calibrator import Calibrator, Choice, check_mean_steps, find_thresholds
from .plan_search import Search


@spares_inputs()
def calibrate(
    pipe: Pipeline,
    prompts: Prompts | None = None,
    *,
    mean_steps: float | None = None,
    full: float | None = None,
    max_error: float | None = None,
    consider: Sequence[str] = (),
    refresh: str | None = None,
    method: str | MethodSpec | None = None,
    ratio: float | None = None,
    videos: int = 8,
    output: PathLike = "calibration.json",
    seed: int = 100_000,
    **settings: Any,
) -> Report:
    """Find the best step plan for `mean_steps`, or the cheapest within `max_error`, and save it as a recipe.

    This is `specforce calibrate`. Mean steps do not count the first chunk. With `method`, `full` or `ratio`, it finds
    thresholds instead: those that give `mean_steps`, or `full` passes per video.

    `settings` are the command's other flags: `frames` counts video frames (81) or seconds ("5s"), and `size` pixels. A
    `Pipeline` call counts latents instead.
    """
    spec = MethodSpec.parse(method or TRAINING_FREE).on(pipe)
    output = Path(output)
    check_output(output)
    if not spec.is_open:
        raise ValueError(f"{spec} has no threshold left to calibrate")
    if ratio and len(spec.entry.knobs) != 2:
        raise ValueError(f"--ratio needs the training-free verifier; got {spec.name}")
    if [mean_steps, full, max_error].count(None) != 2:
        raise ValueError("give one aim: --mean-steps, --full or --max-error")
    if method or full or ratio:
        if max_error or consider or refresh:
            raise ValueError(
                "--max-error, --consider and --refresh are for step plans: leave out --method, --full and --ratio"
            )
        study = _Study(JobRunner(pipe, **settings), prompts, seed, videos, output)
        return _calibrate_thresholds(study, spec, mean_steps, full, ratio)
    study = _Study(_shortened(JobRunner(pipe, **settings)), prompts, seed, videos, output)
    return _calibrate_plan(study, spec, mean_steps, max_error, consider, refresh)


@dataclass
class _Study:
    """The videos that a search runs on, and the recipe that it writes."""

    runner: JobRunner
    prompts: Prompts | None
    seed: int
    videos: int  # videos in each trial. Further ones are held out, to check the result
    output: Path

    def jobs(self, held_out: int) -> Sequence[Job]:
        jobs = self.runner.jobs(self.prompts, self.seed, self.videos + held_out)
        self.runner.expect_studied(jobs)
        return jobs

    def run(self, jobs: Sequence[Job], search: Callable[[Calibrator, Calibrator], Choice]) -> Report:
        """Call `search(trials, checks)` under a journal, which lets it resume, and save what it chooses."""
        output = self.output
        folder = output.with_name(f"{output.name}.work")
        with self.runner.journal(folder, self.runner.description(seed=self.seed), Ranks()) as journal:
            trials = Calibrator(self.runner, jobs[: self.videos], journal, Ranks())
            checks = Calibrator(self.runner, jobs[self.videos :], journal, Ranks())
            runner, spec, figures, lines = search(trials, checks)
            options, context = moved(spec.options, runner.context, lambda file: os.path.relpath(file, output.parent))
            entries = {"format": FORMAT, "version": VERSION, **runner.identity, "name": spec.name, "options": options}
            entries |= {"context": context, "precision": runner.precision, "attention": runner.attention}
            setting = runner.setting | {"versions": versions()}
            report = Report(entries | figures | {"setting": setting}, lambda _: "\n".join(lines))
            report.save(output)
            journal.remove()
        return report


def _calibrate_thresholds(
    study: _Study, spec: MethodSpec, mean_steps: float | None, full: float | None, ratio: float | None
) -> Report:
    runner = study.runner
    schedule = runner.pipe.schedule
    first_steps = len(schedule.for_chunk(0, 0).timesteps)
    jobs = study.jobs(held_out=cdiv(study.videos, 2))
    if full is not None:
        dense_chunks = int(spec.options.get("full_first_chunk", True) and not runner.prefix_frames)
        chunks = (runner.options["frames"] - runner.prefix_frames) // runner.window.chunk
        mean_steps = (full - dense_chunks * first_steps) / (chunks - dense_chunks)
    assert mean_steps is not None
    wanted = check_mean_steps(mean_steps, schedule.later_steps)
    runner.check(jobs[0], runner.method(spec.turned(runner.pipe, 0)))
    return study.run(jobs, lambda trials, checks: find_thresholds(spec, wanted, ratio, trials, checks))


def _calibrate_plan(
    study: _Study,
    spec: MethodSpec,
    mean_steps: float | None,
    max_error: float | None,
    consider: Sequence[str],
    refresh: str | None,
) -> Report:
    runner = study.runner
    jobs = study.jobs(held_out=study.videos)
    wanted = 0 if mean_steps is None else check_mean_steps(mean_steps, runner.pipe.schedule.later_steps)
    scorer = spec.turned(runner.pipe, 0)

    # Report a mistake now, before the long search.
    runner.check(jobs[0], runner.method(scorer.updated(budget=wanted or 1).with_refresh(refresh or NO_REFRESH)))
    runner.under(runner.approximations).request(jobs[0])
    for option in consider:
        runner.under([*runner.approximations, option]).request(jobs[0])

    def search(trials: Calibrator, checks: Calibrator) -> Choice:
        return Search(trials, scorer, refresh, wanted, max_error).run(consider, checks)

    return study.run(jobs, search)


def _shortened(runner: JobRunner) -> JobRunner:
    """Stop videos of the default length one chunk after their window is full: later chunks see no more history."""
    window = runner.window
    enough = runner.prefix_frames + (cdiv(window.size or runner.pipe.frames, window.chunk) + 1) * window.chunk
    if runner.frames is None and enough < runner.options["frames"]:
        return replace(runner, frames=runner.pipe.preset.units.video_frames(enough))
    return runner
