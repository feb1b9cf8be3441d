"""A chunk's profile as text, and as a plot."""

from pathlib import Path
from typing import Any

from ...jobs.environment import kernels_text
from ...utils.report import fitted, plot, table, titled_table
from .rows import Row, total_of
from .work import TO_HOST

LEAST_SHARE = 0.005  # of the chunk, below which torch's own small operators share one line of the text
NAME_WIDTH = 21
SHAPE_WIDTH = 24
BARS = 16
SPANS = {"generator": "one chunk, not decoded", "chunk": "one chunk", "clip": "a clip of {frames} frames"}


def as_text(report: dict[str, Any]) -> str:
    lines = [["kernel", "shape", "calls", "GFLOP", "MB", "ms", "bound ms", "lost ms"]]
    lines += [_line(row["name"], row["shape"], row) for row in _shown_rows(report["kernels"])]
    lines.append(_line("total", "", total_of(report["kernels"])))
    lines += [_line(f"  {stage}", "", total) for stage, total in report["stages"].items()]
    return "\n\n".join([_setting(report), table(lines, left=2), _speeds(report)])


def peaks_text(peaks: dict[str, Any]) -> str:
    eight_bits = f" ({peaks['eight_bit_tflops']:.4g} in 8 bits)" if peaks["eight_bit_tflops"] else ""
    return f"{peaks['tflops']:.4g} TFLOP/s{eight_bits}, {peaks['terabytes_a_second']:.3g} TB/s"


def save_plot(report: dict[str, Any], path: Path) -> None:
    """Draw the roofline with a point for each row that has FLOPs, and the time of the longest rows."""
    with plot(path, 13, 5) as figure:
        roofline, bars = figure.subplots(1, 2)
        _draw_roofline(roofline, report)
        _draw_bars(bars, report)
        kind = "an estimate for" if report.get("projection") else "measured on"
        figure.suptitle(f"One chunk of {report['model']}: {kind} {report['device']}")


def _setting(report: dict[str, Any]) -> str:
    if report.get("projection"):
        context = "".join(f", context {name}" for name in report["context"])
        machine = f"An estimate, not a measurement, for {report['device']}"
        kernels = f"precision {report['precision']}, attention {report['attention']}{context}"
        peaks = "stated"
    else:
        machine = f"{report['device']}; the median of {report['repeats']}"
        kernels = f"{kernels_text(report)}, graphs {report['graphs']}"
        peaks = "measured"
    model = "{model}; {batch} x {pixels[0]}x{pixels[1]}; window {window[chunk]},{window[sink]},{window[size]}"
    lines = [
        machine,
        f"{model.format(**report)}; chunk {report['chunk']}",
        f"method {report['method']}; {kernels}",
        f"decoder: {report['decoder'] or 'none'}",
        f"{peaks} peaks: {peaks_text(report['peaks'])}",
    ]
    return fitted("\n".join(lines))


def _speeds(report: dict[str, Any]) -> str:
    if "estimated_fps" not in report:
        return f"{report['chunk_ms']:.1f} ms a chunk: {report['fps']:.4g} FPS"
    rows = []
    for span, speeds in report["estimated_fps"].items():
        cells = {name: speeds.get(name) for name in ("expected", "low", "high")} | {"roofline limit": speeds["limit"]}
        rows.append((SPANS[span].format(**speeds), {name: fps and f"{fps:.1f}" for name, fps in cells.items()}))
    return titled_table("estimated FPS", rows)


def _shown_rows(rows: list[Row]) -> list[Row]:
    total = sum(map(_time, rows))

    def is_small(row: Row) -> bool:
        return row["name"].startswith(("torch.", TO_HOST)) and _time(row) < LEAST_SHARE * total

    small = [row for row in rows if is_small(row)]
    if not small:
        return rows
    together = {"name": "small torch ops", "shape": f"{len(small)} kinds", **total_of(small)}
    order = "bound_ms" if together["ms"] is None else "lost_ms"
    return sorted([*(row for row in rows if not is_small(row)), together], key=lambda row: -row[order])


def _line(name: str, shape: str, row: Row) -> list[str]:
    amounts = [_amount(row["flops"] / 1e9), _amount(row["bytes"] / 1e6)]
    times = ["" if row[column] is None else f"{row[column]:.2f}" for column in ("ms", "bound_ms", "lost_ms")]
    return [name[:NAME_WIDTH], shape[:SHAPE_WIDTH], str(row["calls"] or ""), *amounts, *times]


def _amount(value: float) -> str:
    if value == 0:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:.2f}"


def _time(row: Row) -> float:
    return row["bound_ms"] if row["ms"] is None else row["ms"]


def _draw_roofline(axes: Any, report: dict[str, Any]) -> None:
    peaks = report["peaks"]
    rows = [row for row in report["kernels"] if row["flops"] and _time(row)]
    longest = max(map(_time, rows))
    for name in dict.fromkeys(row["name"] for row in rows):
        own = [row for row in rows if row["name"] == name]
        intensities = [row["flops"] / row["bytes"] for row in own]
        rates = [row["flops"] / _time(row) / 1e9 for row in own]
        areas = [15 + 400 * _time(row) / longest for row in own]
        axes.scatter(intensities, rates, areas, alpha=0.7, label=name)

    intensities = [row["flops"] / row["bytes"] for row in rows]
    bandwidth = peaks["terabytes_a_second"]
    for tflops, style in ((peaks["tflops"], "-"), (peaks["eight_bit_tflops"], ":")):
        if tflops:
            corners = sorted([min(intensities) / 2, tflops / bandwidth, 2 * max(intensities)])
            roof = [min(tflops, intensity * bandwidth) for intensity in corners]
            axes.plot(corners, roof, style, color="black", label=f"roof, {tflops:.4g} TFLOP/s")
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte", ylabel="TFLOP/s", title="Roofline (area is time)")
    legend = axes.legend(fontsize="small", loc="lower right")
    for handle in legend.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set_sizes([30])
    for axis in (axes.xaxis, axes.yaxis):  # the usual labels of a log axis are formulas
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def _draw_bars(axes: Any, report: dict[str, Any]) -> None:
    rows = sorted(report["kernels"], key=_time)[-BARS:]
    places = range(len(rows))
    bounds = [min(row["bound_ms"], _time(row)) for row in rows]
    axes.barh(places, bounds, label="roofline bound")
    axes.barh(places, [_time(row) - bound for row, bound in zip(rows, bounds, strict=True)], left=bounds, label="lost")
    axes.set_yticks(places, [f"{row['name'][:NAME_WIDTH]} {row['shape']}" for row in rows], fontsize="small")
    axes.set(xlabel="ms in one chunk", title="Time by kernel")
    axes.legend(loc="lower right")
