"""Measure frames a second against mean steps, beside a plain dense PyTorch sampler."""

import argparse

from ..bench.rollouts import estimate, measure
from ..bench.roofline import DEFAULT_GPU, GPUS
from ..bench.tables import save_plot
from ..bench.workload import RANDOM_MAPS, USUAL_MEAN_STEPS, Workload
from ..jobs.ranks import Ranks
from ..methods.recipe import FIRST_LAYER
from ..models.families import shapes
from ..utils.checks import need
from ..utils.report import Report
from . import options
from .options import ending, flags, path

EXAMPLE = "specforce bench --shape 1.3b --size 480x832 --mean-steps 2.55,1.7 --plot fps.png"
NOT_WITH = {  # the flags that cannot apply
    "estimate": "--device --backend --no-graphs --compile --profile",
    "streams": "--batch --depths --decoder --compile --plot --profile --compare --estimate --card",
}
NAMES = {"--method": "methods", "--no-graphs": "graphs"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags(parser.add_mutually_exclusive_group())
    add("--model MODEL", str, "a checkpoint or a preset's name, in place of random weights")
    add("--shape", shapes(), "random weights (default: 1.3b on a GPU, else small)")
    usual = ",".join(map(str, USUAL_MEAN_STEPS))
    add = flags(parser.add_mutually_exclusive_group(), Workload)
    add("--mean-steps LIST", options.numbers, f"of the depth maps to replay, after the first chunk (default: {usual})")
    add("--depths FILE", path, "replay depths saved by `specforce generate`; they set size, frames and batch")
    add = flags(parser, measure)
    options.add_method(parser, "a row; repeat it for more", dest="methods", action="append")
    add("--layers N", int, "another depth for --shape")
    add("--size HxW", options.pixels, "pixels (default: 480x832 on a GPU, else 160x256)")
    add("--frames LENGTH", str, "video frames or seconds (default: 81; 93 or 125 for a world model)")
    add("--batch N", int, "videos (default: 1)")
    options.add_schedule(add)
    about = f"time a KV refresh: fitted maps, {RANDOM_MAPS} ones, or {FIRST_LAYER} (without a value)"
    add("--refresh FILE", str, about, nargs="?", const=FIRST_LAYER)
    add("--decoder NAME", str, "wan or tiny with random weights, a TAEHV file, own or none (default: that of generate)")
    add("--repeats N", int, "clips a figure")
    add("--streams N", int, "time this many live streams in one engine, in place of clips")
    add("--no-ablation", bool, "leave the ablation out", dest="ablate", const=False)
    about = "also time the plain sampler under torch.compile with CUDA graphs (default: on a GPU)"
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help=about)
    add("-o --output FILE", ending(".json"), "keep the JSON report here, after each measurement")
    add("--plot FILE", ending(".png", ".svg", ".pdf"), "draw FPS against mean steps: .png, .svg or .pdf")
    add("--profile FILE", ending(".json"), "write a Chrome trace of one clip")
    add("--compare FILE", path, "set this earlier measurement beside the result")
    add("--estimate", bool, "run nothing, and project a card's limit from counted work")
    add("--card", GPUS, f"add this GPU's roofline limit (default for --estimate: {DEFAULT_GPU})")
    options.add_runtime(parser, shares_work=True)


def run(args: argparse.Namespace) -> int:
    for mode, others in NOT_WITH.items():
        if getattr(args, mode) is not None:
            for flag in others.split():
                if getattr(args, NAMES.get(flag, flag[2:])) not in (None, "auto"):
                    raise ValueError(f"--{mode} takes no {flag}")
    args.schedule = options.schedule(args)
    if policy := options.read_recipe(args):
        args.methods = [policy, *(args.methods or ())]
    if args.estimate and args.dtype == "float32":
        raise ValueError("--estimate has rates for bfloat16 and float16; got --dtype float32")
    if args.output and args.profile and args.output.resolve() == args.profile.resolve():
        raise ValueError(f"--output and --profile must be different files; got {args.output} for both")
    if args.plot:
        need("matplotlib", "matplotlib")
    options.guard(args, *filter(None, (args.output, args.plot, args.profile)))

    reports: list[Report] = []

    def keep(report: Report, rank: int = 0) -> None:
        reports[:] = [report]
        if rank == 0 and args.output:
            report.save(args.output)
        if rank == 0 and args.plot and report.get("complete", True):
            save_plot(report, args.plot)

    try:
        if args.estimate:
            keep(estimate(**options.keywords(args, estimate, Workload)))
        else:
            with options.runtime(args) as (device, dtype, group), Ranks(group).claimed(args.output):
                given = options.keywords(args, measure, Workload)
                given |= {"device": device, "dtype": dtype, "group": group}
                measure(**given, watch=lambda report: keep(report, Ranks(group).rank))
    finally:
        for report in reports:  # also after Ctrl-C
            options.show(args, report)
    return 0 if all(check["ok"] for check in reports[0].get("checks", ())) else 1
