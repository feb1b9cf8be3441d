"""The flags that commands share, and the pipeline and the policy that they name."""

import argparse
import inspect
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ..context import parse
from ..engine import TRAINING_STEPS, Schedule, Window
from ..jobs import read_prompts
from ..jobs.ranks import TIMEOUT, joined
from ..jobs.runner import JobRunner
from ..methods.catalogue import CATALOGUE
from ..methods.recipe import Recipe, named_files
from ..models import load_model
from ..models.families import PRESETS
from ..models.precision import PRECISIONS
from ..ops.attention.registry import KERNELS
from ..ops.backends import BACKENDS
from ..pipeline import Pipeline
from ..pipeline.method_spec import MethodSpec, context_names
from ..utils.files import check_output, check_spared
from ..utils.memory import usable_device
from ..utils.report import Report

MAX_COUNT = 1_000_000
NO_INPUTS = ("output", "plot", "profile", "prompt", "command")  # flags
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_STEPS = 50
SHIFT = 5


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
            more |= {"type": partial(_parsed, kind), "metavar": usage.split()[-1]}
        else:
            more |= {"type": lambda text: text if text in kind else text.lower(), "choices": kind}
        if kind is not bool and default not in (None, (), inspect.Parameter.empty):
            about += f" (default: {','.join(map(str, default)) if isinstance(default, tuple) else default})"
            more |= {"default": default} if name == "output" else {}  # so that inputs can be checked against it
        parser.add_argument(*names, help=about, **more)

    return add


def add_method(parser: Any, about: str, **more: Any) -> None:
    forms = f"NAME[:VALUE,OPTION=VALUE,...], from {', '.join(sorted(CATALOGUE))}; or your own module:Class"
    flags(parser)("--verifier --method SPEC", MethodSpec.parse, f"{about}: {forms}", **{"dest": "method"} | more)


def keywords(args: argparse.Namespace, *functions: Callable[..., Any]) -> dict[str, Any]:
    """The flags that were given, of those that the functions take."""
    return {name: value for name in parameters(*functions) if (value := getattr(args, name, None)) is not None}


def parameters(*functions: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: each for function in functions for name, each in inspect.signature(function).parameters.items()}


def _parsed(kind: Callable[[str], Any], text: str) -> Any:
    try:
        return kind(text)
    except (ValueError, OSError) as error:  # whose message argparse would drop
        raise argparse.ArgumentTypeError(error) from None


def guard(args: argparse.Namespace, *outputs: Path, more_inputs: Any = None) -> None:
    """Refuse outputs that cannot be written, or that are files which any other flag makes the command read."""
    preset = PRESETS.get(str(getattr(args, "model", "")).lower())
    given = [value for name, value in vars(args).items() if name not in NO_INPUTS and not (name == "model" and preset)]
    heads = [name.partition(":")[2] for name in getattr(args, "context", None) or ()]
    check_spared(_names([given, heads, more_inputs, preset and preset.folder]), outputs)
    for output in outputs:
        check_output(output)


def _names(value: Any) -> Iterator[str | Path]:
    if isinstance(value, MethodSpec):
        value = [*value.files.values(), *value.inputs]
    if isinstance(value, Recipe):
        value = [value.path, *named_files(value.settings).values()]
    if isinstance(value, str | Path):
        yield value
    if isinstance(value, list | tuple):
        for part in value:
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


def existing(text: str, hint: str = "") -> Path:
    if not path(text).exists():
        raise ValueError(f"must be a file; got {text}{hint}")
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


def context(text: str) -> str:
    for name in context_names(text):
        parse(name)
    return text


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


def add_arguments(parser: argparse.ArgumentParser, function: Callable[..., Report], decoder: bool = False) -> None:
    add = flags(parser.add_argument_group("the model"))
    add("--model MODEL", str, f"a checkpoint's file or folder, or one of {', '.join(PRESETS)}", default="demo")
    add("--weights PATH", path, "a local copy of the preset's generator")
    add("--lora PATH", path, "a LoRA to merge; repeat it for several", action="append")
    add("--lora-strength X", finite, "of the --lora before it (default: 1)", action=_Strength)
    add("--lora-alpha ALPHA", positive, "scale LoRAs by ALPHA / rank (default: their own)")
    add("--base FOLDER", path, "the encoders and the VAE: a local copy of Wan's or HunyuanVideo 1.5's repository")
    add("--entry NAME", str, "which generator, in a file that has several")
    add("--num-heads N", count, "for a checkpoint without a config, if heads are not 128 wide")
    add_schedule(add)
    if decoder:
        add("--decoder NAME", str, "wan, the VAE (default); tiny, which is much faster and softer; or a TAEHV file")

    add = flags(parser.add_argument_group("the videos"), function)
    add("--prompts FILE", path, 'a prompt a line, JSON such as {"prompts": [...]}, or CSV with a prompt column')
    add("--frames LENGTH", str, "video frames or seconds, such as 81 or 5s (default: the model's)")
    add("--size HxW", pixels, "pixels (default: the model's)")
    add("--seed SEED", int, "video i gets SEED + i")
    add("--switch-at LENGTHS", str, "where a video's later prompts start, such as 45,93 or 3s,6s (default: evenly)")
    add("--new-sink", bool, "at a switch, the window's oldest frames become the sink")
    add("--relative", bool, "count positions from the window's start, for very long video")
    add("--image FILE", existing, "a world model's scene, or a still that heads the video")
    add("--video FILE", existing, "a video to continue; --frames includes it")
    add("--leading-frame", bool, "the image or first frame is a chunk of its own, and is not held")
    add("--actions PATH", str, "a camera path: 'forward 50, yaw-left 50', 'w-15, right-16', or 'random' (the default)")
    about = "or a file of it: poses.npy, or HY-WorldPlay's pose.json"
    add("--poses FILE", partial(existing, hint=". A path in words goes in --actions"), about)
    add("--intrinsics FILE", existing, "and its intrinsics.npy")
    add("--intrinsics-size HxW", pixels, "the picture they are for (default: 480x832)")
    add_runtime(parser, shares_work="group" in parameters(function))


