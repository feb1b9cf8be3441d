"""A benchmark's report, measured or projected, as text and as a plot."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .report import kernels_text, plot, titled_table

SPANS = {"whole_clip": "whole clip", "full_window": "full window"}
BASELINES = {"plain": "plain PyTorch", "compiled": "plain PyTorch, compiled"}
GAINS = {"engine_gain": "engine", "engine_gain_over_compiled": "over compiled", "speculation_gain": "speculation"}
Entries = dict[str, Any]


def label(run: Entries) -> str:
    return run.get("method") or f"{run['mean_steps']:.2f} steps"


def as_text(report: Entries) -> str:
    """Of a whole report, or of as much as a stopped run has."""
    sections = {
        "end_to_end": _end_to_end,
        "runs": _runs,
        "limits": _limits,
        "engines": _engines,
        "refresh": _refresh,
        "ablation": _ablation,
        "kernels": _kernels,
        "cold_start_s": _overheads,
        "checks": _checks,
        "comparison": _comparison,
    }
    parts = [
        _setting(report),
        *(part for key, section in sections.items() if key in report for part in section(report)),
    ]
    if not report.get("complete", True):
        parts.append("stopped early: the rest was not measured")
    return "\n\n".join(filter(None, parts))


def _setting(report: Entries) -> str:
    if report.get("projection"):
        card = report["card"]
        eight_bits = f" ({card['eight_bit_tflops']} in 8 bits)" if card["eight_bit_tflops"] else ""
        machine = (
            "A projection, not a measurement: the most that any kernels could reach at the card's stated rates.\n"
            f"{card['name']}: {card['tflops']} TFLOP/s{eight_bits}, {card['terabytes_a_second']} TB/s; "
            f"precision {report['precision']}, attention {report['attention']}"
        )
    else:
        how = f"graphs {'on' if report['graphs'] else 'off'}, ranks {report['ranks']}; median of {report['repeats']}"
        machine = f"{report['device']}; {kernels_text(report)}, {how}"
    window = "{chunk}, {sink}, {size}".format(**report["window"]).replace("None", "all")
    refresh = f", refresh {report['refresh_maps']}" if report["refresh_maps"] else ""
    frames = f"{report['video_frames']} video frames ({report['latent_frames']} latent)"
    counted, left_out = ([name for name, value in report["counted"].items() if value is kind] for kind in (True, False))
    return (
        f"{machine}\n{report['model']}: {_shape(report)}; window {window}{refresh}\n"
        f"{report['batch']} x {frames} at {report['pixels'][0]}x{report['pixels'][1]}\n"
        + f"the generator's FPS counts: {', '.join(counted)}; and not: {', '.join(left_out)}".replace("_", " ")
    )


def _shape(report: Entries) -> str:
    return f"{report['config']['num_layers']} layers of width {report['config']['dim']}"


def _with_error(value: float, error: float | None) -> str:
    return f"{value:.2f}" if error is None else f"{value:.2f} +- {error:.2f}"


def _fps(run: Entries, span: str) -> dict[str, str]:
    return {"FPS": _with_error(run["fps"][span], run["fps_error"][span])}


def _end_to_end(report: Entries) -> Iterator[str]:
    runs = report["end_to_end"]["runs"]
    rows = []
    for run in runs:
        cells = {"FPS": _with_error(run["fps"], run["fps_error"]), "first frame, ms": f"{run['first_frame_ms']:.1f}"}
        rows.append((label(run), cells | {name: f"{stage['share']:.1%}" for name, stage in run["stages"].items()}))
    encoding = "to an MP4 file" if "encoding" in runs[0]["stages"] else "no MP4 encoding"
    note = f"decoder: {report['end_to_end']['decoder']}; {encoding}; shares are of the stages run alone"
    yield titled_table("whole clip, decoding counted", rows) + "\n" + note


def _runs(report: Entries) -> Iterator[str]:
    runs = report["runs"]
    baselines = [(title, report[name]) for name, title in BASELINES.items() if name in report]
    spans = [span for span in SPANS if runs[0][span]]
    for span in spans:
        rows = [(title, _fps(run, span)) for title, run in baselines]
        for run in runs:
            cells = _fps(run, span) | {"steps": f"{run['mean_steps']:.2f}"}
            cells |= {heading: f"{run[span][name]:.2f}x" for name, heading in GAINS.items() if name in run[span]}
            cells |= {
                "ideal": f"{run[span]['ideal']:.2f}x",
                "realised/ideal": f"{run[span]['realised_over_ideal']:.3f}",
            }
            cells["long video"] = f"{run['ideal_long_video']:.2f}x"
            if limit := run.get("limit"):
                cells |= {"projected limit": f"{limit[span]['fps']:.1f}", "of it": f"{limit[span]['share']:.1%}"}
            rows.append((label(run), cells))
        yield titled_table(f"{SPANS[span]}, decoding not counted", rows)
    named = [(label(run), run) for run in runs]
    shares = [(name, {step: f"{share:.1%}" for step, share in run["step_shares"].items()}) for name, run in named]
    yield titled_table(f"share of a chunk, {SPANS[spans[-1]]}", shares)
    times = [(name, {kind: f"{ms:.1f}" for kind, ms in run["chunk_ms"].items()}) for name, run in baselines + named]
    yield titled_table("chunk latency, ms", times)


def _limits(report: Entries) -> Iterator[str]:
    rows = []
    for limit in report["limits"]:
        figures = {"TFLOP": limit["chunk_tflop"], "GB": limit["chunk_gb"]}
        figures |= {f"{part}, ms": ms for part, ms in limit["chunk_ms"].items()}
        rows.append((label(limit), {heading: f"{figure:.4g}" for heading, figure in figures.items()}))
    yield titled_table("such a chunk's work", rows)


def _engines(report: Entries) -> Iterator[str]:
    totals, latencies = [], []
    for engine in report["engines"]:
        cells = {"total FPS": f"{engine['total_fps']:.2f}", "one stream alone": f"{engine['alone_fps']:.2f}"}
        cells[f"streams above {report['real_time_fps']} FPS"] = f"{engine['real_time_streams']} of {report['batch']}"
        totals.append((label(engine), cells))
        for number, stream in enumerate(engine["streams"]):
            cells = {name.replace("_", " "): f"{figure:.5g}" for name, figure in stream.items()}
            latencies.append((f"{label(engine)}, stream {number}", cells))
    yield titled_table("decoding not counted", totals)
    yield titled_table("chunk latency", latencies)


def _refresh(report: Entries) -> Iterator[str]:
    refresh = report["refresh"]
    kind = f"with maps of rank {refresh['rank']}" if refresh["rank"] else "of the first layer"
    time = (
        f"; measured, {refresh['ms']:.2f} ms and {refresh['time_of_a_pass']:.2%} of its time" if "ms" in refresh else ""
    )
    yield f"a step's refresh {kind}: at most {refresh['flops_of_a_pass']:.2%} of a full pass's FLOPs{time}"


def _ablation(report: Entries) -> Iterator[str]:
    rows: list[tuple[str, dict[str, str]]] = []
    for stage in report["ablation"]:
        if "not_run" in stage:
            rows.append((f"{stage['name']} (not run: {stage['not_run']})", {}))
            continue
        cells = {"steps": f"{stage['mean_steps']:.2f}", **_fps(stage, "whole_clip")}
        if "plain" in report:
            cells["over plain"] = f"{stage['fps']['whole_clip'] / report['plain']['fps']['whole_clip']:.2f}x"
        rows.append((stage["name"], cells))
    yield titled_table("ablation, whole clip, decoding not counted", rows)


def _kernels(report: Entries) -> Iterator[str]:
    rows = [
        (each["name"][:60], {"ms": f"{each['ms']:.1f}", "share": f"{each['share']:.1%}"}) for each in report["kernels"]
    ]
    yield titled_table("time by kernel", rows[:10])


def _overheads(report: Entries) -> Iterator[str]:
    small = report.get("small_pass")
    lines = [f"a pass of {small['rows']} rows on {small['keys']} keys: {small['ms']:.2f} ms"] if small else []
    peak_bytes = report["peak_memory_bytes"]
    lines.append("peak memory: " + (f"{peak_bytes / 1e9:.2f} GB" if peak_bytes else "not measured"))
    start = (
        f"cold start to the first chunk: {report['cold_start_s']:.1f} s, of which warm-up {report['warm_up_s']:.1f} s"
    )
    yield "\n".join([*lines, start])


def _checks(report: Entries) -> Iterator[str]:
    verdicts = {True: "ok", False: "WRONG"}
    rows = [(each["name"], {"error": f"{each['error']:.1e}", "": verdicts[each["ok"]]}) for each in report["checks"]]
    yield titled_table("check", rows)


def _comparison(report: Entries) -> Iterator[str]:
    comparison = report["comparison"]
    rows = []
    for figure in comparison["figures"]:
        old, new = figure["old_fps"], figure["new_fps"]
        if report.get("projection"):
            cells = {"measured": f"{old:.2f}", "projected limit": f"{new:.2f}", "of it": f"{old / new:.1%}"}
        else:
            cells = {"old": f"{old:.2f}", "new": f"{new:.2f}", "change": f"{figure['change']:+.1%}"}
            cells |= {"noise": f"{figure['noise']:.1%}" if figure["noise"] else "", "": figure["verdict"]}
        rows.append((figure["name"], cells))
    lines = [titled_table(f"FPS beside {comparison['file']}; only end to end counts decoding", rows)]
    lines += [
        f"another setting: {name} was {old} and is now {new}" for name, (old, new) in comparison["settings"].items()
    ]
    unmatched = () if report.get("projection") else comparison["unmatched"]
    yield "\n".join([*lines, *(f"in only one of the reports: {name}" for name in unmatched)])


def save_plot(report: Entries, path: Path) -> None:
    """FPS against mean steps, beside what the saved FLOPs would ideally give."""
    runs = sorted((run for run in report["runs"] if not run.get("method")), key=lambda run: run["mean_steps"])
    steps = [run["mean_steps"] for run in runs]
    others = {title: report[name] for name, title in BASELINES.items() if name in report}
    others |= {run["method"]: run for run in report["runs"] if run.get("method")}
    machine = f"projected limit of {report['card']['name']}" if report.get("projection") else report["device"]
    with plot(path, 6.4, 4) as figure:
        axes = figure.subplots()
        for (span, name), colour in zip(SPANS.items(), ("tab:blue", "tab:orange"), strict=True):
            if dense := report["runs"][0]["fps"][span]:
                axes.plot(steps, [run["fps"][span] for run in runs], "o-", color=colour, label=name)
                axes.plot(
                    steps, [dense * run[span]["ideal"] for run in runs], "--", color=colour, label=f"{name}, ideal"
                )
        for name, run in others.items():
            axes.plot(run["mean_steps"], run["fps"]["whole_clip"], "x", label=f"whole clip, {name}")
        axes.set_title(f"{machine}\n{_shape(report)}, {report['pixels'][0]}x{report['pixels'][1]}")
        axes.set(xlabel="mean steps", ylabel="video frames a second, decoding not counted", ylim=(0, None))
        axes.legend(fontsize="small", ncols=2, loc="lower left")
