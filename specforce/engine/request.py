"""What a caller asked for: the entry points' arguments, checked once and before any work, as a `Request`."""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import Unpack

from ..ops.checks import FLOATS, check_dtype, check_int, check_shape, check_type
from .attention import resolve_kernels
from .config import EngineConfig, EngineOptions, VideoOptions, Window
from .generator import Generator, traits_of
from .history import Conditioning, Ring
from .layout import Layout, with_graphs
from .segments import to_tokens

Prompts = Tensor | Mapping[int, Tensor]
DEFAULT_GRID = (30, 52)  # the tokens of 480x832
MAX_SIDE = 1 << 16  # latents
MAX_BATCH = 1 << 16


def check_prompts(model: Generator, prompt_embeds: Prompts) -> tuple[dict[int, Tensor], dict[str, int]]:
    """The prompts by frame, and each one's batch size by its name in an error."""
    if isinstance(prompt_embeds, Mapping):
        prompts = {check_int("a key of prompt_embeds", key, 0): prompt for key, prompt in prompt_embeds.items()}
        named = {f"prompt_embeds[{frame}]": prompt for frame, prompt in prompts.items()}
    else:
        prompts = {0: prompt_embeds}
        named = {"prompt_embeds": prompt_embeds}
    if 0 not in prompts:
        raise ValueError(f"prompt_embeds needs a prompt for frame 0; got frames {sorted(prompts)}")
    for name, prompt in named.items():
        check_prompt(model, name, prompt)
    return prompts, {name: len(prompt) for name, prompt in named.items()}


def check_prompt(model: Generator, name: str, prompt: Tensor) -> None:
    check_type(name, prompt, Tensor, "a tensor [B, L, text_dim]")
    check_tensor(model, {"text_dim": model.config.text_dim}, "B L text_dim", name, prompt)
    if prompt.shape[1] > model.config.text_len:
        raise ValueError(f"{name} must have at most {model.config.text_len} rows; got {prompt.shape[1]}")


def check_tensor(model: Generator, sizes: dict[str, int], pattern: str, name: str, tensor: Tensor | None) -> None:
    check_shape(sizes, pattern, **{name: tensor})
    check_dtype((*FLOATS, torch.float64), **{name: tensor})
    if tensor is not None and tensor.device != model.device:
        raise ValueError(f"{name} must be on the model's device, {model.device}; got {tensor.device}")


def check_batch(own: dict[str, int | None], shared: dict[str, int]) -> int:
    """The batch size. Each video has its `own` entry; a `shared` argument may also have one for all."""
    sizes = {name: size for name, size in own.items() if size is not None}
    sizes |= {name: size for name, size in shared.items() if size != 1}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        found = ", ".join(f"{size} in {name}" for name, size in sizes.items())
        raise ValueError(f"all arguments must have one batch size, of at least 1; got {found}")
    return next(iter(sizes.values()), 1)


def is_same_prompt(one: Tensor, other: Tensor) -> bool:
    """Of two prompts [L, text_dim]. Rows of zeros at the end are padding."""
    length = min(len(one), len(other))
    return bool((one[:length] == other[:length]).all() and not one[length:].any() and not other[length:].any())


