"""Make a video from a prompt. With no arguments: the demo model, four steps beside Speculative Forcing."""

import argparse
from pathlib import Path
from typing import Any

from ..jobs.generating import FORMATS, VIDEO_FILES, check_destination, write_videos
from ..models.families import PRESETS
from ..utils.files import read_tensor
from . import options, step_options
from .options import flags, path

USAGE = "[PROMPT ...] [--model MODEL] [--mean-steps STEPS] [-o PATH] [options]"
MOST_USED = ("--model", "--output", "--frames", "--size", "--seed", "--mean-steps", "--recipe", "--decoder")
EXAMPLE = 'specforce generate --model longlive "a fox runs through snow" --frames 5s --mean-steps 2 -o out.mp4'


def add_arguments(parser: options.Parser) -> None:
    about = "the text of the prompt; several prompts follow one another in one video"
    parser.section(options.MOST_USED).add_argument("prompt", nargs="*", help=about)
    step_options.add_arguments(parser)
    options.add_arguments(parser, write_videos, decoder=True)

    add = flags(parser, options.VIDEOS)
    add("--prompt-embeds FILE", path, "prompt embeddings, not text: safetensors, [B, L, text_dim] or [L, text_dim]")
    add = flags(parser, options.RUNTIME)
    about = "what torchrun's ranks divide: the prompts of a file, or each video's passes (stream)"
    add("--parallel", ("prompts", "stream"), f"{about} (default: prompts with --prompts, else stream)")

    add = flags(parser, options.OUTPUT)
    add(
        "-o --output PATH", path, "the file to write: .mp4, .gif, or .safetensors for latents. With --prompts, a folder"
    )
    add("--format", [suffix[1:] for suffix in FORMATS], "the format of the files in the output folder of --prompts")
    about = "show the video beside one that ran every step, and the depth map (default: yes for a demo model)"
    parser.section(options.OUTPUT).add_argument("--compare", action=argparse.BooleanOptionalAction, help=about)


def run(args: argparse.Namespace) -> int:
    preset = PRESETS.get(args.model.lower())
    examples = preset.prompts if preset and preset.folder else ()  # only a demo has a folder: it ships in the package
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
        "method": step_options.method_spec(args),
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
