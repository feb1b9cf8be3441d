"""What a caller asked for: prompts, noise, prefix frames and shapes."""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..ops.checks import FLOATS, check_dtype, check_int, check_shape, check_type
from ..utils.arithmetic import round_up
from .conditioning import Conditioning
from .config import EngineConfig
from .generator import Generator
from .layout import Layout
from .segments import to_tokens

Prompts = Tensor | Mapping[int, Tensor]


def check_prompts(model: Generator, prompt_embeds: Prompts) -> tuple[dict[int, Tensor], dict[str, int]]:
    """Check the prompts. Return them by frame, and each one's batch size under the name that an error gives it."""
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
    if hasattr(model, "check_prompt"):  # a model's own limits, which must not wait until the prompt takes effect
        model.check_prompt(prompt)


def check_tensor(model: Generator, sizes: dict[str, int], pattern: str, name: str, tensor: Tensor | None) -> None:
    check_shape(sizes, pattern, **{name: tensor})
    check_dtype((*FLOATS, torch.float64), **{name: tensor})
    if tensor is not None and tensor.device != model.device:
        raise ValueError(f"{name} must be on the model's device, {model.device}; got {tensor.device}")


def check_batch(own: dict[str, int | None], shared: dict[str, int]) -> int:
    """Return the batch size that all arguments agree on. A `shared` argument may also have one entry for all videos."""
    sizes = {name: size for name, size in own.items() if size is not None}
    sizes |= {name: size for name, size in shared.items() if size != 1}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        found = ", ".join(f"{size} in {name}" for name, size in sizes.items())
        raise ValueError(f"all arguments must have one batch size, of at least 1; got {found}")
    return next(iter(sizes.values()), 1)


def is_same_prompt(one: Tensor, other: Tensor) -> bool:
    """Return whether two prompts [L, text_dim] are equal, ignoring the rows of zeros that pad their ends."""
    length = min(len(one), len(other))
    return bool((one[:length] == other[:length]).all() and not one[length:].any() and not other[length:].any())


def by_chunk(prompts: dict[int, Tensor], frames: int | None, chunk: int, lead: int = 0) -> dict[int, Tensor]:
    """Key each prompt by the first chunk that starts at or after its frame. Raise if one would never take effect."""
    keys: dict[int, int] = {}
    for frame in sorted(prompts):
        start = 0 if frame == 0 else lead + round_up(frame - lead, chunk)
        if frames is not None and start >= frames:
            raise ValueError(f"the prompt for frame {frame} comes after the last chunk's start, {frames - chunk}")
        if keys.setdefault(start, frame) != frame:
            raise ValueError(f"the prompts for frames {keys[start]} and {frame} fall on one chunk, at frame {start}")
    return {start: prompts[frame] for start, frame in keys.items()}


@dataclass(frozen=True)
class Request:
    """The checked arguments of one call that generates videos."""

    config: EngineConfig
    layout: Layout
    frames: int | None  # latent frames, prefix frames included; None never ends
    prompts: dict[int, Tensor]  # [B, L, text_dim], by the first frame of the chunk where each takes effect
    initial: Tensor | None  # float32 [B, C, prefix_frames, H, W]
    noise: Tensor | None  # [steps, B, C, frames - prefix_frames, H, W]
    seeds: list[int]
    channels: int
    conditioning: Conditioning | None
    codec: Callable[[], Any] | None = None  # loads a Pipeline's codec, for a method that judges pixels
    texts: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # a Pipeline's words for each prompt tensor
    switches: deque[Tensor] = field(default_factory=lambda: deque(maxlen=1))  # the last one made while running
    switches_all: bool = False  # a switch also rewrites the videos whose prompt it leaves as it is, as LongLive does

    @property
    def prefix_frames(self) -> int:
        return 0 if self.initial is None else self.initial.shape[2]

    @property
    def new_frames(self) -> int | None:
        return None if self.frames is None else self.frames - self.prefix_frames

    def switch(self, model: Generator, prompt: Tensor, texts: list[str] | None = None) -> None:
        check_prompt(model, "prompt_embeds", prompt)
        check_batch({"the stream": self.layout.batch}, {"prompt_embeds": len(prompt)})
        prompt = prompt.detach().clone().expand(self.layout.batch, -1, -1)
        self.texts[prompt] = texts
        self.switches.append(prompt)

    def switching_videos(self, before: Tensor | None, prompt: Tensor) -> list[int]:
        """Return the videos whose prompt changes. If none does, return all: the caller wants every window rewritten."""
        videos = list(range(len(self.seeds)))
        if before is None or len(videos) == 1 or self.switches_all:
            return videos
        old_texts = self.texts.get(before)
        new_texts = self.texts.get(prompt)
        if old_texts and new_texts:  # an encoder may round a text differently beside other texts
            return [b for b in videos if old_texts[b] != new_texts[b]] or videos
        return [b for b in videos if not is_same_prompt(before[b], prompt[b])] or videos

    def summary(self) -> dict[str, Any]:
        """Return the settings that ranks which share a video must agree on."""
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
        """Return one step's noise for the chunk that starts at frame `start`, as a new tensor of tokens."""
        layout = self.layout
        chunk = layout.window.chunk
        if self.noise is not None:
            noise = self.noise[step].narrow(2, start - self.prefix_frames, chunk)
        else:
            shape = (self.channels, *layout.size)
            noise = draw_noise(self.seeds, range(start, start + chunk), step, shape, layout.device)
        return to_tokens(noise, layout.traits.patch)


def draw_noise(
    seeds: Sequence[int], frames: range, step: int, shape: tuple[int, int, int], device: torch.device
) -> Tensor:
    """Draw float32 noise [B, C, F, H, W] for `shape` (C, H, W). It depends only on the seed, the frame and the step."""
    noise = torch.empty((len(seeds), len(frames), *shape), dtype=torch.float32, device=device)
    generator = torch.Generator(device)
    for video, seed in zip(noise, seeds, strict=True):
        for out, frame in zip(video, frames, strict=True):
            digest = hashlib.blake2b(f"{seed} {frame} {step}".encode(), digest_size=8).digest()
            out.normal_(generator=generator.manual_seed(int.from_bytes(digest, "little")))
    return noise.transpose(1, 2)
