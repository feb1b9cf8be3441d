"""Checking prompt embeddings, and deciding at which chunk each takes effect."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..ops.checks import FLOATS, check_dtype, check_int, check_shape, check_type
from .generator import Generator

Prompts = Tensor | Mapping[int, Tensor]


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
