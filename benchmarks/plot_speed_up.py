"""Draw the README's chart from a report of `specforce bench`: the measured speed-up against mean steps, and the ideal.

python benchmarks/plot_speed_up.py benchmarks/results/epyc-2-cores/speed-up.json docs/speed-up.png
"""

import argparse
import math
from pathlib import Path
from typing import Any

from specforce.bench.comparing import read_report
from specforce.utils.report import plot

SPAN = "full_window"


def relative_error(run: dict[str, Any]) -> float:
    return (run["fps_error"][SPAN] or 0) / run["fps"][SPAN]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="from `specforce bench -o`, on a clip that fills its window")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    report = read_report(args.report)
    dense, *replays = (run for run in report["runs"] if not run["method"])
    if dense[SPAN] is None:
        parser.error(f"the clip of {args.report} never fills its window; measure more --frames")

    runs = [dense, *replays]
    steps = [run["mean_steps"] for run in runs]
    measured = [run[SPAN]["speculation_gain"] for run in runs]
    errors = [0, *(math.hypot(relative_error(dense), relative_error(run)) for run in replays)]
    bars = [speed_up * error for speed_up, error in zip(measured, errors, strict=True)]
    height, width = report["pixels"]
    model = f"{report['config']['num_layers']} layers of width {report['config']['dim']}"
    with plot(args.picture, 6.4, 3.6) as figure:
        axes = figure.subplots()
        axes.plot(steps, [run[SPAN]["ideal"] for run in runs], "--", color="grey", label="ideal: the saved FLOPs")
        axes.errorbar(steps, measured, bars, marker="o", capsize=3, label="measured")
        axes.set(xlabel="mean denoising steps per token", ylabel="speed-up over running every step")
        axes.set_title(f"{report['device']}: {model}, {height}x{width}, {report['dtype']}", fontsize="medium")
        axes.invert_xaxis()
        axes.grid(alpha=0.3)
        axes.legend()


if __name__ == "__main__":
    main()
