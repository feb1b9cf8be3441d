"""Make a video from a prompt. With no arguments: the demo model, four steps beside Speculative Forcing."""

import argparse
from pathlib import Path
from typing import Any

from ..jobs.generating import FORMATS, VIDEO_FILES, check_destination, write_videos
from ..models.families import PRESETS
from ..utils.files import read_tensor
from . import options, step_options
from .options import flags, path

EXAMPLE = 'specforce generate --model longlive "a fox runs through snow" --frames 5s --mean-steps 2 -o out.mp4'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", help="several follow one another in one video")
    add = flags(parser)
    add("--prompt-embeds FILE", path, "in place of text: safetensors, [B, L, text_dim] or [L, text_dim]")
    add("-o --output PATH", path, ".mp4, .gif, or .safetensors for latents; with --prompts, a folder")
    add("--format", [suffix[1:] for suffix in FORMATS], "of the files in that folder")
    about = "show dense sampling and the depth map too (default: on the demo)"
    parser.add_argument("--compare", action=argparse.BooleanOptionalAction, help=about)
    add("--parallel", ("prompts", "stream"), "what torchrun's ranks share (default: a file's prompts, or the stream)")

    step_options.add_arguments(parser)
    options.add_arguments(parser, write_videos, decoder=True)


def run(args: argparse.Namespace) -> int:
    preset = PRESETS.get(args.model.lower())
    examples = preset.prompts if preset and preset.folder else ()  # a demo, which ships in the package
    sources = [source for source in (args.prompt, args.prompts, args.prompt_embeds) if source]
    if len(sources) > 1:
        raise ValueError("give prompts in one way: as text, with --prompts or with --prompt-embeds")
    if not sources and not examples:
        raise ValueError(f"{args.model} needs a prompt, as in: {EXAMPLE}")

    if args.format:
        format = args.format
    elif args.prompt_embeds:
        format = "safetensors"
    else:
        format = "gif" if examples else "mp4"
    stem = "latents" if format == "safetensors" else "specforce"
    output = args.output or Path("videos" if args.prompts else f"{stem}.{format}")
    if args.format and not args.prompts and output.suffix.lower() != f".{format}":
        raise ValueError(f"the output must end in {format}; got {output}")
    given: dict[str, Any] = {
        "output": output,
        "format": format if args.prompts else None,
        "method": step_options.policy(args),
    }
    suffix = check_destination(output, given["format"], bool(args.compare))
    options.guard(args, *(output.glob(VIDEO_FILES) if args.prompts else [output]), more_inputs=given["method"])

    given["compare"] = args.compare
    if args.compare is None:
        given["compare"] = bool(examples) and not args.prompts and suffix != ".safetensors"
    if args.prompt_embeds:
        given["prompts"] = _embeddings(args.prompt_embeds)
    elif not args.prompts:
        given["prompts"] = [[options.prompt(text) for text in args.prompt or examples[:1]]]
    options.show(args, options.call(args, write_videos, has_reference=given["compare"], **given))
    return 0


def _embeddings(file: Path) -> Any:
    prompt = read_tensor(file, "prompt_embeds")
    if prompt.ndim not in (2, 3):
        raise ValueError(f"{file} must hold [B, L, text_dim] or [L, text_dim]; got {list(prompt.shape)}")
    if not prompt.float().isfinite().all():
        raise ValueError(f"{file} must hold finite values; got NaN or infinity")
    return prompt if prompt.ndim == 3 else prompt[None]
