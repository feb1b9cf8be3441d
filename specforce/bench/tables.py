"""A benchmark's report, measured or projected: as text, as a plot, and beside an earlier one."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..engine import FOUR_STEPS
from ..jobs.environment import kernels_text
from ..utils.description import describe
from ..utils.report import Report, plot, titled_table

SPANS = {"whole_clip": "whole clip", "full_window": "full window"}
BASELINES = {"plain": "plain PyTorch", "compiled": "plain PyTorch, compiled"}
Entries = dict[str, Any]
FORMAT = "specforce-bench"
STANDARD_ERRORS = 3  # of a difference, beyond which it counts
LEAST_NOISE = 0.01  # repeats within a run do not show what drifts between runs
SETTINGS = (
    "device", "versions", "dtype", "precision", "backend", "attention", "context", "refresh_maps", "ranks", "graphs",
    "model", "config", "window", "batch", "latent_frames", "pixels", "timesteps", "first_chunk_timesteps",
)  # fmt: skip
IMPLIED = {  # in a report of an earlier release
    "precision": "native",
    "attention": "auto",
    "context": (),
    "refresh_maps": None,
    "ranks": 1,
    "timesteps": list(FOUR_STEPS.timesteps),
    "first_chunk_timesteps": "replayed like the other chunks",
}

Speeds = dict[str, tuple[float, float | None]]  # by name: FPS, and its standard error over it if that is known


def label(run: Entries) -> str:
    return run.get("name") or run.get("method") or f"{run['mean_steps']:.2f} steps"


def rollouts(report: Entries) -> list[tuple[str, Entries]]:
    """The baselines and then our own, each with its label."""
    baselines = [(title, report[name]) for name, title in BASELINES.items() if name in report]
    return baselines + [(label(run), run) for run in report.get("runs", [])]


def as_text(report: Entries) -> str:
    """Of a whole report, or of as much as a stopped run has."""
    ending = "" if report.get("complete", True) else "stopped early: the rest was not measured"
    tables = (titled_table(title, rows) for title, rows in _tables(report))
    comparison = report.get("comparison", {"settings": {}, "unmatched": []})
    others = [f"another setting: {name} was {a} and is now {b}" for name, (a, b) in comparison["settings"].items()]
    others += [f"in only one of the reports: {name}" for name in comparison["unmatched"]]
    return "\n\n".join(filter(None, [_setting(report), *tables, "\n".join(others), ending]))


def _setting(report: Entries) -> str:
    if report.get("projection"):
        machine = (
            "A projection, not a measurement: the most that any kernels could reach at the card's stated rates.\n"
            "{card[name]}: {card[tflops]} TFLOP/s, {card[terabytes_a_second]} TB/s; {precision}, attention {attention}"
            "; context {context}"
        )
    else:
        machine = "{device}; {kernels_text}, graphs {graphs}, ranks {ranks}; median of {repeats}"
    workload = (
        "{model}: {config[num_layers]} layers of width {config[dim]}; refresh {refresh_maps}; "
        "window {window[chunk]},{window[sink]},{window[size]}\n"
        "{batch} x {video_frames} video frames ({latent_frames} latent) at {pixels[0]}x{pixels[1]}\n"
    )
    counted, left_out = (
        ", ".join(name for name, x in report["counted"].items() if x is kind) for kind in (True, False)
    )
    setting = f"{machine}\n{workload}".format(**report, kernels_text="dtype" in report and kernels_text(report))
    return setting + f"the generator's FPS counts: {counted}; and not: {left_out}".replace("_", " ")


def _tables(report: Entries) -> Iterator[tuple[str, list[tuple[str, Entries]]]]:
    """Each one's title and rows. The headline comes first."""

    def speed(run: Entries, span: str) -> Entries:
        return {"FPS": run["fps"][span], "+-": run["fps_error"][span], "steps": run["mean_steps"]}

    def without(entries: Entries, *names: str) -> Entries:
        left_out = "name", "method", "mean_steps", "clip_mean_steps", *names
        return {name: value for name, value in entries.items() if name not in left_out}

    if end_to_end := report.get("end_to_end"):
        rows = []
        for run in end_to_end["runs"]:
            shares = {name: stage["share"] for name, stage in run["stages"].items()}
            rows.append((label(run), without(run, "stages") | shares))
        encoding = "to MP4" if "encoding" in shares else "no MP4 encoding"
        yield f"decoding counted ({end_to_end['decoder']}; {encoding})", rows
    yield "decoding a chunk", list(report.get("decoders", {}).items())
    runs = rollouts(report)
    for span, name in SPANS.items():
        rows = []
        for title, run in (pair for pair in runs if pair[1]["fps"][span]):
            limit = run.get("limit", {}).get(span, {})
            beside = {"projected limit": limit.get("fps"), "of it": limit.get("share")}
            gains = run.get(span, {}) | {"long video": run.get("ideal_long_video")}
            rows.append((title, speed(run, span) | gains | beside))
        yield f"{name}, decoding not counted", rows
    for key, title in (("step_shares", "share of a chunk"), ("chunk_ms", "chunk latency, ms"), ("chunk", "its work")):
        yield title, [(name, run[key]) for name, run in runs if key in run]

    engines = report.get("engines", [])
    yield "live streams, decoding not counted", [(label(each), without(each, "streams")) for each in engines]
    yield "each stream", [(label(each), stream) for each in engines for stream in each["streams"]]
    stages = [(label(x), speed(x, "whole_clip") if "fps" in x else without(x)) for x in report.get("ablation", [])]
    yield "ablation, decoding not counted", stages
    yield "time by kernel", [(each["name"][:60], without(each)) for each in report.get("kernels", [])[:10]]
    for key in ("refresh", "small_pass"):
        yield "", [(key.replace("_", " "), report[key])] if key in report else []
    start = {name: report.get(name) for name in ("cold_start_s", "warm_up_s", "peak_memory_bytes")}
    yield "", [("cold start", start)] if "cold_start_s" in report else []
    checks = report.get("checks", [])
    yield "check", [(each["name"], {"error": each["error"], "": "ok" if each["ok"] else "WRONG"}) for each in checks]
    if comparison := report.get("comparison"):
        title = f"beside {comparison['file']}; only end to end counts decoding"
        yield title, [(each["name"], without(each)) for each in comparison["figures"]]


