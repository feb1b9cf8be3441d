"""`specforce eval`: the speed and error of verifiers and methods, beside baselines of equal cost."""

import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from ..jobs.job import Job, digest, vbench_names
from ..jobs.ranks import Ranks
from ..jobs.runner import FEWER_FRAMES, JobRunner, PathLike, Prompts
from ..jobs.sparing import spares_inputs
from ..methods.catalogue import find_function
from ..methods.recipe import BEST_REFRESH
from ..pipeline import Pipeline
from ..pipeline.method_spec import DEFAULT_SPEC, NO_REFRESH, TRAINING_FREE, MethodSpec, source_file
from ..pipeline.writing import check_video_output
from ..sampling.speculative import SpeculativeForcing
from ..utils.files import content_digest
from ..utils.report import Report
from . import metrics, summary
from .calibrator import Calibrator, check_mean_steps
from .comparison import DENSE, Comparison, Figures, Row, uniform_label
from .plan_search import uniform_plans

LEVELS = (1.7, 2.5)
CALIBRATION_SEEDS = 100_000  # the offset of the calibration videos' seeds from the evaluation's
SHARE = 0.7  # of a chunk's tokens must have converged under the chunk-wise baseline; the best value in docs/quality.md
WRITTEN_FILES = ("report.*", "videos/*/*", "side-by-side/*/*")  # in the output folder


@spares_inputs(*WRITTEN_FILES)
def evaluate(
    pipe: Pipeline,
    prompts: Prompts | None = None,
    *,
    methods: Sequence[str | MethodSpec] = (DEFAULT_SPEC, TRAINING_FREE),
    mean_steps: Sequence[float] | None = None,
    videos: int | None = None,
    calibration_videos: int = 8,
    refresh: str | None = None,
    quality: Sequence[str | metrics.Quality] = (),
    lpips: bool = False,
    format: str | None = None,
    side_by_side: int = 2,
    output: PathLike = "eval",
    seed: int = 0,
    group: Any = None,
    **settings: Any,
) -> Report:
    """Measure the speed and error of `methods`, beside baselines of equal cost. This is `specforce eval`.

    The report, its plot and the videos go into the folder `output`, from which a second call resumes. Every row but the
    reference runs under `context`, `attention` and `precision`.

    `settings` are the command's other flags: `frames` counts video frames (81) or seconds ("5s"), and `size` pixels. A
    `Pipeline` call counts latents instead.
    """
    output = Path(output)
    format = format or ("mp4" if importlib.util.find_spec("av") else "gif")
    check_video_output(f".{format}")
    qualities = _qualities(quality or [pipe.preset.quality or metrics.sharpness])
    fidelities: dict[str, metrics.Fidelity] = {"psnr": metrics.psnr, "ssim": metrics.ssim}
    if lpips:
        fidelities["lpips"] = metrics.load_lpips(pipe.model.device)
    steps = pipe.schedule.later_steps
    levels = mean_steps or (LEVELS if max(LEVELS) <= steps else [(1 + steps) / 2])
    levels = [check_mean_steps(level, steps) for level in dict.fromkeys(levels)]

    runner = JobRunner(pipe, **settings)
    jobs = runner.jobs(prompts, seed, videos)
    trial_jobs = runner.jobs(prompts, seed + len(jobs) + CALIBRATION_SEEDS, calibration_videos)
    runner.expect_studied([*trial_jobs, *jobs])
    pipe.check_pixels_fit(runner.request(trial_jobs[0]), FEWER_FRAMES)
    named = list(methods)
    if runner.exact is not runner:
        named.append("none")  # this row shows the error of the approximations alone
    specs = list({str(spec): spec for spec in (MethodSpec.parse(name).on(pipe) for name in named)}.values())
    refreshed = _refreshed(runner, trial_jobs[0], specs, refresh)

    ranks = Ranks(group)
    description = runner.description(seed=seed)
    judges = [f"{name} {content_digest(source_file(judge))}" for name, judge in qualities.items()] if quality else None
    choices = {"mean_steps": levels, "quality": judges, "lpips": lpips, "format": format, "side_by_side": side_by_side}
    choices |= {"method": [spec.key for spec in specs + refreshed], "prompts": digest(repr(jobs + trial_jobs))}
    ranks.check_same(description | choices)
    with runner.journal(output / ".journal", description, ranks) as journal:
        calibrator = Calibrator(runner, trial_jobs, journal, ranks)
        # Each group has its own entries in the journal, which serve a later call that changes another group.
        groups = [
            method_rows(specs, levels, calibrator, with_baselines=True),
            method_rows(refreshed, levels, calibrator, with_baselines=False),
            yardstick_rows(levels, calibrator),
        ]
        rows = [row for group in groups for row in group]
        runner.exact.warm_up(jobs[0], SpeculativeForcing(None))
        for row in rows:
            runner.warm_up(jobs[0], row.method, row.spec.clean_pass)
        paired = {job.name for job in jobs[: max(side_by_side, 0)]}
        names = vbench_names(jobs, ignores_case=(output / ".JOURNAL").exists())
        suffix = None if format == "none" else f".{format}"
        comparison = Comparison(runner, rows, fidelities, qualities, output, suffix, paired, names)

        parts = []
        # A key names all that its figures depend on, including the device that timed them.
        for group in filter(None, groups):
            labels = [
                (row.label, row.spec.key + (repr(pipe.verifier) if row.spec.name == "default" else "")) for row in group
            ]
            key = repr((labels, list(fidelities), judges, format, runner.setting["device"], *runner.approximations))
            keyed_jobs = {f"{key} {job.key} {job.name in paired}": job for job in jobs}
            parts.append(ranks.share(keyed_jobs, replace(comparison, rows=group), journal, "evaluating"))
        results = [reduce(_joined, video) for video in zip(*parts, strict=True)]
        report = summary.make_report(runner, rows, list(qualities), jobs, results, levels)
        if ranks.rank == 0:
            summary.save(report, output)
    return report


