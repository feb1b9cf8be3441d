"""Summarising an evaluation over all its videos: as JSON with advice, a table, CSV and a plot."""

import importlib.util
import math
import re
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..jobs.environment import kernels_text, versions
from ..jobs.job import Job
from ..jobs.runner import JobRunner
from ..pipeline.method_spec import MethodSpec
from ..utils.report import Report, fitted, plot, titled_table, write_csv
from .comparison import DENSE, Figures, Row, uniform_label
from .metrics import estimate, ratio_estimate

MISS = 0.1  # mean steps by which a row may differ from its budget
Videos = list[Figures]
Rows = dict[str, dict[str, Any]]
COLUMNS = {  # each figure's heading and decimals
    "steps": ("steps", 2),
    "full_passes": ("full", 1),
    "cheap_passes": ("cheap", 1),
    "refresh_steps": ("refresh", 2),
    "end_to_end_fps": ("FPS", 1),
    "fps": ("w/o decoding", 1),
    "speed_up": ("speed-up", 2),
    "denoising_speed_up": ("w/o clean", 2),
    "cost": ("cost", 2),
    "error": ("error", 3),
    "choice_error": ("choice", 3),
    "stale_error": ("stale", 3),
    "error_over_uniform": ("/uniform", 2),
    "error_over_best": ("/best", 2),
    "psnr": ("PSNR", 1),
    "border_ratio": ("border", 2),
    "border_jumps": ("jumps", 2),
    "steps_drift": ("steps drift", 2),
    "ssim": ("SSIM", 3),
    "lpips": ("LPIPS", 3),
}
PLAIN = (*list(COLUMNS)[:6], "cost")  # shown without a standard error
RATIOS = ("seconds", "decoding_seconds", "video_frames", "denoising_seconds", "uniform_error")  # not shown
SHOWN = ("steps", "end_to_end_fps", "speed_up", "cost", "error", "error_over_best", "psnr", "lpips")  # in the text
KEY = (
    "steps: mean denoising steps per token, after the first chunk. FPS counts decoding.\n"
    "speed-up: of the generator alone. cost: FLOPs over those of running every step.\n"
    "error: from the dense chunk, on the same history. PSNR: of free rollouts.\n"
    "/best: the error over that of the best plain schedule with the same FLOPs.\n"
    "± is the standard error over videos. --json and report.csv have more figures."
)


def make_report(
    runner: JobRunner, rows: list[Row], qualities: list[str], jobs: list[Job], results: Videos, levels: Sequence[float]
) -> Report:
    summary = {label: _summary(results, label, runner.pipe.schedule.later_steps) for label in results[0]}
    for row in rows:  # the dense history hides what is lost without a clean pass
        if row.spec.clean_pass:
            continue
        for label in (row.label, *(row.baselines or ())):
            summary[label] |= {name: estimate([]) for name in summary[label] if "error" in name and name in COLUMNS}
    steps = {label: figures["steps"]["mean"] for label, figures in summary.items()}
    missed = [row.label for row in rows if row.level and abs(steps[row.label] - row.level) > MISS]
    usable = {row.label: row.spec for row in rows if not row.is_oracle}
    videos = zip(jobs, results, strict=True)
    kernels = {"precision": runner.precision, "attention": runner.attention}
    more = [f"--{name}={value}" for name, value in kernels.items() if value not in ("native", "auto")]
    more += [f"--context={name}" for name in runner.context]
    switches = [f"--{name}".replace("_", "-") for name in ("other_weights", "relative") if getattr(runner, name)]
    flags = {DENSE: ["--method", "none"]} | {label: [*_flags(spec), *more] for label, spec in usable.items()}
    advice = {label: shlex.join([*own, *switches, *runner.model_flags]) for label, own in flags.items()}
    entries = {
        "format": "specforce-eval",
        "version": 1,
        **runner.setting,
        "versions": versions(),
        "counts_decoding": {"end_to_end_fps": True, "fps": False},
        "qualities": qualities,
        "policies": {row.label: str(row.spec) for row in rows},
        "rows": summary,
        "videos": [{"prompts": job.prompts, "seed": job.seed, "rows": result} for job, result in videos],
        "missed": {label: steps[label] for label in missed},
        "best": best_options(summary, advice, levels),
    }
    return Report(entries, as_text)


def _summary(videos: Videos, label: str, steps: int) -> dict[str, Any]:
    def column(name: str, label: str = label) -> list[Any]:
        return [video[label].get(name) for video in videos]

    names = {name: None for video in videos for figures in video.values() for name in figures}
    frames = column("video_frames")
    times = list(zip(column("seconds"), column("decoding_seconds"), strict=True))
    decoded = all(decoding for _, decoding in times)  # a journal may hold videos whose decoding was not timed
    return {name: estimate(column(name)) for name in names if name not in RATIOS} | {
        "end_to_end_fps": ratio_estimate(frames, list(map(sum, times))) if decoded else estimate([]),
        "fps": ratio_estimate(frames, column("seconds")),
        "speed_up": ratio_estimate(column("seconds", DENSE), column("seconds")),
        "denoising_speed_up": ratio_estimate(column("denoising_seconds", DENSE), column("denoising_seconds")),
        "error_over_uniform": ratio_estimate(column("error"), column("uniform_error")),
        "error_over_best": over_best_uniform(videos, label, steps),
    }


