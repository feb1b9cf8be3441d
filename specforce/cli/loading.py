"""The options that choose a model, and loading it."""

import argparse
from dataclasses import replace
from pathlib import Path

from ..jobs.runner import JobRunner
from ..pipeline import Pipeline
from ..pipeline.decoder_choice import DECODERS
from ..pipeline.presets import PRESETS
from . import model_settings, options, videos

# The options that are keywords of `Pipeline.from_pretrained`. Only some commands have a decoder.
MODEL_OPTIONS = ("weights", "lora", "base", "entry", "num_heads", "lora_alpha", "precision", "decoder")


def add_arguments(parser: argparse.ArgumentParser, seed: int = 0) -> None:
    """The options of the model, of its videos and of the device."""
    group = parser.add_argument_group("the model")
    add = group.add_argument
    presets = ", ".join(PRESETS)
    add("--model", default="demo", help=f"a checkpoint's file or folder, or one of {presets} (default: demo)")
    add("--weights", type=options.path, metavar="PATH", help="a local copy of the preset's generator")
    model_settings.add_loras(group)
    add(
        "--base",
        type=options.path,
        metavar="FOLDER",
        help="the text encoder and the VAE: a local copy of Wan's repository, or of its diffusers version; "
        "for HY-WorldPlay, HunyuanVideo 1.5's in diffusers' layout",
    )
    add("--entry", help="which generator, in a file that has several")
    add(
        "--num-heads",
        type=options.count,
        metavar="N",
        help="for a checkpoint without a config, if heads are not 128 wide",
    )
    model_settings.add_schedule(parser)
    videos.add_arguments(parser, seed)
    options.add_runtime(parser)


def add_decoder(parser: argparse.ArgumentParser, purpose: str = "what makes the pixels") -> None:
    choices = "wan, the VAE (default); tiny, which is much faster and softer; or a taew2_1 or lighttaew2_1 file"
    parser.add_argument("--decoder", type=_decoder, default="wan", metavar="DECODER", help=f"{purpose}: {choices}")


def _decoder(text: str) -> str | Path:
    return text.lower() if text.lower() in DECODERS else options.path(text)


def load_runner(args: argparse.Namespace, may_be_endless: bool = False) -> JobRunner:
    if videos.is_endless(args) and not may_be_endless:
        raise ValueError("--frames must be a length here, such as 81 or 5s; got endless")
    pipe = _load_pipeline(args)
    runner = JobRunner(pipe, {"backend": args.backend, "attention": args.attention, "graphs": args.graphs})
    with options.as_usage_error():
        _ = runner.kernels  # only now are the model's heads known
    runner.options |= videos.video_keywords(args, pipe)
    return runner


def _load_pipeline(args: argparse.Namespace) -> Pipeline:
    device, dtype = options.runtime(args)
    keywords = {name: getattr(args, name) for name in MODEL_OPTIONS if name in args}
    keywords |= {"window": args.window, "schedule": model_settings.schedule(args)}
    pipe = Pipeline.from_pretrained(args.model, device=device, dtype=dtype, **keywords)
    pipe.window = replace(pipe.window, relative=args.relative or videos.is_endless(args))
    return pipe