def _qualities(judges: Sequence[str | metrics.Quality]) -> dict[str, metrics.Quality]:
    """Return the quality functions by name, without their modules."""
    qualities: dict[str, metrics.Quality] = {}
    for judge in judges:
        name = judge.replace(":", ".").rpartition(".")[2] if isinstance(judge, str) else judge.__name__
        if name in (*qualities, *summary.COLUMNS, *summary.RATIOS):
            raise ValueError(f"a quality function cannot be named {name}, which is a column already")
        qualities[name] = find_function(judge) if isinstance(judge, str) else judge
    return qualities


def _refreshed(runner: JobRunner, job: Job, specs: list[MethodSpec], refresh: str | None) -> list[MethodSpec]:
    """Return each spec that leaves stale keys, with `refresh` added; by default the model's own maps, if it has any.

    Every spec is also checked here, since a mistake would otherwise show after hours of calibration.
    """

    def checked(spec: MethodSpec) -> Row:
        guess = spec.turned(runner.pipe, 0) if spec.is_open else spec
        row = Row(spec.text(), spec, runner.method(guess))
        runner.check(job, row.method, spec.clean_pass)
        return row

    stale = [row.spec for row in map(checked, specs) if row.leaves_stale_keys]
    stale = [spec for spec in stale if "refresh" not in spec.options]
    if str(refresh).lower() == NO_REFRESH or not (refresh or runner.pipe.refresh_maps):
        return []
    if refresh and not stale:
        wanted = "a token-wise verifier that is no oracle and has no refresh yet"
        raise ValueError(f"--refresh needs {wanted}; got {', '.join(map(str, specs))}")
    try:
        return [checked(spec.with_refresh(str(refresh or BEST_REFRESH))).spec for spec in stale]
    except ValueError as error:  # the maps are for another schedule or KV cache
        if refresh:
            raise
        warnings.warn(f"there are no rows with a refresh, since {error}", stacklevel=1)
        return []


def _joined(figures: Figures, more: Figures) -> Figures:
    """Join one video's rows from two comparisons. Each timed its own dense rollout, so times are put on one scale."""
    rows = dict(figures)
    for label, row in more.items():
        scales = {name: figures[DENSE][name] / more[DENSE][name] for name in ("seconds", "denoising_seconds")}
        rows.setdefault(label, row | {name: row[name] * scale for name, scale in scales.items()})
    return rows


def method_rows(
    specs: list[MethodSpec], levels: Sequence[float], calibrator: Calibrator, with_baselines: bool
) -> list[Row]:
    """Return a row for each spec without thresholds at each level of mean steps, then one for each other spec.

    The first verifier at each level gets the baselines.
    """
    rows = []
    look_alike = len({spec.text() for spec in specs}) < len(specs)
    for level in [*levels, None]:
        chosen = [spec for spec in specs if spec.is_open == (level is not None)]
        first_verifier = next((spec for spec in chosen if spec.is_verifier and with_baselines), None)
        cost = "" if level is None else f" @{level:g}"
        for spec in chosen:
            label = (str(spec) if look_alike else spec.text()) + cost
            tuned = spec if level is None else calibrator.calibrated(calibrator.fitted(spec)[0], level)[0]
            baselines = (f"uniform steps{cost}", f"random depths{cost}") if spec is first_verifier else None
            rows.append(Row(label, tuned, calibrator.runner.method(tuned), baselines, level))
    return rows


def yardstick_rows(levels: Sequence[float], calibrator: Calibrator) -> list[Row]:
    """Return rows for the best uniform schedule of each number of steps, and for the chunk-wise rule at each level."""
    pipe = calibrator.runner.pipe
    steps = pipe.schedule.later_steps
    rows = []
    for count in range(1, steps):  # which steps to run on every token, for the least error on the calibration videos
        patterns = ["F" + "".join("F" if share else "-" for share in plan) for plan in uniform_plans(count, steps)]
        same = [MethodSpec("naive", {"schedule": pattern}) for pattern in patterns]
        videos = calibrator.same_history(calibrator.runner, same, f"choosing {count} steps") if same[1:] else []
        best = min(same, key=lambda x: sum(row[same.index(x)]["error"] for row in videos))
        rows.append(Row(uniform_label(count), best, best.method(pipe)))
    for level in levels:
        spec, _ = calibrator.calibrated(TRAINING_FREE.updated(share=SHARE), level)
        rows.append(Row(f"chunk-wise @{level:g}", spec, spec.method(pipe), level=level))
    return rows
