"""The `specforce` command. Each subcommand has `add_arguments`, `run`, `USAGE`, `EXAMPLE` and `MOST_USED`."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from .. import __version__
from ..bench.profiler.measuring import NoKernelTimesError
from . import bench, compare, doctor, generate, profile, tune
from .options import OUTPUT, Parser, UsageError
from .studies import STUDIES

__all__ = ["main"]

COMMANDS: dict[str, Any] = {
    "generate": generate,
    "profile": profile,
    "bench": bench,
    "compare": compare,
    "doctor": doctor,
    "tune": tune,
    **STUDIES,
}
MISTAKES = (UsageError, ValueError, OSError, ImportError, MemoryError, torch.OutOfMemoryError)
FAILURES = (FloatingPointError, NoKernelTimesError)  # of a command whose arguments were right


@contextmanager
def _terminating_gently() -> Iterator[None]:
    """Make SIGTERM end a command as Ctrl-C does."""

    def stop(number: int, frame: object) -> NoReturn:
        raise KeyboardInterrupt(number)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a user's mistake, 1 for a failed check or a NaN result."""
    parser = Parser("specforce", description="Fast video diffusion.", epilog="example: specforce generate")
    parser.add_argument("--version", action="version", version=f"specforce {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            usage=f"%(prog)s {module.USAGE}",
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # adding a flag could make an abbreviation in a script ambiguous
            add_help=False,  # so that "most used" comes first
            most_used=module.MOST_USED,
        )
        module.add_arguments(command)
        output = command.section(OUTPUT)
        output.add_argument("--json", action="store_true", help="print the result as JSON")
        output.add_argument("-h", "--help", action="help", help="show this help and exit")
    args = parser.parse_args(argv)
    # The arguments as typed, which `eval` repeats in its advice.
    args.words = iter(sys.argv[1:] if argv is None else argv)

    def tell(message: object, *_: object, **__: object) -> None:
        print(f"specforce {args.command}: {' '.join(str(message).split())}", file=sys.stderr)

    try:
        with warnings.catch_warnings(), _terminating_gently():
            warnings.showwarning = tell
            return COMMANDS[args.command].run(args)
    except (*MISTAKES, *FAILURES) as error:
        tell(error)
        return 1 if isinstance(error, FAILURES) else 2
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if stop.args == (signal.SIGTERM,) else signal.SIGINT)
