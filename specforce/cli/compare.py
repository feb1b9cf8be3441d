"""Compare two saved reports, or two folders of run_all.py, by FPS and by kernel."""

import argparse

from ..bench import compare
from . import options

USAGE = "OLD NEW [--json]"
MOST_USED = ()
EXAMPLE = "specforce compare old.json new.json"


def add_arguments(parser: options.Parser) -> None:
    add = parser.section(options.MOST_USED).add_argument
    kinds = "a file from `profile -o` or `bench -o`, or a folder from run_all.py"
    add("old", type=options.path, help=f"the earlier report: {kinds}")
    add("new", type=options.path, help="the later report, of the same kind as the earlier one")


def run(args: argparse.Namespace) -> int:
    options.show(args, compare(args.old, args.new))
    return 0
