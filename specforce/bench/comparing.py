"""Two saved reports side by side, by FPS and by kernel. It needs no GPU."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..engine import FOUR_STEPS
from ..utils.description import describe
from ..utils.files import read_json
from ..utils.report import Report
from .tables import comparison_text, label, rollouts

PathLike = str | os.PathLike[str]
Entries = dict[str, Any]
FORMATS = (
    "specforce-bench", "specforce-bench-streams", "specforce-estimate", "specforce-profile", "specforce-op-profile",
)  # fmt: skip
SUITE_RESULTS = "benchmarks.jsonl"  # in a folder of run_all.py
STANDARD_ERRORS = 3  # of a difference, beyond which it counts
LEAST_NOISE = 0.01  # repeats within a run do not show what drifts between runs
LEAST_KERNEL_NOISE = 0.03
SETTINGS = (
    "device", "versions", "dtype", "precision", "backend", "attention", "context", "refresh_maps", "ranks", "graphs",
    "model", "config", "window", "batch", "latent_frames", "pixels", "timesteps", "first_chunk_timesteps", "method",
    "decoder",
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


class Figure(NamedTuple):
    value: float
    error: float | None  # its standard error over its value, if that is known


def compare(old: PathLike, new: PathLike) -> Report:
    """Compare two saved reports, or two folders of `benchmarks/run_all.py`.

    `report["comparisons"]` has an entry for each pair of files, with their `figures` in FPS, their `kernels` in ms,
    the `settings` that differ, and the names that are `unmatched`.
    """
    old, new = Path(old).expanduser(), Path(new).expanduser()
    for path in (old, new):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    if old.is_dir() != new.is_dir():
        raise ValueError(f"compare takes two reports or two folders; got one of each, {old} and {new}")
    left_out: list[str] = []
    if old.is_dir():
        before, after = (_read_folder(folder, left_out) for folder in (old, new))
        left_out += [f"{name} is in only one of the folders" for name in sorted(before.keys() ^ after.keys())]
        pairs = {name: (before[name], after[name]) for name in after if name in before}
    else:
        pairs = {new.name: (read_report(old), read_report(new))}
    comparisons = [{"file": name, **compare_reports(*pair)} for name, pair in pairs.items()]
    if not any(each["figures"] or each["kernels"] for each in comparisons):
        raise ValueError("; ".join([f"{old} and {new} have no figure in common", *left_out]))
    entries = {"format": "specforce-comparison", "version": 1, "old": str(old), "new": str(new)}
    return Report(entries | {"comparisons": comparisons, "left_out": left_out}, _as_text)


def read_report(path: PathLike) -> Entries:
    """Read a report that has speeds, none of which is that of a wrong result."""
    format = read_json(Path(path)).get("format")
    if format not in FORMATS:
        raise ValueError(f"{path} must have the format {' or '.join(FORMATS)}; got {format!r}")
    return _checked(Report.load(path, format), path)


def compare_reports(old: Entries, new: Entries) -> Entries:
    """Return each FPS and each kernel's time that both reports have, and the settings that differ."""
    names = [name for name in SETTINGS if name in new and name in IMPLIED | old]
    was, now = (describe("", {name: (IMPLIED | report)[name] for name in names}) for report in (old, new))
    settings = {name: [was.get(name), now.get(name)] for name in was | now if was.get(name) != now.get(name)}

    old_fps, new_fps = _speeds(old), _speeds(new)
    old_ms, new_ms = _kernel_times(old), _kernel_times(new)
    shared = [name for name in new_fps if name in old_fps]
    old_is_limit, new_is_limit = (report["format"] == "specforce-estimate" for report in (old, new))
    if old_is_limit != new_is_limit:  # a measurement beside a roofline gets its share of that, and no verdict
        measured, limits = (old_fps, new_fps) if new_is_limit else (new_fps, old_fps)
        shares = [{"name": name, **_share(measured[name].value, limits[name].value)} for name in shared]
        return {"settings": settings, "figures": shares, "kernels": [], "unmatched": []}

    figures = [{"name": name, **_change("fps", old_fps[name], new_fps[name])} for name in shared]
    kernels = [{"name": name, **_change("ms", old_ms[name], new_ms[name])} for name in new_ms if name in old_ms]
    kernels.sort(key=lambda row: -abs(row["new_ms"] - row["old_ms"]))
    unmatched = sorted((old_fps | old_ms).keys() ^ (new_fps | new_ms).keys())
    return {"settings": settings, "figures": figures, "kernels": kernels, "unmatched": unmatched}


def verdict(speed_up: float, noise: float | None) -> str:
    """Say whether the new version, which is `speed_up` times as fast, differs by more than the share `noise`."""
    if noise is None:
        return "noise unknown"
    if max(speed_up, 1 / speed_up) - 1 <= noise:
        return "within noise"
    return "faster" if speed_up > 1 else "slower"


