"""The flags that commands share, and the pipeline and the method spec that they name."""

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
from typing import Any, NoReturn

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
from ..utils.memory import default_device, usable_device
from ..utils.report import Report

MAX_COUNT = 1_000_000
NO_INPUTS = ("output", "plot", "profile", "prompt", "command")  # flags that name no input file
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_STEPS = 50
SHIFT = 5

# Headings in `--help` that several modules add flags to.
MOST_USED = "most used"
MODEL = "the model"
VIDEOS = "the videos"
RUNTIME = "the device and the kernels"
OUTPUT = "output"

FRAMES_HELP = (
    "a video's length in video frames or seconds, such as 81 or 5s. In Python, frames= of pipe(...) and generate "
    "counts latent frames instead: for Wan, 81 video frames are 21 latent frames"
)
MEAN_STEPS_HELP = "mean denoising steps per token, not counting the first chunk"
BUDGET_HELP = (
    "a step plan: the share of the tokens that each step after the first computes, such as 0.15,0.25,0.6. "
    "A method spec's budget= differs: it takes mean steps, like --mean-steps"
)
DECODER_HELP = (
    "the decoder to time: wan or tiny with random weights, a TAEHV file, own (the model's) or none "
    "(default: the one that `specforce generate` uses)"
)


class UsageError(Exception):
    """A user's mistake that is not about a bad value, such as tuning without a GPU."""


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line, and whose help lists the flags under headings.

    most_used:  the flags that are listed first, under "most used", in place of their usual heading
    """

    def __init__(self, *args: Any, most_used: Collection[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.most_used = most_used
        self._sections = {MOST_USED: self.add_argument_group(MOST_USED)}

    def section(self, heading: str, flag: str = "") -> Any:
        """Return the argument group with this heading, or the "most used" group if `flag` belongs there."""
        if flag in self.most_used:
            heading = MOST_USED
        if heading not in self._sections:
            self._sections[heading] = self.add_argument_group(heading)
        return self._sections[heading]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def flags(
    parser: Parser, heading: str, *functions: Callable[..., Any], exclusive: bool = False, required: bool = False
) -> Callable[..., None]:
    """Return a function that adds a flag under `heading`, as in `add("-o --output FILE", path, "the help")`.

    Its second argument is a function that parses the flag's text, the flag's choices, or `bool` for a switch.

    functions:  the help shows the default of their parameter of the same name
    exclusive:  at most one of the flags may be given; or exactly one, if `required`
    """
    defaults = {name: parameter.default for name, parameter in parameters(*functions).items()}
    one_of = parser.section(heading).add_mutually_exclusive_group(required=required) if exclusive else None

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
            if name == "output":  # `guard` must see the default output too, to check it against the inputs
                more["default"] = default
        group = one_of or parser.section(heading, names[-1])
        group.add_argument(*names, help=about, **more)

    return add


def add_method(add: Callable[..., None], about: str, **more: Any) -> None:
    """Add `--method`, which takes a method spec. `about` says what the command does with it."""
    forms = f"SPEC is NAME[:VALUE,OPTION=VALUE,...], with NAME one of {', '.join(sorted(CATALOGUE))}"
    trap = "In a SPEC, budget= takes mean steps (budget=2), unlike the flag --budget, which takes shares of tokens"
    about = f"{about}. {forms}, or your own module:Class. {trap}"
    add("--verifier --method SPEC", MethodSpec.parse, about, **{"dest": "method"} | more)


def keywords(args: argparse.Namespace, *functions: Callable[..., Any]) -> dict[str, Any]:
    """Return the values of the flags that were given and that the functions take as keywords."""
    return {name: value for name in parameters(*functions) if (value := getattr(args, name, None)) is not None}


def parameters(*functions: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: each for function in functions for name, each in inspect.signature(function).parameters.items()}


def _parsed(kind: Callable[[str], Any], text: str) -> Any:
    try:
        return kind(text)
    except (ValueError, OSError) as error:  # argparse would drop the message of these
        raise argparse.ArgumentTypeError(error) from None


def guard(args: argparse.Namespace, *outputs: Path, more_inputs: Any = None) -> None:
    """Raise if an output cannot be written, or is a file that another flag makes the command read."""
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
    """Print the report as text or JSON. Under torchrun, only rank 0 prints."""
    if os.environ.get("RANK", "0") == "0":
        text = json.dumps(report, indent=2) if args.json else "\n".join([str(report), *last_lines])
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def add_device(parser: Parser) -> None:
    about = "the device to run on: cpu, cuda or cuda:N (default: cuda if there is a GPU)"
    parser.section(RUNTIME, "--device").add_argument("--device", type=str.lower, help=about)


def device(args: argparse.Namespace) -> torch.device:
    name = args.device or default_device()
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
    """Decode a prompt from the command line.

    Bytes that the locale could not read, which Python escapes, must be UTF-8.
    """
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
    if mark == "*" and first != second:  # Wan's script writes W*H, and LingBot's H*W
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


def add_arguments(parser: Parser, function: Callable[..., Report], decoder: bool = False) -> None:
    """Add the flags of every command that loads a model and generates videos. Defaults come from `function`."""
    _add_videos(parser, function)
    _add_model(parser, decoder)
    add_schedule(parser)
    add_runtime(parser, shares_work="group" in parameters(function))


def _add_model(parser: Parser, decoder: bool) -> None:
    add = flags(parser, MODEL)
    add("--model MODEL", str, f"a checkpoint's file or folder, or a preset: {', '.join(PRESETS)}", default="demo")
    add("--weights PATH", path, "a local copy of the preset's generator, in place of its download")
    add("--lora PATH", path, "a LoRA to merge into the weights; repeat the flag for several", action="append")
    add("--lora-strength X", finite, "the strength of the --lora just before this flag (default: 1)", action=_Strength)
    add("--lora-alpha ALPHA", positive, "scale each LoRA by ALPHA / rank (default: each LoRA's own alpha)")
    add("--base FOLDER", path, "a local copy of Wan's or HunyuanVideo 1.5's repository, for the encoders and the VAE")
    add("--entry NAME", str, "the generator to load, from a checkpoint that holds several")
    add("--num-heads N", count, "attention heads, for a checkpoint that has no config and whose head_dim is not 128")
    if decoder:
        about = "the decoder: wan, the VAE (default); tiny, which is much faster and softer; or a TAEHV file"
        add("--decoder NAME", str, about)


def _add_videos(parser: Parser, function: Callable[..., Report]) -> None:
    add = flags(parser, VIDEOS, function)
    about = 'a file with one prompt per line, JSON such as {"prompts": [...]}, or CSV with a prompt column'
    add("--prompts FILE", path, about)
    add("--frames LENGTH", str, f"{FRAMES_HELP} (default: the model's)")
    add("--size HxW", pixels, "height and width in pixels, such as 480x832 (default: the model's)")
    add("--seed SEED", int, "the seed of the first video; video i gets SEED + i")
    about = "the video frames or seconds at which a video's later prompts start, such as 45,93 or 3s,6s"
    add("--switch-at LENGTHS", str, f"{about} (default: evenly spaced)")
    add("--new-sink", bool, "at a prompt switch, make the window's oldest frames the attention sink")
    add("--relative", bool, "count RoPE positions from the window's start, for very long videos")

    add = flags(parser, "images, videos and camera paths as input", function)
    add("--image FILE", existing, "an image to start the video from, or a world model's scene")
    add("--video FILE", existing, "a video to continue; --frames includes its length")
    about = "make --image, or the first frame of --video, a chunk of its own, so that an image is not held still"
    add("--leading-frame", bool, about)
    about = "a world model's camera path in words: 'forward 50, yaw-left 50', 'w-15, right-16', or 'random' (default)"
    add("--actions PATH", str, about)
    about = "a world model's camera path as a file: poses.npy, or HY-WorldPlay's pose.json"
    add("--poses FILE", partial(existing, hint=". A path in words goes in --actions"), about)
    add("--intrinsics FILE", existing, "the camera's intrinsics.npy, which goes with --poses")
    add("--intrinsics-size HxW", pixels, "the image size in pixels that --intrinsics is for (default: 480x832)")


def add_schedule(parser: Parser) -> None:
    """Add the flags that say how a checkpoint was trained to sample: its timesteps and its attention window."""
    add = flags(parser, "the schedule and the window")
    add("--timesteps T,...", _levels, "the checkpoint's denoising_step_list, such as 1000,500 (default: the model's)")
    add("--first-timesteps T,...", _levels, "the timesteps of a video's first chunk, if they differ from --timesteps")
    about = f"the timestep shift for --timesteps and --first-timesteps; 1 leaves them as they are (default: {SHIFT})"
    add("--shift X", positive, about)
    about = "latent frames in a chunk, in the attention sink and in the whole window, such as 3,3,12"
    add("--window CHUNK,SINK,SIZE", window, f"{about}; a SIZE of 'all' keeps every frame (default: the model's)")


def add_runtime(parser: Parser, shares_work: bool, backends: Collection[str] = BACKENDS) -> None:
    """Add the flags for the device, the kernels and the approximations. `shares_work` means that torchrun applies."""
    add = flags(parser, "recipes and approximations")
    about = "apply the settings that `specforce calibrate` saved. Other flags override them"
    add("--calibration --recipe FILE", path, about, dest="recipe")
    add("--other-weights", bool, "accept refresh maps, verifier heads, predictors and recipes made for other weights")
    add("--precision", PRECISIONS, "fp8 quantises the transformer blocks' linear layers, which changes the result")
    about = "a context policy, which limits the keys that each head reads and changes the result"
    forms = "short-clean[:FRAMES], recent:SINK,FRAMES, forcing-kv[:FILE] or none"
    add("--context POLICY", context, f"{about}: {forms}. Repeat the flag for several", action="append")

    add_device(parser)
    add = flags(parser, RUNTIME)
    add("--dtype", DTYPES, "the dtype of weights and activations (default: bfloat16 on a GPU, float32 on a CPU)")
    add("--backend", backends, "the implementation of the kernels to run (default: auto)")
    add("--attention", ("auto", *KERNELS), "the self-attention kernel (default: the fastest that is exact)")
    add("--no-graphs", bool, "do not capture CUDA graphs", dest="graphs", const=False)
    if shares_work:
        add("--timeout SECONDS", positive, "under torchrun, how long a rank waits for the others", default=TIMEOUT)


def read_recipe(args: argparse.Namespace, method: MethodSpec | None = None) -> MethodSpec | None:
    """Fill the flags that were left out from `--recipe`.

    Return the recipe's method spec, unless `method` overrides it.
    """
    if args.recipe is None:
        return method
    args.recipe = Recipe.load(args.recipe)
    for name in ("context", "precision", "attention"):
        setattr(args, name, getattr(args, name) or getattr(args.recipe, name))
    return MethodSpec.of(args.recipe, method)


def call(
    args: argparse.Namespace, function: Callable[..., Report], has_reference: bool = False, **given: Any
) -> Report:
    """Load the model, and call `function` with the flags that it and `JobRunner` take.

    With `has_reference`, the function gets the unquantised model, and quantises a copy itself.
    """
    _check_before_loading(args)
    given = {"prompts": args.prompts and read_prompts(args.prompts)} | given
    with runtime(args) as (device, dtype, group):
        loading = keywords(args, Pipeline.from_pretrained, load_model)
        # `read_recipe` has applied the recipe to the flags.
        loading |= {"device": device, "dtype": dtype, "schedule": schedule(args), "recipe": None}
        loading["precision"] = None if has_reference else args.precision
        pipe = Pipeline.from_pretrained(args.model, **loading)
        if args.recipe:
            args.recipe.check(pipe.model, bool(args.other_weights))
        ranks = {} if group is None else {"group": group}
        return function(pipe, **keywords(args, function, JobRunner) | ranks | given)


@contextmanager
def runtime(args: argparse.Namespace) -> Iterator[tuple[torch.device, torch.dtype | None, Any]]:
    """Yield the device, the dtype if one was asked for, and torchrun's process group."""
    chosen = device(args)
    with joined(chosen, args.timeout) if "timeout" in args else nullcontext() as group:
        yield chosen, DTYPES.get(args.dtype), group


def _check_before_loading(args: argparse.Namespace) -> None:
    """Check `--frames` and `--size` against a preset's units, so that a mistake does not wait for a download."""
    if preset := PRESETS.get(args.model.lower()):
        chunk = (args.window or preset.window).chunk
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the same warnings are given later
            # A video of one frame would change the valid lengths.
            if args.frames and args.frames.lower() != "endless" and not args.video:
                preset.units.latent_frames(args.frames, chunk, bool(args.leading_frame) % chunk)
        if args.size:
            preset.units.latent_size(args.size, preset.patch)


class _Strength(argparse.Action):
    """`--lora-strength`. It is a separate flag because any separator in PATH:STRENGTH could be part of a file name."""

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
