"""Check and time each kernel on this GPU, and save which ones `auto` should run."""

import argparse
from contextlib import closing
from typing import Any

from ..ops import tuning
from ..ops.attention.plain import KERNEL_HEADS
from ..ops.backends import triton_problem
from ..ops.tuning import Shape
from ..tuner.choices import as_text
from ..tuner.session import any_finished, tune
from ..tuner.trial import PASSED
from ..utils.files import check_output, write_json
from ..utils.report import Report
from . import options

USAGE = "[--heads N] [--seconds SECONDS] [options]"
MOST_USED = ("--heads", "--seconds", "--device")
EXAMPLE = "specforce tune --heads 40    # for the 14B model"
SECONDS = 170  # three minutes, less ten seconds for start-up and exit
SHAPE = "the shape to tune for"  # a heading in `--help`


def add_arguments(parser: options.Parser) -> None:
    def add(heading: str, flag: str, about: str, **more: Any) -> None:
        parser.section(heading, flag).add_argument(flag, help=f"{about} (default: %(default)s)", **more)

    shape = Shape()
    count = {"type": options.count, "metavar": "N"}
    add(SHAPE, "--heads", "the model's attention heads", default=shape.heads, **count)
    add(SHAPE, "--head-dim", "the width of a head", type=int, choices=KERNEL_HEADS, default=shape.head_dim)
    add(SHAPE, "--keys", "the keys in a full attention window", default=shape.keys, **count)
    add(SHAPE, "--rows", "the tokens in a chunk", default=shape.rows, **count)
    add(options.RUNTIME, "--seconds", "the time limit for all kernels together", type=options.count, default=SECONDS)
    options.add_device(parser)
    about = "also write the attention choices as a table, which stays valid across library versions"
    parser.section(options.OUTPUT).add_argument("--table", type=options.path, metavar="FILE", help=about)


def run(args: argparse.Namespace) -> int:
    device = options.device(args)
    gpu = tuning.describe_gpu(device)
    if gpu is None:
        raise options.UsageError(f"tuning measures a GPU, and the device is {device}: there is nothing to tune")
    if problem := triton_problem(device):
        raise options.UsageError(problem)
    if args.table:
        check_output(args.table)
    from ..tuner.candidates import candidates_for  # imported here because it needs Triton

    shape = Shape(args.heads, args.head_dim, args.keys, args.rows)
    record = None
    try:
        with closing(tune(candidates_for(shape, device, gpu[1]), shape, device, gpu, args.seconds)) as records:
            for record in records:
                if args.table:
                    entries = record["choices"]["attention_table"]
                    write_json(args.table, {**tuning.TABLE_FORMAT, "card": gpu[0], "entries": entries})
    finally:
        if record is not None:
            is_saved = any_finished(record["results"])
            last_line = f"saved to {tuning.record_path(gpu[0])}" if is_saved else "not saved, as no kernel ran"
            options.show(args, Report(record, as_text), "", last_line)
    return 0 if record and any(result["outcome"] == PASSED for result in record["results"].values()) else 1