def add_schedule(add: Callable[..., None]) -> None:
    add("--timesteps T,...", _levels, "the checkpoint's denoising_step_list, such as 1000,500 (default: the model's)")
    add("--first-timesteps T,...", _levels, "another list for a video's first chunk")
    add("--shift X", positive, f"how both are warped; 1 leaves them as they are (default: {SHIFT})")


def add_runtime(parser: argparse.ArgumentParser, shares_work: bool, backends: Collection[str] = BACKENDS) -> None:
    add_device(parser)
    add = flags(parser)
    add("--dtype", DTYPES, "default: bfloat16 on a GPU, float32 on a CPU")
    add("--precision", PRECISIONS, "fp8 quantises the blocks' linear layers, which changes the result")
    add("--backend", backends, "the kernels to run")
    add("--attention", ("auto", *KERNELS), "the self-attention kernel (default: the fastest that is exact)")
    about = "short-clean[:FRAMES], recent:SINK,FRAMES, forcing-kv[:FILE] or none: what heads read. Repeat it for more"
    add("--context POLICY", context, about, action="append")
    about = "what `specforce calibrate` saved. Other flags override it"
    add("--calibration --recipe FILE", path, about, dest="recipe")
    add("--other-weights", bool, "accept maps, heads, predictors and recipes made for other weights")
    add("--window CHUNK,SINK,SIZE", window, "in latent frames; a SIZE of 'all' keeps every frame")
    add("--no-graphs", bool, "capture no CUDA graphs", dest="graphs", const=False)
    if shares_work:
        add("--timeout SECONDS", positive, "under torchrun, how long a rank waits for the others", default=TIMEOUT)


def read_recipe(args: argparse.Namespace, method: MethodSpec | None = None) -> MethodSpec | None:
    """Give the flags that were left out the recipe's values, and return its policy unless `method` overrides that."""
    if args.recipe is None:
        return method
    args.recipe = Recipe.load(args.recipe)
    for name in ("context", "precision", "attention"):
        setattr(args, name, getattr(args, name) or getattr(args.recipe, name))
    return MethodSpec.of(args.recipe, method)


def call(
    args: argparse.Namespace, function: Callable[..., Report], has_reference: bool = False, **given: Any
) -> Report:
    """Load the model, and call the function with the flags that it and `JobRunner` take.

    A function that `has_reference` gets the native model, and quantises a copy.
    """
    _check_before_loading(args)
    given = {"prompts": args.prompts and read_prompts(args.prompts)} | given
    with runtime(args) as (device, dtype, group):
        loading = keywords(args, Pipeline.from_pretrained, load_model)
        loading |= {"device": device, "dtype": dtype, "schedule": schedule(args), "recipe": None}  # the flags have it
        loading["precision"] = None if has_reference else args.precision
        pipe = Pipeline.from_pretrained(args.model, **loading)
        if args.recipe:
            args.recipe.check(pipe.model, bool(args.other_weights))
        ranks = {} if group is None else {"group": group}
        return function(pipe, **keywords(args, function, JobRunner) | ranks | given)


@contextmanager
def runtime(args: argparse.Namespace) -> Iterator[tuple[torch.device, torch.dtype | None, Any]]:
    """The device, the dtype if one was asked for, and the group of torchrun's ranks."""
    chosen = device(args)
    with joined(chosen, args.timeout) if "timeout" in args else nullcontext() as group:
        yield chosen, DTYPES.get(args.dtype), group


def _check_before_loading(args: argparse.Namespace) -> None:
    """A preset's units are known, so a length or size that does not fit need not wait for a download."""
    if preset := PRESETS.get(args.model.lower()):
        chunk = (args.window or preset.window).chunk
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the notices come later
            if args.frames and args.frames.lower() != "endless" and not args.video:  # which may be one leading frame
                preset.units.latent_frames(args.frames, chunk, bool(args.leading_frame) % chunk)
        if args.size:
            preset.units.latent_size(args.size, preset.patch)


class _Strength(argparse.Action):
    """A flag of its own, as any mark between a path and a number could be part of a file's name."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if not args.lora or isinstance(args.lora[-1], tuple):
            raise argparse.ArgumentError(self, "must follow the --lora that it belongs to, once")
        args.lora[-1] = (args.lora[-1], value)


def _levels(text: str) -> list[float]:
    values = numbers(text.strip("[] "))
    falls = all(earlier > later for earlier, later in pairwise(values))
    if not (falls and 1 < values[0] <= TRAINING_STEPS and values[-1] > 0 and len(values) <= MAX_STEPS):
        expected = f"up to {MAX_STEPS} falling timesteps, from at most {TRAINING_STEPS} to above 0, such as 1000,500"
        raise ValueError(f"expected {expected}; got {text!r}")
    return [timestep / TRAINING_STEPS for timestep in values]


def schedule(args: argparse.Namespace) -> Schedule | None:
    if args.timesteps is None:
        if args.first_timesteps or args.shift:
            raise ValueError("--first-timesteps and --shift need --timesteps")
        return None
    shift = args.shift or SHIFT
    first = args.first_timesteps and Schedule.shifted(args.first_timesteps, shift)
    return Schedule.shifted(args.timesteps, shift, first)