def as_text(report: dict[str, Any]) -> str:
    rows = report["rows"]
    names = [name for name in SHOWN if name in rows[DENSE] and any(row[name]["mean"] for row in rows.values())]
    qualities = [name for name in rows[DENSE] if name not in (*COLUMNS, "same_history_steps")]
    names += [name for name in qualities if any(row[name]["mean"] is not None for row in rows.values())]
    cells = [(label, dict(cell(name, row[name]) for name in names)) for label, row in rows.items()]
    videos = f"{len(report['videos'])} videos of {report['video_frames']} frames"
    setting = f"{report['model']}, {videos}, on {report['device']}; {kernels_text(report)}"
    return "\n\n".join([fitted(setting), titled_table("", cells), KEY, _advice(report)])


def _advice(report: dict[str, Any]) -> str:
    lines = [f"{label} missed its budget: it ran {steps:.2f} mean steps" for label, steps in report["missed"].items()]
    for option in report["best"]:
        lines.append(_option(f"best within {option['mean_steps']:g} mean steps", report, option))
        if plain := option["plain"]:
            lines.append(_option("for their FLOPs, plain fewer steps are as good or better", report, plain))
    return "\n".join(lines)


def _option(title: str, report: dict[str, Any], option: dict[str, Any]) -> str:
    """Describe a row. Its flags stay on one line, so that they can be copied."""
    row = report["rows"][option["row"]]
    error, steps, speed_up = (row[name]["mean"] for name in ("error", "steps", "speed_up"))
    figures = f"error {error:.3f} at {steps:.2f} steps, {speed_up:.2f}x as fast"
    return fitted(f"{title}: {option['row']} ({figures})") + f"\n    {option['flags']}"


def cell(name: str, figure: dict[str, float | None]) -> tuple[str, str]:
    heading, decimals = COLUMNS.get(name, (name, 3))
    mean, error = ("" if figure[part] is None else f"{figure[part]:.{decimals}f}" for part in ("mean", "error"))
    return heading, f"{mean}±{error.removeprefix('0')}" if error and name not in PLAIN else mean


def save(report: Report, folder: Path) -> None:
    report.save(folder / "report.json")
    names = list(report["rows"][DENSE])
    lines = [["version", "row", *(name + part for name in names for part in ("", " standard error"))]]
    for label, row in report["rows"].items():
        lines.append([report["version"], label, *(row[name][part] for name in names for part in ("mean", "error"))])
    write_csv(folder / "report.csv", lines)
    if importlib.util.find_spec("matplotlib"):
        save_plot(report, folder / "report.png")
    else:
        warnings.warn("there is no plot without matplotlib: pip install matplotlib, and run this again", stacklevel=1)


def save_plot(report: dict[str, Any], path: Path) -> None:
    """Plot fidelity against time. Rows that differ only in their cost are joined by a line."""
    families: dict[str, list[dict[str, Any]]] = {}
    for label, row in report["rows"].items():
        if label != DENSE:
            families.setdefault(re.sub(r" @?[\d.]+$", "", label), []).append(row)
    titles = {"error": "error on the same history (lower is better)", "psnr": "PSNR of free rollouts, dB"}
    with plot(path, 11, 4.2 + 0.2 * math.ceil(len(families) / 3)) as figure:
        for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            for i, (family, rows) in enumerate(families.items()):
                known = [(row["speed_up"]["mean"], row[name]) for row in rows if row[name]["mean"] is not None]
                if points := sorted((1 / speed_up, y["mean"], y["error"] or 0) for speed_up, y in known):
                    style = {"color": f"C{i}", "marker": "os^D"[i // 10 % 4], "capsize": 2, "linewidth": 1}
                    axes.errorbar(*zip(*points, strict=True), label=family if name == "psnr" else None, **style)
            axes.set(xlabel="measured generator time, as a share of the dense sampler's", ylabel=title)
        figure.suptitle(f"{report['model']} on {report['device']}")
        figure.legend(loc="outside lower center", ncols=3, fontsize="small")


def over_best_uniform(videos: Videos, label: str, steps: int) -> dict[str, float | None]:
    """Return a row's error over that of the best uniform schedules, interpolated to its FLOPs (with any refresh)."""
    errors = []
    for video in videos:
        figures = video[label]
        cost = figures["same_history_steps"] + figures.get("refresh_steps", 0)
        uniform = [video[uniform_label(count)]["error"] for count in range(1, steps)]
        every_step = video["none"]["error"] if "none" in video else 0
        errors.append(float(np.interp(cost, range(1, steps + 1), [*uniform, every_step])))
    return ratio_estimate([video[label]["error"] for video in videos], errors)


def best_options(rows: Rows, flags: dict[str, str], budgets: Sequence[float]) -> list[dict[str, Any]]:
    """Return, for each budget of mean steps, the row within it that has the least error, and its flags.

    The uniform schedule within the budget is offered as `plain`, unless that row beats uniform schedules by a standard
    error.
    """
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


def _flags(spec: MethodSpec) -> list[str]:
    """Return the flags that select a spec.

    Refresh maps get their own flag, where a comma in a file name is harmless.
    """
    if "refresh" in spec.files:
        return ["--method", str(spec.without("refresh")), f"--refresh={spec.options['refresh']}"]
    return ["--method", str(spec)]
