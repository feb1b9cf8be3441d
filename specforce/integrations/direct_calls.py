"""Their generator, called directly: serving a loop that is not ours, and checking that it computes what ours does.

The caller's caches only say where its video stands. Forks keep the class names and change the maths.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..engine import Ring, Window, blank_request, packed, to_latents, to_tokens
from ..models.wan.network import Wan
from ..sampling.rollout import inference, start_video

GLOBAL = -1  # their `local_attn_size` for a window that does not slide
OURS = "specforce"  # the entry that we add to the first layer's dict of each of their caches
END = "global_end_index"
KEEPS_NO_SINK = "sink_recache_after_switch"
WITHOUT_EFFECT = ("seq_len", "cache_start", "current_end", "update_cache", "update_bank", "q_bank", "is_recache")
NEUTRAL = {"kv_cache_attention_bias": 1, "vace_context_scale": 1}
SIZE = (8, 12)  # of a trial's latents
USUAL_SIZE = (60, 104)  # the only one at which Krea's code counts positions in frames
USUAL_TOKENS = 30 * 52
TIMESTEPS = (750, 0)
EVICTIONS = 2  # chunks of a trial after its window is full
ROUNDING = 1e-4  # an error that counts as none
MOST_ERROR = 0.15  # where their attention takes 16 bits, as on any card. Its rounding adds up over the layers
MOST_GROWTH = 3  # of the error, in those last chunks
Trial = dict[str, Sequence[Tensor]]  # what it has recorded, for each chunk


class CallersVideo:
    """Our cache for one of theirs, for as long as that lives and is not emptied."""

    def __init__(self, model: Wan, x: Tensor, window: Window, options: dict[str, Any]) -> None:
        request = blank_request(model, len(x), size=x.shape[3:], window=window, **options)
        self.video = video = start_video(model, request)
        self.close = weakref.finalize(self, video.close)
        self.ring = Ring(video.runner, video.tracks, request.config, given=0)
        self.modulation = lru_cache(16)(lambda t: model.modulation(x.new_full((1,), t, dtype=torch.float64)))
        self.prompt: Tensor | None = None

    def __deepcopy__(self, memo: object) -> None:
        """A copy of their cache does not get ours."""

    def run(self, x: Tensor, timestep: float, frames: range, end: int, keeps_sink: bool) -> Tensor:
        """The flow of frames that follow the video's `end`, or that are its last ones once more."""
        video = self.video
        layout = video.layout
        window = layout.window
        first_place = window.live(frames.stop) - len(frames)
        in_sink = max(window.sink - first_place, 0) if frames.start > first_place else 0  # frames that fall on it
        if end not in (frames.start, frames.stop) or first_place < 0 or (in_sink and first_place and not keeps_sink):
            served = f"frames from {end} on or up to there, within its window of {window.size}"
            raise ValueError(f"an accelerated generator serves {served}; got {frames.start} to {frames.stop}")
        for track in video.tracks if in_sink and not keeps_sink else ():
            track.sink_start = frames.start
            track.is_sink_saved = False
        segment = self.ring.place(dict.fromkeys(video.tracks, frames))
        if keeps_sink:
            segment.slots.view(len(x), len(frames), -1)[:, :in_sink] = -1
        kv_lens = (layout.live_slots(frames.stop),) * len(x)
        segment = segment._replace(tokens=packed(to_tokens(x)), modulation=self.modulation(timestep), kv_lens=kv_lens)
        flow, _ = video.runner.run(segment, recurs=len(frames) == window.chunk)
        return to_latents(flow.view(len(x), -1, flow.shape[2]), layout.grid).to(x.dtype)


