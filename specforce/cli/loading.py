"""The flags of a model, of its videos and of the device; and calling a command's function with them."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch

from ..bench.report import Report
from ..engine.schedule import Schedule
from ..jobs import read_prompts
from ..jobs.ranks import TIMEOUT, joined
from ..jobs.runner import JobRunner
from ..models import load_model
from ..models.families import PRESETS
from ..models.shared import PRECISIONS
from ..ops.attention.registry import KERNELS
from ..ops.backends import BACKENDS
from ..pipeline import Pipeline
from . import options
from .options import count, existing, flags, path, pixels, positive

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_STEPS = 50
TRAINING_STEPS = 1000  # Wan's scale of timesteps
SHIFT = 5


def add_arguments(parser: argparse.ArgumentParser, function: Callable[..., Report], decoder: bool = False) -> None:
    add = flags(parser.add_argument_group("the model"))
    add("--model MODEL", str, f"a checkpoint's file or folder, or one of {', '.join(PRESETS)}", default="demo")
    add("--weights PATH", path, "a local copy of the preset's generator")
    add("--lora PATH", path, "a LoRA to merge; repeat it for several", action="append")
    add("--lora-strength X", options.finite, "of the --lora before it (default: 1)", action=_Strength)
    add("--lora-alpha ALPHA", positive, "scale LoRAs by ALPHA / rank (default: their own)")
    add("--base FOLDER", path, "the encoders and the VAE: a local copy of Wan's or HunyuanVideo 1.5's repository")
    add("--entry NAME", str, "which generator, in a file that has several")
    add("--num-heads N", count, "for a checkpoint without a config, if heads are not 128 wide")
    add("--timesteps T,...", _levels, "the checkpoint's denoising_step_list, such as 1000,500 (default: the model's)")
    add("--first-timesteps T,...", _levels, "another list for a video's first chunk")
    add("--shift X", positive, f"how both are warped; 1 leaves them as they are (default: {SHIFT})")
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
    add("--poses FILE", _poses, "or its poses.npy, or HY-WorldPlay's pose.json")
    add("--intrinsics FILE", existing, "and its intrinsics.npy")
    add("--intrinsics-size HxW", pixels, "the picture they are for (default: 480x832)")
    add_runtime(parser, shares_work="group" in options.parameters(function))


def add_runtime(parser: argparse.ArgumentParser, shares_work: bool) -> None:
    options.add_device(parser)
    add = flags(parser)
    add("--dtype", DTYPES, "default: bfloat16 on a GPU, float32 on a CPU")
    add("--precision", PRECISIONS, "fp8 quantises the blocks' linear layers, which changes the result")
    add("--backend", BACKENDS, "the kernels to run")
    add("--attention", ("auto", *KERNELS), "the self-attention kernel (default: the fastest that is exact)")
    add("--window CHUNK,SINK,SIZE", options.window, "in latent frames; a SIZE of 'all' keeps every frame")
    add("--no-graphs", bool, "capture no CUDA graphs", dest="graphs", const=False)
    if shares_work:
        add("--timeout SECONDS", positive, "under torchrun, how long a rank waits for the others", default=TIMEOUT)


def call(args: argparse.Namespace, function: Callable[..., Report], **given: Any) -> Report:
    """Load the model, and call the function with the flags that it and `JobRunner` take."""
    _check_before_loading(args)
    given = {"prompts": args.prompts and read_prompts(args.prompts)} | given
    with runtime(args) as (device, dtype, group):
        loading = options.keywords(args, Pipeline.from_pretrained, load_model)
        loading |= {"device": device, "dtype": dtype, "schedule": _schedule(args)}
        pipe = Pipeline.from_pretrained(args.model, **loading)
        ranks = {} if group is None else {"group": group}
        return function(pipe, **options.keywords(args, function, JobRunner) | ranks | given)


@contextmanager
def runtime(args: argparse.Namespace) -> Iterator[tuple[torch.device, torch.dtype | None, Any]]:
    """The device, the dtype if one was asked for, and the group of torchrun's ranks."""
    device = options.device(args)
    with joined(device, args.timeout) if "timeout" in args else nullcontext() as group:
        yield device, DTYPES.get(args.dtype), group


def _check_before_loading(args: argparse.Namespace) -> None:
    """A preset's units are known, so a length or size that does not fit need not wait for a download."""
    if preset := PRESETS.get(args.model.lower()):
        chunk = (args.window or preset.window).chunk
        with warnings.catch_warnings(action="ignore"):  # the notices come later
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


def _poses(text: str) -> Any:
    if not path(text).exists():
        raise ValueError(f"must be a file; got {text}. A path in words goes in --actions")
    return path(text)


def _levels(text: str) -> list[float]:
    values = options.numbers(text.strip("[] "))
    falls = all(earlier > later for earlier, later in pairwise(values))
    if not (falls and 1 < values[0] <= TRAINING_STEPS and values[-1] > 0 and len(values) <= MAX_STEPS):
        expected = f"up to {MAX_STEPS} falling timesteps, from at most {TRAINING_STEPS} to above 0, such as 1000,500"
        raise ValueError(f"expected {expected}; got {text!r}")
    return [timestep / TRAINING_STEPS for timestep in values]


def _schedule(args: argparse.Namespace) -> Schedule | None:
    if args.timesteps is None:
        if args.first_timesteps or args.shift:
            raise ValueError("--first-timesteps and --shift need --timesteps")
        return None
    shift = args.shift or SHIFT
    return Schedule.shifted(
        args.timesteps, shift, args.first_timesteps and Schedule.shifted(args.first_timesteps, shift)
    )
