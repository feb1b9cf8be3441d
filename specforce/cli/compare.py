"""Compare two saved reports, or two folders of run_all.py, by FPS and by kernel."""

import argparse

from ..bench import compare
from . import options

EXAMPLE = "specforce compare old.json new.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=options.path, help="a report from `profile -o` or `bench -o`, or a folder")
    parser.add_argument("new", type=options.path, help="a later one of the same kind")


def run(args: argparse.Namespace) -> int:
    options.show(args, compare(args.old, args.new))
    return 0
