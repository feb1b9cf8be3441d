"""Show which kernel of a chunk is furthest from its roofline limit, or check and time one op."""

import argparse

from ..bench import profile, profile_op
from ..bench.profiler.chunk import REPEATS, WORKLOAD
from ..bench.profiler.text import save_plot
from ..bench.roofline import DEFAULT_GPU, GPUS
from ..bench.workload import Workload
from ..models.families import shapes
from ..ops.backends import BACKENDS
from ..ops.testing.cases import SHAPES
from ..utils.checks import need
from ..utils.files import check_output
from ..utils.report import Report
from . import options, step_options
from .options import count, ending, flags, path

USAGE = "[--model MODEL | --shape SHAPE] [--estimate | --op NAME] [options]"
MOST_USED = ("--estimate", "--op", "--output", "--plot")
EXAMPLE = """specforce profile --estimate --model longlive
  specforce profile --op residual_norm --against ../specforce-main"""
ONLY_WITH_OP = ("against", "rows")
WITH_OP = ("op", *ONLY_WITH_OP, "shape", "batch", "dtype", "backend", "device", "output", "json", "command", "words")
CASE_SHAPES = {"1.3b": "wan-1.3b", "14b": "wan-14b"}  # each model shape's name in `kernel_cases`
FLAGS = {"graphs": "no-graphs"}  # flags whose name differs from their `dest`


def add_arguments(parser: options.Parser) -> None:
    add = flags(parser, options.MOST_USED, exclusive=True)
    add("--model MODEL", str, "a checkpoint or a preset to profile, in place of random weights")
    about = "the size of a model with random weights (default: 1.3b on a GPU, else small)"
    add("--shape", list(shapes() | SHAPES), about)
    add = flags(parser, options.MOST_USED)
    add("--estimate", bool, "run nothing: count the work for the GPU of --card. Needs no GPU and no weights")
    add("-o --output FILE", ending(".json"), "save the report, for `specforce compare`")
    add("--plot FILE", ending(".png", ".svg", ".pdf"), "plot the roofline and the time by kernel")

    add = flags(parser, "one op in place of a chunk")
    add("--op NAME", str, "check one op against float64, and time it. NAME is a name from the profile's table")
    add("--against CHECKOUT", path, "with --op, time the op in another checkout too, and say which is faster")
    add("--rows N", count, "with --op, the active tokens of each video (default: a whole chunk)")

    add = flags(parser, "the chunk")
    about = "height and width in pixels (default: the model's; for a --shape, 480x832, or 160x256 on a CPU)"
    add("--size HxW", options.pixels, about)
    add("--batch N", count, "videos in a batch (default: 1)")
    add("--layers N", count, "override the number of layers in --shape")
    add("--decoder NAME", str, options.DECODER_HELP)
    add("--repeats N", count, f"how many times to repeat the measurement (default: {REPEATS})")
    add("--card", GPUS, f"the GPU of an --estimate (default: {DEFAULT_GPU}, the only one with expected times)")
    options.add_schedule(parser)
    step_options.add_arguments(parser)
    options.add_runtime(parser, shares_work=False, backends=(*BACKENDS, "cuda", "cudnn", "hopper"))


def run(args: argparse.Namespace) -> int:
    if args.plot:
        need("matplotlib", "matplotlib")
    report = _one_op(args) if args.op is not None else _one_chunk(args)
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
    spec = step_options.method_spec(args)
    options.guard(args, *filter(None, (args.output, args.plot)), more_inputs=spec)
    args.schedule = options.schedule(args)
    args.shape = {case_name: name for name, case_name in CASE_SHAPES.items()}.get(args.shape, args.shape)
    names = *WORKLOAD, "decoder", "estimate", "card", "repeats", "device", "backend", "graphs"  # `spec` has the rest
    given = {name: value for name, value in options.keywords(args, profile, Workload).items() if name in names}
    return profile(**given, method=spec, dtype=options.DTYPES.get(args.dtype))


def _one_op(args: argparse.Namespace) -> Report:
    for name, value in vars(args).items():
        if value is not None and name not in WITH_OP:
            raise ValueError(f"--op takes no --{FLAGS.get(name, name).replace('_', '-')}")
    if args.output:
        check_output(args.output)
    args.shape = CASE_SHAPES.get(args.shape, args.shape)
    args.dtype = options.DTYPES.get(args.dtype)
    return profile_op(**options.keywords(args, profile_op))
