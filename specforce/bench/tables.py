"""A benchmark's report, measured or projected: as text and as a plot."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..jobs.environment import kernels_text
from ..utils.report import fitted, plot, titled_table

SPANS = {"whole_clip": "whole clip", "full_window": "full window"}
BASELINES = {"plain": "plain PyTorch", "compiled": "plain PyTorch, compiled"}
Entries = dict[str, Any]
FORMAT = "specforce-bench"
SIGNS = {"change": "+", "noise": ""}  # the figures that are shown as percentages
COLUMNS = {  # for the tables of rollouts: each figure's key in the report, and its heading
    "engine_gain": "engine gain",
    "engine_gain_over_compiled": "over compiled",
    "speculation_gain": "speed-up",
    "ideal": "ideal",
}
END_TO_END_COLUMNS = {
    "fps": "FPS",
    "fps_error": "+-",
    "expected_fps": "expected",
    "on_device_fps": "on device",
    "full_window_fps": "full window",
    "first_frame_ms": "first frame ms",
}


def label(run: Entries) -> str:
    return run.get("name") or run.get("method") or f"{run['mean_steps']:.2f} steps"


def rollouts(report: Entries) -> list[tuple[str, Entries]]:
    """Return the baselines' runs and then our own, each with its label."""
    baselines = [(title, report[name]) for name, title in BASELINES.items() if name in report]
    return baselines + [(label(run), run) for run in report.get("runs", [])]


def as_text(report: Entries) -> str:
    """Return the main figures of a whole report, or of as much as a stopped run has."""
    ending = "" if report.get("complete", True) else "stopped early: the rest was not measured"
    tables = [titled_table(title, rows) for title, rows in _tables(report)]
    if comparison := report.get("comparison"):
        tables.append(comparison_text(comparison, f"beside {comparison['file']}"))
    return "\n\n".join(filter(None, [fitted(_setting(report)), *tables, ending]))


def comparison_text(comparison: Entries, title: str) -> str:
    """Return the tables of what `comparing.compare_reports` found, and its notes."""

    def cells(figure: Entries) -> Entries:
        percents = {name: f"{100 * figure[name]:{sign}.1f}%" for name, sign in SIGNS.items() if figure.get(name)}
        return {name: percents.get(name, value) for name, value in figure.items() if name != "name"}

    tables = [
        titled_table(heading, [(figure["name"], cells(figure)) for figure in comparison.get(key, [])])
        for key, heading in (("figures", "FPS"), ("kernels", "kernel"))
    ]
    notes = [f"another setting: {name} was {a} and is now {b}" for name, (a, b) in comparison["settings"].items()]
    notes += [f"in only one of the reports: {name}" for name in comparison["unmatched"]]
    return "\n\n".join(filter(None, [fitted(title), *tables, fitted("\n".join(notes))]))


def _setting(report: Entries) -> str:
    if report.get("projection"):
        machine = (
            "A projection, not a measurement. FPS is the roofline's limit; `expected` is likely on an H100.\n"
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
    if end_to_end := report.get("end_to_end"):
        encoding = "to MP4" if "encoding" in end_to_end["runs"][0]["stages"] else "no MP4 encoding"
        setting += f"decoder: {end_to_end['decoder']}; {encoding}\n"
    return setting + f"the generator's FPS counts: {counted}; and not: {left_out}".replace("_", " ")


def _tables(report: Entries) -> Iterator[tuple[str, list[tuple[str, Entries]]]]:
    """Yield each table's title and rows. The headline comes first."""

    def speed(run: Entries, span: str) -> Entries:
        return {"FPS": run["fps"][span], "+-": run["fps_error"][span], "steps": run["mean_steps"]}

    def without(entries: Entries, *names: str) -> Entries:
        left_out = "name", "method", "mean_steps", "clip_mean_steps", *names
        return {name: value for name, value in entries.items() if name not in left_out}

    if end_to_end := report.get("end_to_end"):
        runs = end_to_end["runs"]
        rows = [(label(run), {heading: run.get(key) for key, heading in END_TO_END_COLUMNS.items()}) for run in runs]
        yield "decoding counted", rows
    yield "decoding a chunk", list(report.get("decoders", {}).items())
    for span, name in SPANS.items():
        rows = []
        for title, run in rollouts(report):
            if run["fps"][span]:
                gains = {heading: run.get(span, {}).get(key) for key, heading in COLUMNS.items()}
                expected = (run.get("expected_fps") or {}).get(span)
                limit = run.get("limit", {}).get(span, {}).get("fps")
                rows.append((title, speed(run, span) | {"expected": expected} | gains | {"projected limit": limit}))
        yield f"{name}, not decoded", rows

    engines = report.get("engines", [])
    yield "live streams, not decoded", [(label(each), without(each, "streams")) for each in engines]
    yield "each stream", [(label(each), stream) for each in engines for stream in each["streams"]]
    stages = [(label(x), speed(x, "whole_clip") if "fps" in x else without(x)) for x in report.get("ablation", [])]
    yield "ablation, not decoded", stages
    for key in ("refresh", "small_pass"):
        yield "", [(key.replace("_", " "), report[key])] if key in report else []
    start = {name: report.get(name) for name in ("cold_start_s", "warm_up_s", "peak_memory_bytes")}
    yield "", [("cold start", start)] if "cold_start_s" in report else []
    checks = report.get("checks", [])
    yield "check", [(each["name"], {"error": each["error"], "": "ok" if each["ok"] else "WRONG"}) for each in checks]


def save_plot(report: Entries, path: Path) -> None:
    """Plot FPS against mean steps, beside what the saved FLOPs would ideally give."""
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
