"""What has changed between two throughput reports, beyond their noise."""

import math
import os
from typing import Any

from ..utils.description import describe
from .report import Report
from .tables import label, rollouts

FORMAT = "specforce-bench"
STANDARD_ERRORS = 3  # of a difference, beyond which it counts
LEAST_NOISE = 0.01  # repeats within a run do not show what drifts between runs
SETTINGS = (
    "device", "versions", "dtype", "precision", "backend", "attention", "refresh_maps", "ranks", "graphs", "model",
    "config", "window", "batch", "latent_frames", "pixels",
)  # fmt: skip
IMPLIED = {"precision": "native", "attention": "auto", "refresh_maps": None, "ranks": 1}  # where a report is older

Speeds = dict[str, tuple[float, float | None]]  # by name: FPS, and its standard error over it if that is known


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