def forward(
    network: Any,
    model: Wan,
    relative: bool,
    options: dict[str, Any],
    x: Tensor,
    t: Tensor,
    context: Any,
    kv_cache: list[dict[str, Any]] | None = None,
    crossattn_cache: list[dict[str, Any]] | None = None,
    current_start: int = 0,
    **others: Any,
) -> Tensor:
    """Their network's `forward` from `x` on, which is [B, C, F, H, W]."""
    keeps_sink = not others.pop(KEEPS_NO_SINK, True)  # only LongLive's has the keyword, and protects its sink
    for name, value in others.items():
        if not (name in WITHOUT_EFFECT or value is None or (name in NEUTRAL and value == NEUTRAL[name])):
            raise ValueError(f"an accelerated generator cannot honour {name}; leave it out")
    if kv_cache is None or crossattn_cache is None:
        raise ValueError("an accelerated generator needs kv_cache and crossattn_cache; else call specforce.restore")
    timestep, *more = set(t.flatten().tolist())
    if more:
        raise ValueError(f"an accelerated generator takes one timestep a call; got {sorted([timestep, *more])}")

    cache, text = kv_cache[0], crossattn_cache[0]
    attention = network.blocks[0].self_attn
    count = x.shape[2]
    frame_tokens = x[0, 0, 0].numel() // 4
    chunk = getattr(network, "num_frame_per_block", 1)
    is_masked = is_krea(network) and network.block_mask is not None  # a video's first chunks, all in one call
    start, rest = divmod(0 if is_masked else int(current_start), frame_tokens)
    end = int(cache[END]) // frame_tokens
    room = cache["k"].shape[1]
    seen = (start + count) * frame_tokens
    slides = attention.local_attn_size != GLOBAL and not room % frame_tokens
    if rest or (is_masked and count % chunk) or (seen > room and not slides):
        raise ValueError(f"an accelerated generator serves whole frames and chunks, in a cache of {room} that has room")
    if keeps_sink and count < attention.sink_size:
        raise ValueError(f"LongLive keeps noisy keys in a sink that is longer than a chunk; got a chunk of {count}")
    if min(seen, room) > attention.max_attention_size:
        raise ValueError(f"max_attention_size must cover the cache's {room} keys; got {attention.max_attention_size}")

    if not end:
        if cache.get(OURS):
            cache[OURS].close()
        window = Window(chunk if is_masked else max(chunk, count), attention.sink_size, room // frame_tokens, relative)
        cache[OURS] = CallersVideo(model, x, window, options)
    ours = cache.get(OURS)
    if not text["is_init"]:
        text[OURS] = torch.stack(list(context)).to(model.device)
        text["is_init"] = True
    if ours is None or ours.video.model is not model or OURS not in text:
        raise RuntimeError("these caches were filled by another generator, or by older weights: empty them")
    with inference(model):
        if ours.prompt is not text[OURS]:
            ours.prompt = text[OURS]
            ours.video.runner.write_prompt(ours.prompt.expand(len(x), -1, -1), range(len(x)))
        flows = []
        for piece in x.split(chunk if is_masked else count, 2):
            frames = range(start, start + piece.shape[2])
            flows.append(ours.run(piece, timestep, frames, end, keeps_sink))
            start = end = frames.stop
        cache[END] += end * frame_tokens - cache[END]  # a tensor, or in Krea's code an int
    return torch.cat(flows, 2)


def network_of(generator: Any) -> Any:
    """Without PEFT's wrapper, which a script may add at any time."""
    return generator.model.get_base_model() if hasattr(generator.model, "get_base_model") else generator.model


def is_krea(network: Any) -> bool:
    return hasattr(network.blocks[0].self_attn, "fused_projections")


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
    frames = window.size or 0
    evictions = EVICTIONS * (network.blocks[0].self_attn.local_attn_size != GLOBAL)
    seeded = torch.Generator().manual_seed(0)
    shape = frames // window.chunk + evictions, batch, window.chunk, like.shape[1], *size
    latents = torch.randn(shape, generator=seeded).to(like)
    prompt = torch.randn(batch, 8, network.text_embedding[0].weight.shape[1], generator=seeded).to(like) / 10

    def layer_cache() -> dict[str, Any]:
        k, v = like.new_zeros(2, batch, frames * frame_tokens, network.num_heads, len(like) // network.num_heads)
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
