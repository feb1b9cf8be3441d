"""Flags and their types. A flag is a library function's keyword of the same name, whose default holds without it."""

import argparse
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from ..bench.report import Report
from ..engine.window import Window
from ..methods.catalogue import CATALOGUE
from ..models.families import PRESETS
from ..pipeline.policies import Policy
from ..utils.files import check_output
from ..utils.inputs import check_spared
from ..utils.memory import usable_device

MAX_COUNT = 1_000_000
NO_INPUTS = ("output", "plot", "profile", "prompt", "command")  # flags


class UsageError(Exception):
    """A user's mistake that is no ValueError by nature."""


def flags(parser: Any, *functions: Callable[..., Any]) -> Callable[..., None]:
    """Gives `add(usage, kind, about)`, as in `add("-o --output FILE", path, "...")`.

    A kind is a function of the flag's text, its choices, or `bool` for a switch. The help gets the functions' default.
    """
    defaults = {name: parameter.default for name, parameter in parameters(*functions).items()}

    def add(usage: str, kind: Callable[[str], Any] | Collection[str], about: str, **more: Any) -> None:
        names = [word for word in usage.split() if word.startswith("-")]
        name = more.get("dest", names[-1].lstrip("-").replace("-", "_"))
        default = more.get("default", defaults.get(name))
        if kind is bool:
            more = {"action": "store_const", "const": True} | more
        elif callable(kind):
            more |= {"type": _explaining(kind), "metavar": usage.split()[-1]}
        else:
            more |= {"type": lambda text: text if text in kind else text.lower(), "choices": kind}
        if kind is not bool and default not in (None, (), inspect.Parameter.empty):
            about += f" (default: {','.join(map(str, default)) if isinstance(default, tuple) else default})"
            more |= {"default": default} if name == "output" else {}  # so that inputs can be checked against it
        parser.add_argument(*names, help=about, **more)

    return add


def add_method(parser: Any, about: str, **more: Any) -> None:
    forms = f"NAME[:VALUE,OPTION=VALUE,...], from {', '.join(sorted(CATALOGUE))}; or your own module:Class"
    flags(parser)("--verifier --method SPEC", Policy.parse, f"{about}: {forms}", **{"dest": "method"} | more)
    flags(parser)("--other-weights", bool, "accept maps, heads, predictors and calibrations made for other weights")


def keywords(args: argparse.Namespace, *functions: Callable[..., Any]) -> dict[str, Any]:
    """The flags that were given, of those that the functions take."""
    return {name: value for name in parameters(*functions) if (value := getattr(args, name, None)) is not None}


def parameters(*functions: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: each for function in functions for name, each in inspect.signature(function).parameters.items()}


def _explaining(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return kind(text)
        except ValueError as error:  # whose message argparse would drop
            raise argparse.ArgumentTypeError(error) from None

    return parse


def guard(args: argparse.Namespace, *outputs: Path, more_inputs: Any = None) -> None:
    """Refuse outputs that cannot be written, or that are files which any other flag makes the command read."""
    preset = PRESETS.get(str(getattr(args, "model", "")).lower())
    given = [value for name, value in vars(args).items() if name not in NO_INPUTS and not (name == "model" and preset)]
    check_spared(_names([given, more_inputs, preset and preset.folder]), outputs)
    for output in outputs:
        check_output(output)


def _names(value: Any) -> Iterator[str | Path]:
    if isinstance(value, Policy):
        value = [*value.files.values(), *value.inputs]
    if isinstance(value, str | Path):
        yield value
    for part in value if isinstance(value, list | tuple) else ():
        yield from _names(part)


def show(args: argparse.Namespace, report: Report, *last_lines: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        text = json.dumps(report, indent=2) if args.json else "\n".join([str(report), *last_lines])
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, help="cpu, cuda or cuda:N (default: cuda if there is one)")


def device(args: argparse.Namespace) -> torch.device:
    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return usable_device(f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" and "LOCAL_RANK" in os.environ else name)


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def existing(text: str) -> Path:
    if not path(text).exists():
        raise ValueError(f"must be a file; got {text}")
    return path(text)


def ending(*suffixes: str) -> Callable[[str], Path]:
    def parse(text: str) -> Path:
        if path(text).suffix.lower() not in suffixes:
            raise ValueError(f"must end in {' or '.join(suffixes)}; got {text}")
        return path(text)

    return parse


def prompt(text: str) -> str:
    """Python keeps as escapes the bytes that the locale cannot read, and those are UTF-8 or nothing."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ValueError(f"{text!a} is neither UTF-8 nor in the locale's encoding; set LANG to match it") from None


def window(text: str) -> Window:
    if not (match := re.fullmatch(r"(\d+),(\d+),(\d+|all)", text.lower().replace(" ", ""))):
        raise ValueError(f"expected CHUNK,SINK,SIZE such as 3,3,12 or 3,0,all; got {text!r}")
    return Window(int(match[1]), int(match[2]), None if match[3] == "all" else int(match[3]))


def pixels(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})([x*,\u00d7])(\d{1,9})", text.lower().replace(" ", ""))):
        raise ValueError(f"expected HEIGHTxWIDTH in pixels, such as 480x832; got {text!r}")
    first, mark, second = match.groups()
    if mark == "*" and first != second:  # Wan's script puts the width before it, and LingBot's the height
        raise ValueError(f"{text} has two readings; write HxW: {second}x{first} for {first} wide, or {first}x{second}")
    return int(first), int(second)


def numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise ValueError(f"expected numbers with commas between them; got {text!r}") from None


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, at most {MAX_COUNT:,}; got {text!r}")
    return int(text)


def finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"expected a finite number; got {text!r}")
    return float(text)


def positive(text: str) -> float:
    if finite(text) <= 0:
        raise ValueError(f"expected a positive number; got {text!r}")
    return float(text)
