"""Show which kernel of a chunk is furthest from its limit; or check and time one op."""

import argparse
import sys
from typing import Any

from ..bench import profile, profile_op
from ..bench.profiler.chunk import REPEATS, WORKLOAD
from ..bench.profiler.measuring import NoKernelTimesError
from ..bench.profiler.text import save_plot
from ..bench.roofline import DEFAULT_GPU, GPUS
from ..models.families import shapes
from ..ops.backends import BACKENDS
from ..ops.testing.cases import SHAPES
from ..utils.checks import need
from ..utils.files import check_output
from ..utils.report import Report
from . import options, step_options
from .options import count, ending, flags, path

EXAMPLE = """specforce profile --estimate --model longlive
  specforce profile --op residual_norm --against ../specforce-main"""
ONLY_WITH_OP = ("against", "rows")
WITH_OP = ("op", *ONLY_WITH_OP, "shape", "batch", "dtype", "backend", "device", "output", "json", "command", "words")
CASE_SHAPES = {"1.3b": "wan-1.3b", "14b": "wan-14b"}  # the models' shapes, under their names in `kernel_cases`
FLAGS = {"graphs": "no-graphs"}  # that are named otherwise than their values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("most used")
    add = flags(group)
    model = flags(group.add_mutually_exclusive_group())
    model("--model MODEL", str, "a checkpoint or a preset's name, in place of random weights")
    model("--shape", list(shapes() | SHAPES), "random weights (default: 1.3b on a GPU, else small)")
    add("--estimate", bool, "run nothing: count the work for --card, with no GPU and no weights")
    add("-o --output FILE", ending(".json"), "save the report, for `specforce compare`")
    add("--plot FILE", ending(".png", ".svg", ".pdf"), "draw the roofline and the time by kernel")

    add = flags(parser.add_argument_group("one op in place of a chunk"))
    add("--op NAME", str, "check this op against float64, and time it. It takes the names in the profile's table")
    add("--against CHECKOUT", path, "time the op of another checkout too, and say whether this one is faster")
    add("--rows N", count, "the op's active rows in each video (default: a whole chunk)")

    add = flags(parser.add_argument_group("the chunk"))
    add("--size HxW", options.pixels, "pixels (default: the model's; for a --shape, 480x832, or 160x256 on a CPU)")
    add("--batch N", count, "videos (default: 1)")
    add("--layers N", count, "another number of layers for --shape")
    add("--decoder NAME", str, "wan or tiny with random weights, a TAEHV file, own or none (default: that of generate)")
    add("--repeats N", count, f"of the measurement (default: {REPEATS})")
    add("--card", GPUS, f"the GPU of an --estimate (default: {DEFAULT_GPU}, the only one with expected times)")
    options.add_schedule(add)
    step_options.add_arguments(parser)
    options.add_runtime(parser, shares_work=False, backends=(*BACKENDS, "cuda", "cudnn", "hopper"))


def run(args: argparse.Namespace) -> int:
    if args.plot:
        need("matplotlib", "matplotlib")
    try:
        report = _one_op(args) if args.op is not None else _one_chunk(args)
    except NoKernelTimesError as error:
        print(f"specforce profile: {error}", file=sys.stderr)
        return 1
    if args.output:
        report.save(args.output)
    options.show(args, report)
    if args.plot:
        save_plot(report, args.plot)
    return 0 if all(check["ok"] for check in report.get("checks", ())) else 1


def _one_chunk(args: argparse.Namespace) -> Report:
    for name in ONLY_WITH_OP:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name} needs --op")
    if args.backend not in (None, *BACKENDS):
        raise ValueError(f"--backend {args.backend} needs --op; a chunk takes {', '.join(BACKENDS)}")
    policy = step_options.policy(args)
    options.guard(args, *filter(None, (args.output, args.plot)), more_inputs=policy)
    args.schedule = options.schedule(args)
    args.shape = {case_name: name for name, case_name in CASE_SHAPES.items()}.get(args.shape, args.shape)
    given = _given(args, *WORKLOAD, "decoder", "estimate", "card", "repeats", "device", "backend", "graphs")
    return profile(**given, method=policy, dtype=options.DTYPES.get(args.dtype))


def _one_op(args: argparse.Namespace) -> Report:
    for name, value in vars(args).items():
        if value is not None and name not in WITH_OP:
            raise ValueError(f"--op takes no --{FLAGS.get(name, name).replace('_', '-')}")
    if args.output:
        check_output(args.output)
    args.shape = CASE_SHAPES.get(args.shape, args.shape)
    given = _given(args, *ONLY_WITH_OP, "shape", "batch", "backend", "device")
    return profile_op(args.op, **given, dtype=options.DTYPES.get(args.dtype))


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}