def _as_text(report: Entries) -> str:
    parts = [comparison_text(each, f"{each['file']}, old beside new") for each in report["comparisons"]]
    return "\n\n".join([*parts, *(f"left out: {reason}" for reason in report["left_out"])])


def _checked(report: Entries, path: PathLike) -> Entries:
    try:
        speeds = _speeds(report)
        kernel_times = _kernel_times(report)
        is_right = all(check["ok"] for check in report.get("checks", []))
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"{path} is a damaged report: {error!r}") from None
    if not is_right:
        raise ValueError(f"{path} has a failed check, so its speeds are those of a wrong result")
    if not (speeds or kernel_times):
        raise ValueError(f"{path} holds no speed: its run was stopped before the first")
    return report


def _read_folder(folder: Path, left_out: list[str]) -> dict[str, Entries]:
    """Return a folder's reports by name. Why one cannot be used goes into `left_out`."""
    reports = {}
    for path in sorted([*folder.glob("bench*.json"), *folder.glob("profile*.json"), *folder.glob(SUITE_RESULTS)]):
        try:
            reports[path.name] = _read_suite(path) if path.name == SUITE_RESULTS else read_report(path)
        except ValueError as error:
            left_out.append(str(error))
    return reports


def _read_suite(path: Path) -> Entries:
    """Return the kernel suite's lines as a report. A stage that was cut short may have left half a line at the end."""
    try:
        *lines, _ = path.read_text("utf-8-sig").split("\n")
        timed = [line for line in map(json.loads, filter(str.strip, lines)) if line["kind"] == "kernels"]
        rows = [
            {"name": line["case"], "shape": line["implementation"], "ms": line["device_us"] / 1e3}
            | {"ms_error": line.get("device_us_error") and line["device_us_error"] / 1e3}
            for line in timed
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged report: {error!r}") from None
    return _checked({"format": "kernel suite", "kernels": rows}, path)


def _share(measured: float, limit: float) -> Entries:
    return {"measured_fps": measured, "projected_limit": limit, "share": measured / limit}


def _change(unit: str, old: Figure, new: Figure) -> Entries:
    """Compare two figures in "fps" or "ms". One without an error bar is taken to be as noisy as the other."""
    ratio = new.value / old.value
    noise = None
    if known := [figure.error for figure in (old, new) if figure.error is not None]:
        least = LEAST_NOISE if unit == "fps" else LEAST_KERNEL_NOISE
        noise = max(STANDARD_ERRORS * math.hypot(known[0], known[-1]), least)
    figures = {f"old_{unit}": old.value, f"new_{unit}": new.value, "change": ratio - 1, "noise": noise}
    return figures | {"verdict": verdict(ratio if unit == "fps" else 1 / ratio, noise)}


def _speeds(report: Entries) -> dict[str, Figure]:
    stages = [stage for stage in report.get("ablation", []) if "fps" in stage]
    runs = dict(rollouts(report)) | {f"ablation at {x['mean_steps']:.2f} steps: {x['name']}": x for x in stages}
    speeds = {}
    for name, run in runs.items():
        for span, fps in run["fps"].items():
            if fps is not None:
                speeds[f"{name}, {span.replace('_', ' ')}"] = _figure(fps, run.get("fps_error", {}).get(span))
    for run in report.get("end_to_end", {}).get("runs", []):
        name = f"{label(run)} end to end ({report['end_to_end']['decoder']})"
        speeds[name] = _figure(run["fps"], run.get("fps_error"))
    for engine in report.get("engines", []):
        speeds[f"{label(engine)}, all streams"] = _figure(engine["total_fps"], None)
    if report.get("fps"):
        speeds["one chunk"] = _figure(report["fps"], report.get("fps_error"))
    return speeds


def _kernel_times(report: Entries) -> dict[str, Figure]:
    """Return each row's ms. torch's small operators count together by stage, as each alone is mostly noise."""
    totals: dict[str, tuple[float, float | None]] = {}
    for row in report.get("kernels", []):
        if row["ms"] is None or row["ms"] <= 0:
            continue
        name = f"{row['name']} {row.get('shape', '')}".strip()
        if name.startswith("torch."):
            name = f"torch ops of the {row['stage']}"
        ms, error = totals.get(name, (0.0, 0.0))
        own_error = row.get("ms_error")
        totals[name] = ms + row["ms"], None if error is None or own_error is None else error + own_error
    return {name: _figure(*total) for name, total in totals.items()}


def _figure(value: float, error: float | None) -> Figure:
    if not 0 < value < math.inf:
        raise ValueError(f"a speed or time of {value}")
    return Figure(value, None if error is None else error / value)
