"""Options that several commands share. On the command line, lengths are video frames and sizes are pixels."""

import argparse
import re
from pathlib import Path

import torch
from torch import Tensor

from ..files import open_tensors
from ..models.checkpoint import usable_device
from ..ops.backends import BACKENDS, pick_backend
from ..window import Window

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
PIXELS_PER_LATENT = 8


class UsageError(Exception):
    """A user's mistake that is no ValueError by nature."""


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, help="cpu, cuda or cuda:N (default: cuda if there is one)")


def add_runtime(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument("--backend", type=str.lower, choices=BACKENDS, default="auto", help="the kernels to run")
    parser.add_argument(
        "--window",
        type=window,
        default=Window(),
        metavar="CHUNK,SINK,SIZE",
        help="in latent frames; a SIZE of 'all' keeps every frame (default: 3,3,12)",
    )
    parser.add_argument("--no-graphs", dest="graphs", action="store_const", const=False, help="capture no CUDA graphs")


def device(args: argparse.Namespace) -> torch.device:
    return usable_device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def runtime(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    """The device and dtype asked for, once it is known that the backend runs there."""
    place = device(args)
    try:
        pick_backend(args.backend, place)
    except RuntimeError as error:
        raise UsageError(error) from None
    return place, DTYPES[args.dtype or ("bfloat16" if place.type == "cuda" else "float32")]


def window(text: str) -> Window:
    if not (match := re.fullmatch(r"(\d+),(\d+),(\d+|all)", text.lower().replace(" ", ""))):
        raise argparse.ArgumentTypeError(f"expected CHUNK,SINK,SIZE such as 3,3,12 or 3,0,all; got {text!r}")
    try:
        return Window(int(match[1]), int(match[2]), None if match[3] == "all" else int(match[3]))
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers with commas between them; got {text!r}") from None


def latent_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[x*,\u00d7](\d+)", text.lower().replace(" ", ""))):
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH in pixels, such as 480x832; got {text!r}")
    (height, width), token = map(int, match.groups()), 2 * PIXELS_PER_LATENT
    nearest = tuple(max(1, round(side / token)) * token for side in (height, width))
    if nearest != (height, width):
        message = f"height and width must be multiples of {token}, such as {nearest[0]}x{nearest[1]}; got {text}"
        raise argparse.ArgumentTypeError(message)
    return height // PIXELS_PER_LATENT, width // PIXELS_PER_LATENT


def video_frames(latent_frames: int) -> int:
    return 4 * latent_frames - 3


def latent_frames(frames: int | None, chunk: int) -> int:
    """The latent frames of `--frames`; by default, the whole chunks that cover 81 video frames."""
    if frames is None:
        return -(-21 // chunk) * chunk
    chunks = max(1, (frames + 3) // (4 * chunk))
    if frames != video_frames(chunks * chunk):
        nearest = f"{video_frames(chunks * chunk)} or {video_frames((chunks + 1) * chunk)}"
        raise ValueError(
            f"--frames must be 4n - 3 for n a multiple of the chunk, {chunk}, such as {nearest}; got {frames}"
        )
    return chunks * chunk


def read_tensor(file: Path, name: str) -> Tensor:
    """The tensor `name` of a safetensors file, or its only one."""
    tensors = open_tensors(file)
    names = tensors.keys()
    if name not in names and len(names) != 1:
        raise ValueError(f"{file} must hold a tensor named {name}, or only one; got {', '.join(names[:6]) or 'none'}")
    return tensors.get_tensor(name if name in names else names[0])
