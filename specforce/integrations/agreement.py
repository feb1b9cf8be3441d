"""Whether a generator computes what ours does. Forks keep the class names and change the maths."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..engine import Window
from .direct_calls import END, is_krea, network_of
from .inference import GLOBAL

SIZE = (8, 12)  # of a trial's latents
USUAL_SIZE = (60, 104)  # the only one at which Krea's code counts positions in frames
USUAL_TOKENS = 30 * 52
TIMESTEPS = (750, 0)
EVICTIONS = 2  # chunks of a trial after its window is full
ROUNDING = 1e-4  # an error that counts as none
MOST_ERROR = 0.15  # where their attention takes 16 bits, as on any card. Its rounding adds up over the layers
MOST_GROWTH = 3  # of the error, in those last chunks
Trial = dict[str, Sequence[Tensor]]  # what it has recorded, for each chunk


def trial(generator: Any, window: Window, may_slide: bool, forward: Callable[..., Tensor], out: nn.Module) -> Trial:
    """A short video with this `forward` in its network. A window that `may_slide` later is tried sliding.

    out:  the output layer of the first self-attention, where 16 bits show what the flow would hide
    """
    network = network_of(generator)
    for name, module in generator.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise _refusal(generator, f"{name or 'the generator'} has a hook, which our engine would not call")
    if not hasattr(network, "_forward_inference"):  # it only holds weights
        return {}
    size = USUAL_SIZE if is_krea(network) else SIZE
    frames = network.blocks[0].self_attn.local_attn_size
    if frames == GLOBAL:
        window = replace(window, size=window.sink + (1 + EVICTIONS) * window.chunk)
        frames = window.size if may_slide else GLOBAL
    keys = (window.size or 0) * size[0] * size[1] // 4
    attended = []
    with ExitStack() as changes:
        changes.enter_context(out.register_forward_hook(lambda _, x, y: attended.append(y.clone())))
        changes.enter_context(patch.multiple(network, forward=forward, block_mask=None))
        for block in network.blocks:
            changes.enter_context(patch.multiple(block.self_attn, local_attn_size=frames, max_attention_size=keys))
        try:
            flows = short_video(generator, window, size)
        except (RuntimeError, AssertionError, KeyError, TypeError) as error:
            raise _refusal(generator, f"it cannot be compared with ours, as a small video fails: {error!r}") from error
    return {"first self-attention": torch.cat(attended).chunk(len(flows)), "flow": flows}


def short_video(generator: Any, window: Window, size: Sequence[int], batch: int = 1) -> list[Tensor]:
    """Each chunk's flows on seeded inputs, until frames have left the window if it slides."""
    network = network_of(generator)
    like = network.patch_embedding.weight
    frame_tokens = size[0] * size[1] // 4
    assert window.size is not None
    evictions = EVICTIONS * (network.blocks[0].self_attn.local_attn_size != GLOBAL)
    seeded = torch.Generator().manual_seed(0)
    shape = window.size // window.chunk + evictions, batch, window.chunk, like.shape[1], *size
    latents = torch.randn(shape, generator=seeded).to(like)
    prompt = torch.randn(batch, 8, network.text_embedding[0].weight.shape[1], generator=seeded).to(like) / 10

    def layer_cache() -> dict[str, Any]:
        k, v = like.new_zeros(2, batch, window.size * frame_tokens, network.num_heads, len(like) // network.num_heads)
        ends = [0, 0] if is_krea(network) else torch.zeros(2, 1, dtype=torch.int64, device=like.device)
        return {"k": k, "v": v, END: ends[0], "local_end_index": ends[1]}

    inputs: dict[str, Any] = {
        "conditional_dict": {"prompt_embeds": prompt},
        "kv_cache": [layer_cache() for _ in network.blocks],
        "crossattn_cache": [{"is_init": False} for _ in network.blocks],
    }
    results, sinks = [], []
    for number, x in enumerate(latents):
        inputs |= {"noisy_image_or_video": x, "current_start": number * window.chunk * frame_tokens}
        steps = [generator(timestep=torch.full(x.shape[:2], t, device=x.device), **inputs) for t in TIMESTEPS]
        results.append(torch.cat([flow for flow, _ in steps]))
        sinks.append(inputs["kv_cache"][0]["v"][:, : window.sink * frame_tokens].clone())
    if not torch.equal(sinks[-1 - evictions], sinks[-1]):  # by too little, perhaps, for 16-bit flows to show it
        raise _refusal(generator, "its attention sink changes as frames leave the window")
    return results


def check(generator: Any, theirs: Trial, ours: Trial) -> None:
    like = network_of(generator).patch_embedding.weight
    limit = ROUNDING if like.is_cpu and like.dtype == torch.float32 else MOST_ERROR
    for name in theirs:
        errors = [
            float((a.float() - b).norm() / a.float().norm()) for a, b in zip(theirs[name], ours[name], strict=True)
        ]
        for number, error in enumerate(errors, 1):
            if not error <= min(limit, max(MOST_GROWTH * max(errors[:-EVICTIONS]), ROUNDING)):
                raise _refusal(generator, f"its {name} differs from ours by {100 * error:.2g} % in chunk {number}")


def _refusal(generator: Any, difference: str) -> ValueError:
    kind = type(network_of(generator))
    return ValueError(f"accelerate cannot take over this {kind.__module__}.{kind.__name__}: {difference}")
