"""Roll out a checkpoint on prompt embeddings, and save the latents and depths."""

import argparse
import json
import time

import torch
from tqdm import tqdm

from .. import Result, load_model, stream
from ..files import check_output, replacing
from ..machine import backend_name, device_name
from ..memory import check_fits
from ..ops.backends import pick_backend
from ..verifiers import FixedBudget, TrainingFree
from . import options

EXAMPLE = "specforce generate --model Wan-folder --prompt-embeds prompt.safetensors --frames 81 -o latents.safetensors"
FORMAT = {"format": "specforce-latents", "version": "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model", type=options.path, required=True, metavar="FOLDER", help="config.json beside the safetensors weights"
    )
    add(
        "--prompt-embeds",
        type=options.path,
        required=True,
        metavar="FILE",
        help="safetensors: [B, L, text_dim] or [L, text_dim]",
    )
    add("-o", "--output", type=options.path, default="latents.safetensors", metavar="FILE", help="default: %(default)s")
    add("--frames", type=int, help="video frames (default: 81)")
    add("--size", type=options.latent_size, default="480x832", metavar="HxW", help="pixels (default: %(default)s)")
    add("--seed", type=int, default=0, help="video b of a batch gets SEED + b (default: 0)")
    add(
        "--verifier",
        type=str.lower,
        choices=("training-free", "none"),
        default="training-free",
        help="none runs every step",
    )
    add("--redundancy", type=float, help=f"the threshold of step 1 (default: {TrainingFree.redundancy})")
    add("--stability", type=float, help=f"the threshold of later steps (default: {TrainingFree.stability})")
    add(
        "--budget",
        type=options.numbers,
        metavar="SHARES",
        help="keep these shares of tokens after steps 1 to 3, such as 0.4,0.2,0.1",
    )
    options.add_runtime(parser)


def run(args: argparse.Namespace) -> int:
    from safetensors.torch import save

    device, dtype = options.runtime(args)
    frames, verifier = options.latent_frames(args.frames, args.window.chunk), _verifier(args)
    _check_output(args)
    prompt = _read_prompt(args).to(device)
    model = load_model(args.model, device=device, dtype=dtype)
    values = len(prompt) * model.config.out_dim * frames * args.size[0] * args.size[1]
    check_fits(3 * 4 * values, torch.device("cpu"), f"saving {frames} latent frames", "ask for fewer --frames")
    settings = {"size": args.size, "window": args.window, "verifier": verifier, "seed": args.seed}
    chunks = stream(model, prompt, frames=frames, backend=args.backend, graphs=args.graphs, **settings)

    began = time.perf_counter()
    progress = tqdm(chunks, total=frames // args.window.chunk, unit="chunk", leave=False, disable=None)
    latents, depths = zip(*((chunk.latents.cpu(), chunk.depths.cpu()) for chunk in progress), strict=True)
    seconds = time.perf_counter() - began
    result = Result(torch.cat(latents, 2), torch.cat(depths, 1))
    with replacing(args.output) as temporary:
        metadata = {**FORMAT, **{name: repr(value) for name, value in settings.items()}}
        temporary.write_bytes(save({"latents": result.latents, "depths": result.depths.to(torch.uint8)}, metadata))

    shares = (result.depths.flatten().bincount(minlength=5)[1:] / result.depths.numel()).tolist()
    report = {
        "version": 1,
        "output": str(args.output),
        "videos": len(prompt),
        "latent_frames": frames,
        "video_frames": options.video_frames(frames),
        "mean_steps": result.mean_steps,
        "depth_shares": shares,
        "seconds": seconds,
        "fps": len(prompt) * options.video_frames(frames) / seconds,
        "device": device_name(device),
        "dtype": str(dtype).removeprefix("torch."),
        "backend": backend_name(pick_backend(args.backend, device)),
    }
    print(json.dumps(report, indent=2) if args.json else SUMMARY.format(**report))
    return 0


SUMMARY = """\
{videos} x {video_frames} video frames ({latent_frames} latent) on {device}; {dtype}, backend {backend}
mean steps {mean_steps:.2f} (depth 1 to 4: {depth_shares[0]:.0%}, {depth_shares[1]:.0%}, {depth_shares[2]:.0%}, \
{depth_shares[3]:.0%})
{fps:.2f} FPS in {seconds:.1f} s (generator only, first-call costs included)
saved latents and depths to {output}"""


def _verifier(args: argparse.Namespace) -> FixedBudget | TrainingFree | None:
    thresholds = {name: value for name in ("redundancy", "stability") if (value := getattr(args, name)) is not None}
    if args.verifier == "none":
        if thresholds or args.budget:
            raise ValueError(
                f"--{next(iter(thresholds), 'budget')} needs the training-free verifier; got --verifier none"
            )
        return None
    return FixedBudget(TrainingFree(**thresholds), args.budget) if args.budget else TrainingFree(**thresholds)


def _check_output(args: argparse.Namespace) -> None:
    check_output(args.output)
    if args.output.suffix.lower() != ".safetensors":
        raise ValueError(f"the output holds latents, so its name must end in .safetensors; got {args.output}")
    inputs = [args.prompt_embeds, *args.model.glob("diffusion_pytorch_model*")]
    if args.output.resolve() in [file.resolve() for file in inputs]:
        raise ValueError(f"the output would overwrite an input; got {args.output}")


def _read_prompt(args: argparse.Namespace) -> torch.Tensor:
    prompt = options.read_tensor(args.prompt_embeds, "prompt_embeds")
    if prompt.ndim not in (2, 3):
        raise ValueError(f"{args.prompt_embeds} must hold [B, L, text_dim] or [L, text_dim]; got {list(prompt.shape)}")
    if not prompt.float().isfinite().all():
        raise ValueError(f"{args.prompt_embeds} must hold finite values; got NaN or infinity")
    return prompt if prompt.ndim == 3 else prompt[None]