def save_plot(report: Entries, path: Path) -> None:
    """FPS against mean steps, beside what the saved FLOPs would ideally give."""
    runs = sorted((run for run in report["runs"] if not run.get("method")), key=lambda run: run["mean_steps"])
    steps = [run["mean_steps"] for run in runs]
    others = [(name, run) for name, run in rollouts(report) if run not in runs]
    machine = f"projected limit of {report['card']['name']}" if report.get("projection") else report["device"]
    with plot(path, 6.4, 4) as figure:
        axes = figure.subplots()
        for (span, name), colour in zip(SPANS.items(), ("tab:blue", "tab:orange"), strict=True):
            if dense := report["runs"][0]["fps"][span]:
                axes.plot(steps, [run["fps"][span] for run in runs], "o-", color=colour, label=name)
                ideal = [dense * run[span]["ideal"] for run in runs]
                axes.plot(steps, ideal, "--", color=colour, label=f"{name}, ideal")
        for name, run in others:
            axes.plot(run["mean_steps"], run["fps"]["whole_clip"], "x", label=f"whole clip, {name}")
        axes.set_title(f"{machine}\n{report['model']}, {report['pixels'][0]}x{report['pixels'][1]}")
        axes.set(
            xlabel="mean steps after the first chunk",
            ylabel="video frames a second, decoding not counted",
            ylim=(0, None),
        )
        axes.legend(fontsize="small", ncols=2, loc="lower left")


def read_report(path: str | os.PathLike[str]) -> Report:
    report = Report.load(path, FORMAT)
    try:
        speeds = _speeds(report)
        is_right = all(check["ok"] for check in report.get("checks", []))
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"{path} is a damaged report: {error!r}") from None
    if not speeds:
        raise ValueError(f"{path} holds no speed: its run was stopped before the first")
    if not is_right:
        raise ValueError(f"{path} has a failed check, so its speeds are those of a wrong result")
    return report


def compare(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in SETTINGS if name in new]  # a projection has fewer
    was, now = (describe("", {name: (IMPLIED | report).get(name) for name in names}) for report in (old, new))
    settings = {name: [was.get(name), now.get(name)] for name in was | now if was.get(name) != now.get(name)}
    before, after = _speeds(old), _speeds(new)
    change = _share if new.get("projection") else _change
    figures = [{"name": name, **change(*before[name], *after[name])} for name in after if name in before]
    unmatched = [name for name in before | after if (name in before) != (name in after) and change is _change]
    return {"settings": settings, "figures": figures, "unmatched": unmatched}


def _share(measured: float, error: float | None, limit: float, _: float | None) -> dict[str, Any]:
    return {"measured_fps": measured, "projected_limit": limit, "share": measured / limit}


def _change(old: float, old_error: float | None, new: float, new_error: float | None) -> dict[str, Any]:
    """A report without error bars is taken to be as noisy as the other."""
    change = new / old - 1
    figures = {"old_fps": old, "new_fps": new, "change": change}
    known = [error for error in (old_error, new_error) if error is not None]
    if not known:
        return {**figures, "noise": None, "verdict": "noise unknown"}
    noise = max(STANDARD_ERRORS * math.hypot(known[0], known[-1]), LEAST_NOISE)
    direction = "faster" if change > 0 else "slower"
    return {**figures, "noise": noise, "verdict": direction if abs(change) > noise else "within the noise"}


def _speeds(report: dict[str, Any]) -> Speeds:
    stages = [stage for stage in report.get("ablation", []) if "fps" in stage]
    runs = dict(rollouts(report)) | {f"ablation at {x['mean_steps']:.2f} steps: {x['name']}": x for x in stages}
    speeds: Speeds = {}
    for name, run in runs.items():
        for span, fps in run["fps"].items():
            if fps is not None:
                speeds[f"{name}, {span.replace('_', ' ')}"] = _speed(fps, run.get("fps_error", {}).get(span))
    for run in report.get("end_to_end", {}).get("runs", []):
        name = f"{label(run)} end to end ({report['end_to_end']['decoder']})"
        speeds[name] = _speed(run["fps"], run.get("fps_error"))
    return speeds


def _speed(fps: float, error: float | None) -> tuple[float, float | None]:
    if not 0 < fps < math.inf:
        raise ValueError(f"a speed of {fps}")
    return fps, None if error is None else error / fps
