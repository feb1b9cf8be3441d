"""Measure frames per second against mean steps, beside a plain dense PyTorch sampler."""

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

USAGE = "[--model MODEL | --shape SHAPE] [--mean-steps LIST] [options]"
MOST_USED = ("--mean-steps", "--method", "--size", "--frames", "--estimate", "--output", "--plot")
EXAMPLE = "specforce bench --shape 1.3b --size 480x832 --mean-steps 2.55,1.7 --plot fps.png"
NOT_WITH = {  # the flags that each mode refuses
    "estimate": "--device --backend --no-graphs --compile --profile",
    "streams": "--batch --depths --decoder --compile --plot --profile --compare --estimate --card",
}
NAMES = {"--method": "methods", "--no-graphs": "graphs"}


def add_arguments(parser: options.Parser) -> None:
    add = flags(parser, options.MOST_USED, exclusive=True)
    add("--model MODEL", str, "a checkpoint or a preset to measure, in place of random weights")
    add("--shape", shapes(), "the size of a model with random weights (default: 1.3b on a GPU, else small)")

    usual = ",".join(map(str, USUAL_MEAN_STEPS))
    add = flags(parser, options.MOST_USED, Workload, exclusive=True)
    about = "mean denoising steps per token, not counting the first chunk; a depth map is replayed for each value"
    add("--mean-steps LIST", options.numbers, f"{about} (default: {usual})")
    add("--depths FILE", path, "replay the depths that `specforce generate` saved; they set size, frames and batch")

    add = flags(parser, "the workload", measure)
    options.add_method(add, "a method to time too; repeat the flag for several", dest="methods", action="append")
    add("--layers N", int, "override the number of layers in --shape")
    add("--size HxW", options.pixels, "height and width in pixels (default: 480x832 on a GPU, else 160x256)")
    add("--frames LENGTH", str, f"{options.FRAMES_HELP} (default: 81; 93 or 125 for a world model)")
    add("--batch N", int, "videos in a batch (default: 1)")
    about = f"time a KV refresh: a file of fitted maps, {RANDOM_MAPS} for random maps, or {FIRST_LAYER}"
    add("--refresh FILE", str, f"{about} (also without a value)", nargs="?", const=FIRST_LAYER)
    add("--decoder NAME", str, options.DECODER_HELP)

    add = flags(parser, "the measurement", measure)
    add("--repeats N", int, "clips to time for each figure")
    add("--streams N", int, "time this many live streams in one engine, in place of clips")
    add("--no-ablation", bool, "skip the ablation, which times each optimisation in turn", dest="ablate", const=False)
    about = "also time the plain PyTorch sampler under torch.compile with CUDA graphs (default: yes on a GPU)"
    parser.section("the measurement").add_argument("--compile", action=argparse.BooleanOptionalAction, help=about)
    add("--estimate", bool, "run nothing: project a GPU's roofline limit from the counted FLOPs and bytes")
    add("--card", GPUS, f"the GPU whose roofline limit to report (default with --estimate: {DEFAULT_GPU})")
    options.add_schedule(parser)
    options.add_runtime(parser, shares_work=True)

    add = flags(parser, options.OUTPUT, measure)
    add("-o --output FILE", ending(".json"), "save the JSON report here, after each measurement")
    add("--plot FILE", ending(".png", ".svg", ".pdf"), "plot FPS against mean steps: .png, .svg or .pdf")
    add("--profile FILE", ending(".json"), "write a Chrome trace of one clip")
    add("--compare FILE", path, "an earlier report from --output, to compare the result with")


def run(args: argparse.Namespace) -> int:
    for mode, others in NOT_WITH.items():
        if getattr(args, mode) is not None:
            for flag in others.split():
                if getattr(args, NAMES.get(flag, flag[2:])) not in (None, "auto"):
                    raise ValueError(f"--{mode} takes no {flag}; leave one of them out")
    args.schedule = options.schedule(args)
    if spec := options.read_recipe(args):
        args.methods = [spec, *(args.methods or ())]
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