def by_chunk(prompts: dict[int, Tensor], frames: int | None, chunk: int, lead: int = 0) -> dict[int, Tensor]:
    """A switch takes effect at the first chunk that starts at or after it. One that never would is refused."""
    keys: dict[int, int] = {}
    for frame in sorted(prompts):
        start = frame and lead + -(-(frame - lead) // chunk) * chunk
        if frames is not None and start >= frames:
            raise ValueError(f"the prompt for frame {frame} comes after the last chunk's start, {frames - chunk}")
        if keys.setdefault(start, frame) != frame:
            raise ValueError(f"the prompts for frames {keys[start]} and {frame} fall on one chunk, at frame {start}")
    return {start: prompts[frame] for start, frame in keys.items()}


@dataclass(frozen=True)
class Request:
    config: EngineConfig
    layout: Layout
    frames: int | None  # the given ones included; None never ends
    prompts: dict[int, Tensor]  # [B, L, text_dim], by the first frame of the chunk where each takes effect
    initial: Tensor | None  # float32 [B, C, given, H, W]
    noise: Tensor | None  # [steps, B, C, frames - given, H, W]
    seeds: list[int]
    channels: int
    conditioning: Conditioning | None
    codec: Callable[[], Any] | None = None  # loads a Pipeline's, for a method that judges pixels
    texts: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # a Pipeline's words for each prompt tensor
    switches: deque[Tensor] = field(default_factory=lambda: deque(maxlen=1))  # the last one made while running
    switches_all: bool = False  # a switch also rewrites the videos whose prompt it leaves as it is, as LongLive does

    @property
    def given(self) -> int:
        return 0 if self.initial is None else self.initial.shape[2]

    @property
    def new_frames(self) -> int | None:
        return None if self.frames is None else self.frames - self.given

    def switch(self, model: Generator, prompt: Tensor, texts: list[str] | None = None) -> None:
        check_prompt(model, "prompt_embeds", prompt)
        check_batch({"the stream": self.layout.batch}, {"prompt_embeds": len(prompt)})
        prompt = prompt.detach().clone().expand(self.layout.batch, -1, -1)
        self.texts[prompt] = texts
        self.switches.append(prompt)

    def switching_videos(self, before: Tensor | None, prompt: Tensor) -> list[int]:
        """Those whose prompt changes. A switch that changes none can only mean to write every window again."""
        videos = list(range(len(self.seeds)))
        if before is None or len(videos) == 1 or self.switches_all:
            return videos
        old_texts = self.texts.get(before)
        new_texts = self.texts.get(prompt)
        if old_texts and new_texts:  # an encoder may round a text differently beside other texts
            return [b for b in videos if old_texts[b] != new_texts[b]] or videos
        return [b for b in videos if not is_same_prompt(before[b], prompt[b])] or videos

    def summary(self) -> dict[str, Any]:
        """What ranks that share a video must agree on."""
        layout = self.layout
        return {
            "the batch": layout.batch,
            "the size": str(layout.grid),
            "frames": self.frames,
            "the prompt's text": {start: self.texts.get(prompt) for start, prompt in self.prompts.items()},
            "the prompt": self.prompts,
            "the seed": str(self.seeds),
            "noise": self.noise,
            "initial_latents": self.initial,
            "conditioning": self.conditioning,
            **{name: repr(value) for name, value in vars(self.config).items() if name != "group"},
        }

    def noise_tokens(self, start: int, step: int) -> Tensor:
        """The noise of the chunk that starts at frame `start`, as tokens of its own."""
        layout = self.layout
        chunk = layout.window.chunk
        if self.noise is not None:
            noise = self.noise[step].narrow(2, start - self.given, chunk)
        else:
            shape = (self.channels, *layout.size)
            noise = draw_noise(self.seeds, range(start, start + chunk), step, shape, layout.device)
        return to_tokens(noise, layout.traits.patch)


def draw_noise(
    seeds: Sequence[int], frames: range, step: int, shape: tuple[int, int, int], device: torch.device
) -> Tensor:
    """Float32 [B, C, F, H, W] for `shape` (C, H, W). It depends only on a video's seed, the frame and the step."""
    noise = torch.empty((len(seeds), len(frames), *shape), dtype=torch.float32, device=device)
    generator = torch.Generator(device)
    for video, seed in zip(noise, seeds, strict=True):
        for out, frame in zip(video, frames, strict=True):
            digest = hashlib.blake2b(f"{seed} {frame} {step}".encode(), digest_size=8).digest()
            out.normal_(generator=generator.manual_seed(int.from_bytes(digest, "little")))
    return noise.transpose(1, 2)


def check_request(
    model: Generator, prompt_embeds: Prompts, default_frames: int | None = None, **options: Unpack[VideoOptions]
) -> Request:
    check_model(model)
    traits = traits_of(model)
    history = traits.history or Ring
    settings = {name: value for name, value in options.items() if name in EngineOptions.__annotations__}
    config = EngineConfig(**cast(Any, settings))
    config = replace(config, window=history.window(model, config.window))
    window = config.window
    kernels = resolve_kernels(model, config.backend, config.attention)
    heads, spare = divmod(total := model.config.num_heads, config.ranks)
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
    check_tensor(model, sizes, "videos C given H W", "initial_latents", initial)
    origin = "the size of noise" if noise is not None else "the size of initial_latents"
    height, width = check_size(origin, (sizes["H"], sizes["W"]) if "H" in sizes else None, traits.patch)

    given = sizes.get("given", 0)
    if (lead := given % window.chunk) > 1:  # so many come before the whole chunks
        expected = f"whole chunks of {window.chunk}, or one frame and then whole chunks"
        raise ValueError(f"the frames of initial_latents must be {expected}; got {given}")
    frames = options.get("frames")
    if covered is not None and frames is None and noise is None:
        frames = lead + max((covered - lead) // window.chunk, 1) * window.chunk
    frames = _check_frames(frames, default_frames, given, sizes.get("F"), window)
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
    """For so many videos of no content: to allocate a workspace, and to warm it up."""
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
    """Each video's seed, once it is known that all arguments have one batch size."""
    if isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0:
        check_batch_size(len(seed))
        seeds = [check_int("seed", one) for one in seed]
        check_batch({"noise": noise_batch, "seed": len(seeds)}, shared_batches)
        return seeds
    first = check_int("seed", seed)
    batch = check_batch_size(check_batch({"noise": noise_batch}, shared_batches))
    return [first + video for video in range(batch)]


def check_batch_size(batch: int) -> int:
    if check_int("batch", batch) > MAX_BATCH:
        raise ValueError(f"a batch must have at most {MAX_BATCH} videos; got {batch}")
    return batch


def _check_conditioning(conditioning: Conditioning | None, sizes: dict[str, int], patch: int) -> int | None:
    """The frames that it covers. Its size goes into `sizes`."""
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
    frames: int | None, default: int | None, given: int, noised: int | None, window: Window
) -> int | None:
    if noised is not None:
        _check_whole_chunks("the frames of noise", noised, window.chunk)
        if frames is not None and frames != given + noised:
            raise ValueError(f"frames must be {given} given + {noised} of noise = {given + noised}; got {frames}")
        return given + noised
    if frames is None:
        return None if default is None else given + -(-default // window.chunk) * window.chunk
    frames = check_int("frames", frames)
    if given and frames <= given:
        raise ValueError(f"frames counts the {given} of initial_latents, so it must be more; got {frames}")
    lead = given % window.chunk
    name = "frames, without the leading one," if lead else "frames"
    _check_whole_chunks(name, frames - lead, window.chunk)
    return frames


def _check_whole_chunks(name: str, frames: int, chunk: int) -> None:
    if frames % chunk or frames < chunk:
        below = frames - frames % chunk
        nearest = " or ".join(map(str, sorted({max(below, chunk), max(below + chunk, chunk)})))
        raise ValueError(f"{name} must be a positive multiple of the chunk, {chunk}, such as {nearest}; got {frames}")
