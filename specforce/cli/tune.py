"""Check and time each kernel on this GPU, and save which ones `auto` should run."""

import argparse
from contextlib import closing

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

EXAMPLE = "specforce tune --heads 40    # for the 14B model"
SECONDS = 170  # which leaves ten of three minutes for starting and ending


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shape = Shape()
    add("--heads", type=options.count, default=shape.heads, metavar="N", help="default: %(default)s")
    add("--head-dim", type=int, choices=KERNEL_HEADS, default=shape.head_dim, help="default: %(default)s")
    add("--keys", type=options.count, default=shape.keys, metavar="N", help="of a full window (default: %(default)s)")
    add("--rows", type=options.count, default=shape.rows, metavar="N", help="of a chunk (default: %(default)s)")
    add("--seconds", type=options.count, default=SECONDS, help="for all candidates (default: %(default)s)")
    add("--table", type=options.path, metavar="FILE", help="also write an attention table, which suits any version")
    options.add_device(parser)


def run(args: argparse.Namespace) -> int:
    device = options.device(args)
    card = tuning.describe_gpu(device)
    if card is None:
        raise options.UsageError(f"tuning measures a GPU, and the device is {device}: there is nothing to tune")
    if problem := triton_problem(device):
        raise options.UsageError(problem)
    if args.table:
        check_output(args.table)
    from ..tuner.candidates import candidates_for  # it needs Triton

    shape = Shape(args.heads, args.head_dim, args.keys, args.rows)
    record = None
    try:
        with closing(tune(candidates_for(shape, device, card[1]), shape, device, card, args.seconds)) as records:
            for record in records:
                if args.table:
                    entries = record["choices"]["attention_table"]
                    write_json(args.table, {**tuning.TABLE_FORMAT, "card": card[0], "entries": entries})
    finally:
        if record is not None:
            is_saved = any_finished(record["results"])
            last_line = f"saved to {tuning.record_path(card[0])}" if is_saved else "not saved, as no kernel ran"
            options.show(args, Report(record, as_text), "", last_line)
    return 0 if record and any(result["outcome"] == PASSED for result in record["results"].values()) else 1
