"""Checking the entry points' arguments, once and before any work, to make a `Request`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..ops.checks import FLOATS, check_int, check_type
from ..utils.arithmetic import round_up
from .conditioning import Conditioning
from .config import EngineConfig, EngineOptions, VideoOptions
from .generator import Generator, traits_of
from .history import Ring
from .kernels import resolve_kernels
from .layout import Layout, with_graphs
from .request import Prompts, Request, by_chunk, check_batch, check_prompts, check_tensor
from .window import Window

DEFAULT_GRID = (30, 52)  # the tokens of 480x832
MAX_SIDE = 1 << 16  # latents
MAX_BATCH = 1 << 16
MAX_SEED_BITS = 2048


def check_request(
    model: Generator, prompt_embeds: Prompts, default_frames: int | None = None, **options: Unpack[VideoOptions]
) -> Request:
    """Check an entry point's arguments, and resolve its shapes and kernels into a `Request`."""
    check_model(model)
    traits = traits_of(model)
    history = traits.history or Ring
    settings = {name: value for name, value in options.items() if name in EngineOptions.__annotations__}
    config = EngineConfig(**cast(Any, settings))
    config = replace(config, window=history.window(model, config.window))
    window = config.window
    kernels = resolve_kernels(model, config.backend, config.attention)
    total = model.config.num_heads
    heads, spare = divmod(total, config.ranks)
    if spare:
        fitting = ", ".join(str(n) for n in range(1, total + 1) if total % n == 0)
        raise ValueError(f"the ranks must divide the model's {total} heads, as {fitting} do; got {config.ranks}")
    for policy in config.context:
        policy.check(model.config, window, config.ranks)
        if not kernels.attention.takes_ranges:
            raise ValueError(f"{policy!r} needs a kernel that takes key ranges; got attention={config.attention!r}")

    # Each argument's shape is checked against the sizes that the earlier ones have set.
    noise = options.get("noise")
    initial = options.get("initial_latents")
    conditioning = options.get("conditioning")
    sizes = {"C": model.config.out_dim, "steps": 1 if traits.euler else config.schedule.steps}
    if (size := options.get("size")) is not None:
        sizes["H"], sizes["W"] = check_size("size", size, traits.patch)
    covered = _check_conditioning(conditioning, sizes, traits.patch)
    check_tensor(model, sizes, "steps B C F H W", "noise", noise)
    check_tensor(model, sizes, "videos C prefix H W", "initial_latents", initial)
    origin = "the size of noise" if noise is not None else "the size of initial_latents"
    height, width = check_size(origin, (sizes["H"], sizes["W"]) if "H" in sizes else None, traits.patch)

    prefix_frames = sizes.get("prefix", 0)
    if (lead := prefix_frames % window.chunk) > 1:  # a single leading frame may come before the whole chunks
        expected = f"whole chunks of {window.chunk}, or one frame and then whole chunks"
        raise ValueError(f"the frames of initial_latents must be {expected}; got {prefix_frames}")
    frames = options.get("frames")
    if covered is not None and frames is None and noise is None:
        frames = lead + max((covered - lead) // window.chunk, 1) * window.chunk
    frames = _check_frames(frames, default_frames, prefix_frames, sizes.get("F"), window)
    if covered is not None and frames is not None and frames > covered:
        raise ValueError(f"frames must be at most the {covered} that conditioning covers; got {frames}")
    cached_frames = window.size if frames is None else window.live(frames)
    if cached_frames is None:
        raise ValueError(f"an endless stream needs a window with a size; got {window}. Give frames, or a size")

    prompts, shared_batches = check_prompts(model, prompt_embeds)
    shared_batches["initial_latents"] = sizes.get("videos", 1)
    shared_batches["conditioning"] = 1 if conditioning is None else conditioning.batch
    seeds = _check_seeds(options.get("seed", 0), sizes.get("B"), shared_batches)

    def own_copy(x: Tensor) -> Tensor:
        return x.detach().clone().expand(len(seeds), *x.shape[1:])

    grid = height // traits.patch, width // traits.patch
    shapes = len(seeds), grid, window, cached_frames, heads
    layout = Layout(*shapes, kernels, model.device, traits, history, config.context, lead)
    request = Request(
        config=config,
        layout=with_graphs(model, layout, config.graphs),
        frames=frames,
        prompts={start: own_copy(prompt) for start, prompt in by_chunk(prompts, frames, window.chunk, lead).items()},
        initial=None if initial is None else own_copy(initial.float()),
        noise=noise,
        seeds=seeds,
        channels=model.config.out_dim,
        conditioning=conditioning,
    )
    history.check(model, request)
    return request


def blank_request(model: Generator, batch: int, **options: Unpack[VideoOptions]) -> Request:
    """Return a request for `batch` videos with a dummy prompt, to allocate a workspace and to warm it up."""
    check_model(model)
    traits = traits_of(model)
    options["size"] = size = check_size("size", options.get("size"), traits.patch)
    options["seed"] = range(check_batch_size(check_int("batch", batch, 1)))
    options["conditioning"] = (traits.history or Ring).blank(model, size)
    return check_request(model, torch.ones((1, 1, model.config.text_dim), device=model.device), **options)


def check_model(model: Generator) -> None:
    check_type("model", model, Generator, "from specforce.load_model, or a specforce.models.Generator")
    if model.dtype not in FLOATS:
        raise ValueError(f"model must be {' or '.join(map(str, FLOATS))}; got {model.dtype}")


def _check_seeds(seed: Any, noise_batch: int | None, shared_batches: dict[str, int]) -> list[int]:
    """Check that all arguments have one batch size, and return each video's seed."""
    if isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0:
        check_batch_size(len(seed))
        seeds = [_check_seed(one) for one in seed]
        check_batch({"noise": noise_batch, "seed": len(seeds)}, shared_batches)
        return seeds
    first = _check_seed(seed)
    batch = check_batch_size(check_batch({"noise": noise_batch}, shared_batches))
    return [first + video for video in range(batch)]


def _check_seed(seed: Any) -> int:
    seed = check_int("seed", seed)
    if seed.bit_length() > MAX_SEED_BITS:
        raise ValueError(f"seed must have at most {MAX_SEED_BITS} bits; got {seed.bit_length()}")
    return seed


def check_batch_size(batch: int) -> int:
    if check_int("batch", batch) > MAX_BATCH:
        raise ValueError(f"a batch must have at most {MAX_BATCH} videos; got {batch}")
    return batch


def _check_conditioning(conditioning: Conditioning | None, sizes: dict[str, int], patch: int) -> int | None:
    """Check the conditioning, add its size to `sizes`, and return how many frames it covers."""
    if conditioning is None:
        return None
    check_type("conditioning", conditioning, Conditioning, "None, or a scene from specforce.world")
    size = check_size("the size of conditioning", conditioning.size, patch)
    if (sizes.setdefault("H", size[0]), sizes.setdefault("W", size[1])) != size:
        raise ValueError(f"size must be that of conditioning, {size}; got {(sizes['H'], sizes['W'])}")
    return conditioning.frames


def check_size(name: str, size: Sequence[int] | None, patch: int) -> tuple[int, int]:
    if size is None:
        return DEFAULT_GRID[0] * patch, DEFAULT_GRID[1] * patch
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ValueError(f"{name} must be (height, width) in latent units; got {size!r}")
    height, width = (check_int(name, side) for side in size)
    if height % patch or width % patch or min(height, width) < patch:
        rule = {1: "positive", 2: "even and positive"}.get(patch, f"positive multiples of {patch}")
        raise ValueError(f"{name} must be {rule}, as a token is {patch}x{patch} latents; got ({height}, {width})")
    if max(height, width) > MAX_SIDE:
        raise ValueError(f"{name} must be at most {MAX_SIDE} latents on each side; got ({height}, {width})")
    return height, width


def _check_frames(
    frames: int | None, default: int | None, prefix_frames: int, noised: int | None, window: Window
) -> int | None:
    if noised is not None:
        _check_whole_chunks("the frames of noise", noised, window.chunk)
        if frames is not None and frames != prefix_frames + noised:
            total = f"{prefix_frames} prefix frames + {noised} of noise = {prefix_frames + noised}"
            raise ValueError(f"frames must be {total}; got {frames}")
        return prefix_frames + noised
    if frames is None:
        return None if default is None else prefix_frames + round_up(default, window.chunk)
    frames = check_int("frames", frames)
    if prefix_frames and frames <= prefix_frames:
        raise ValueError(f"frames counts the {prefix_frames} of initial_latents, so it must be more; got {frames}")
    lead = prefix_frames % window.chunk
    name = "frames, without the leading one," if lead else "frames"
    _check_whole_chunks(name, frames - lead, window.chunk)
    return frames


def _check_whole_chunks(name: str, frames: int, chunk: int) -> None:
    if frames % chunk or frames < chunk:
        below = frames - frames % chunk
        nearest = " or ".join(map(str, sorted({max(below, chunk), max(below + chunk, chunk)})))
        raise ValueError(f"{name} must be a positive multiple of the chunk, {chunk}, such as {nearest}; got {frames}")
