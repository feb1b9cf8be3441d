"""What a caller asked for, checked in full before any work."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .conditioning import Conditioning
from .graphs import graph_problem
from .models.patches import to_tokens
from .models.wan import Wan
from .noise import draw_noise
from .ops.attention import KERNEL_HEADS
from .ops.backends import pick_backend
from .ops.checks import FLOATS, check_dtype, check_int, check_shape
from .schedule import FOUR_STEPS, Schedule
from .window import LONGLIVE, Window
from .workspace import Layout

DEFAULT_SIZE = (60, 104)
Prompts = Tensor | Mapping[int, Tensor]


@dataclass(frozen=True)
class Request:
    layout: Layout
    frames: int | None  # the given ones included; None never ends
    prompts: dict[int, Tensor]  # [B, L, text_dim], by the first frame of the chunk where each takes effect
    initial: Tensor | None  # float32 [B, C, given, H, W]
    noise: Tensor | None  # [steps, B, C, frames - given, H, W]
    seeds: list[int]
    channels: int
    schedule: Schedule
    conditioning: Conditioning | None
    keep_sink: bool
    clean_pass: bool
    merge: bool
    group: Any  # a torch.distributed process group, or None
    codec: Callable[[], Any] | None = None  # loads a Pipeline's, for a method that judges pixels
    texts: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # a Pipeline's words for each prompt tensor
    switches: deque[Tensor] = field(default_factory=lambda: deque(maxlen=1))  # the last one made while running

    @property
    def given(self) -> int:
        return 0 if self.initial is None else self.initial.shape[2]

    def switch(self, model: Wan, prompt: Tensor, texts: list[str] | None = None) -> None:
        check_type("prompt_embeds", prompt, Tensor, "a tensor [B, L, text_dim]")
        _check_prompts(model, prompt)
        _check_batch({"the stream": self.layout.batch}, {"prompt_embeds": len(prompt)})
        prompt = prompt.detach().clone().expand(self.layout.batch, -1, -1)
        self.texts[prompt] = texts
        self.switches.append(prompt)

    def prompt_at(self, start: int) -> Tensor | None:
        """The prompt that takes effect with this chunk, if any. A live switch beats a planned one."""
        return self.switches.pop() if self.switches else self.prompts.get(start)

    def summary(self) -> dict[str, str]:
        """What ranks that share a video must agree on."""

        def sizes(*tensors: Tensor | None) -> list[object]:  # coarse, as two cards may round an embedding differently
            return [x if x is None else (x.shape, x.flatten()[:16].float().cpu().signbit().tolist()) for x in tensors]

        return {
            "the batch, size or window": repr(self.layout[:4]),
            "frames": repr(self.frames),
            "the prompt": repr((list(self.prompts), sizes(*self.prompts.values()))),
            "the seed or noise": repr((self.seeds, sizes(self.noise))),
            "initial_latents": repr(sizes(self.initial)),
            "the schedule or an option": repr((self.schedule, self.keep_sink, self.clean_pass, self.merge)),
        }

    def noise_tokens(self, start: int, step: int) -> Tensor:
        """The noise of the chunk that starts at frame `start`, as tokens of its own."""
        chunk, (rows, columns) = self.layout.window.chunk, self.layout.grid
        if self.noise is not None:
            return to_tokens(self.noise[step].narrow(2, start - self.given, chunk))
        shape = (self.channels, 2 * rows, 2 * columns)
        return to_tokens(draw_noise(self.seeds, range(start, start + chunk), step, shape, self.prompts[0].device))


def check_request(
    model: Wan,
    prompt_embeds: Prompts,
    *,
    frames: int | None = None,
    default_frames: int | None = None,
    size: Sequence[int] | None = None,
    window: Window = LONGLIVE,
    schedule: Schedule = FOUR_STEPS,
    seed: int | Sequence[int] = 0,
    noise: Tensor | None = None,
    initial_latents: Tensor | None = None,
    conditioning: Conditioning | None = None,
    keep_sink: bool = True,
    clean_pass: bool = True,
    merge: bool = True,
    backend: str = "auto",
    graphs: bool | None = None,
    group: Any = None,
) -> Request:
    check_type("model", model, Wan, "from specforce.load_model")
    check_type("window", window, Window, "a specforce.Window")
    check_type("schedule", schedule, Schedule, "a specforce.Schedule")
    check_dtype(FLOATS, model=model.patch_in.weight)
    pick_backend(backend, model.device)
    if backend == "triton" and model.config.head_dim not in KERNEL_HEADS:
        raise ValueError(f"backend='triton' takes heads of {KERNEL_HEADS}; the model's are {model.config.head_dim}")
    check_type("graphs", graphs, bool | None, "True, False or None")
    ranks = _check_group(model, group)
    if (no_graphs := "ranks share the passes" if ranks > 1 else graph_problem(model, backend)) and graphs:
        raise ValueError(f"graphs=True needs the Triton kernels on one CUDA device, but {no_graphs}")

    sizes = {"C": model.config.out_dim, "steps": schedule.steps}
    if size is not None:
        sizes["H"], sizes["W"] = _check_size("size", size)
    covered = _check_conditioning(model, conditioning, sizes)
    _check_tensor(model, sizes, "steps B C F H W", "noise", noise)
    _check_tensor(model, sizes, "videos C given H W", "initial_latents", initial_latents)
    origin = "the size of noise" if noise is not None else "the size of initial_latents"
    height, width = _check_size(origin, (sizes["H"], sizes["W"])) if "H" in sizes else DEFAULT_SIZE
    given = sizes.get("given", 0)
    if covered is not None and frames is None and noise is None:
        frames = max(covered - covered % window.chunk, window.chunk)
    frames = _check_frames(frames, default_frames, given, sizes.get("F"), window)
    if covered is not None and frames is not None and frames > covered:
        raise ValueError(f"frames must be at most the {covered} that conditioning covers; got {frames}")

    prompts = _check_prompts(model, prompt_embeds)
    listed = isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0
    seeds = [check_int("seed", one) for one in (seed if listed else [seed])]  # type: ignore[union-attr]
    shared = {name: len(prompt) for name, prompt in prompts.values()} | {"initial_latents": sizes.get("videos", 1)}
    shared["conditioning"] = 1 if conditioning is None else conditioning.batch
    batch = _check_batch({"noise": sizes.get("B"), "seed": len(seeds) if listed else None}, shared)

    grid = (height // 2, width // 2)
    capacity = window.size if frames is None else window.live(frames)
    if capacity is None:
        raise ValueError(f"an endless stream needs a window with a size; got {window}. Give frames, or a size")
    by_chunk = _by_chunk({frame: prompt for frame, (_, prompt) in prompts.items()}, frames, window.chunk)
    return Request(
        Layout(batch, grid, window, capacity, backend, no_graphs is None and graphs is not False, ranks),
        frames,
        {start: prompt.detach().clone().expand(batch, -1, -1) for start, prompt in by_chunk.items()},
        None if initial_latents is None else initial_latents.detach().float().clone().expand(batch, -1, -1, -1, -1),
        noise,
        seeds if listed else [seeds[0] + b for b in range(batch)],
        model.config.out_dim,
        schedule,
        conditioning,
        keep_sink,
        clean_pass,
        merge,
        group if ranks > 1 else None,
    )


def _check_group(model: Wan, group: Any) -> int:
    if group is None:
        return 1
    check_type("group", group, torch.distributed.ProcessGroup, "a torch.distributed process group with this rank in it")
    if (heads := model.config.num_heads) % group.size():
        fitting = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise ValueError(f"the ranks must divide the model's {heads} heads, as {fitting} do; got {group.size()}")
    return group.size()


def _check_conditioning(model: Wan, conditioning: Conditioning | None, sizes: dict[str, int]) -> int | None:
    """The frames that it covers. Its size goes into `sizes`."""
    check_type("conditioning", conditioning, Conditioning | None, "None or a specforce.world.Scene")
    if conditioning is None:
        if model.config.camera:
            raise ValueError("a world model needs an image and a camera path as conditioning; got None")
        return None
    if not model.config.camera:
        raise ValueError("conditioning is for a world model; this one has no camera")
    size = _check_size("the size of conditioning", conditioning.size)
    if (sizes.setdefault("H", size[0]), sizes.setdefault("W", size[1])) != size:
        raise ValueError(f"size must be that of conditioning, {size}; got {(sizes['H'], sizes['W'])}")
    return conditioning.frames


def check_type(name: str, value: object, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {expected}; got {value if isinstance(value, type) else type(value).__name__}")


def _check_tensor(model: Wan, sizes: dict[str, int], pattern: str, name: str, tensor: Tensor | None) -> None:
    check_shape(sizes, pattern, **{name: tensor})
    check_dtype((*FLOATS, torch.float64), **{name: tensor})
    if tensor is not None and tensor.device != model.device:
        raise ValueError(f"{name} must be on the model's device, {model.device}; got {tensor.device}")


def _check_size(name: str, size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ValueError(f"{name} must be (height, width) in latent units; got {size!r}")
    height, width = (check_int(name, side) for side in size)
    if height % 2 or width % 2 or min(height, width) < 2:
        raise ValueError(f"{name} must be even and positive, as a token is 2x2 latents; got ({height}, {width})")
    return height, width


def _check_frames(
    frames: int | None, default: int | None, given: int, noised: int | None, window: Window
) -> int | None:
    _check_whole_chunks("the frames of initial_latents", given, window.chunk, least=0)
    if noised is not None:
        _check_whole_chunks("the frames of noise", noised, window.chunk, least=window.chunk)
        if frames is not None and frames != given + noised:
            raise ValueError(f"frames must be {given} given + {noised} of noise = {given + noised}; got {frames}")
        return given + noised
    if frames is None:
        return None if default is None else given + -(-default // window.chunk) * window.chunk
    frames = check_int("frames", frames)
    if given and frames <= given:
        raise ValueError(f"frames counts the {given} of initial_latents, so it must be more; got {frames}")
    _check_whole_chunks("frames", frames, window.chunk, least=window.chunk)
    return frames


def _check_whole_chunks(name: str, frames: int, chunk: int, least: int) -> None:
    if frames % chunk or frames < least:
        below = frames - frames % chunk
        nearest = " or ".join(map(str, sorted({max(below, chunk), max(below + chunk, chunk)})))
        raise ValueError(f"{name} must be a positive multiple of the chunk, {chunk}, such as {nearest}; got {frames}")


def _check_prompts(model: Wan, prompt_embeds: Prompts) -> dict[int, tuple[str, Tensor]]:
    """By frame, each prompt's name for errors and the prompt."""
    if isinstance(prompt_embeds, Mapping):
        frames = {check_int("a key of prompt_embeds", key, 0): prompt for key, prompt in prompt_embeds.items()}
        prompts = {frame: (f"prompt_embeds[{frame}]", prompt) for frame, prompt in frames.items()}
    else:
        prompts = {0: ("prompt_embeds", prompt_embeds)}
    if 0 not in prompts:
        raise ValueError(f"prompt_embeds needs a prompt for frame 0; got frames {sorted(prompts)}")
    for name, prompt in prompts.values():
        check_type(name, prompt, Tensor, "a tensor [B, L, text_dim]")
        _check_tensor(model, {"text_dim": model.config.text_dim}, "B L text_dim", name, prompt)
        if prompt.shape[1] > model.config.text_len:
            raise ValueError(f"{name} must have at most {model.config.text_len} rows; got {prompt.shape[1]}")
    return prompts


def _check_batch(own: dict[str, int | None], shared: dict[str, int]) -> int:
    """The batch size. Each video has its `own` entry; a `shared` argument may also have one for all."""
    sizes = {name: size for name, size in own.items() if size is not None}
    sizes |= {name: size for name, size in shared.items() if size != 1}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        found = ", ".join(f"{size} in {name}" for name, size in sizes.items())
        raise ValueError(f"all arguments must have one batch size, of at least 1; got {found}")
    return next(iter(sizes.values()), 1)


def _by_chunk(prompts: dict[int, Tensor], frames: int | None, chunk: int) -> dict[int, Tensor]:
    """A switch takes effect at the first chunk that starts at or after it; of several there, the last."""
    starts = {}
    for frame in sorted(prompts):
        start = -(-frame // chunk) * chunk
        if frames is not None and start >= frames:
            message = f"prompt_embeds[{frame}] is ignored: the last chunk starts at frame {frames - chunk}"
            warnings.warn(message, stacklevel=4)
        else:
            starts[start] = prompts[frame]
    return starts
