"""Calls of their network from a loop that is not ours. The caller's caches only say where its video stands."""

import weakref
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..engine import Ring, Window, blank_request, packed, to_latents, to_tokens
from ..models.wan.network import Wan
from ..rollout import inference, start_video

OURS = "specforce"  # the entry that we add to the first layer's dict of each of their caches
END = "global_end_index"
KEEPS_NO_SINK = "sink_recache_after_switch"
WITHOUT_EFFECT = ("seq_len", "cache_start", "current_end", "update_cache", "update_bank", "q_bank", "is_recache")
NEUTRAL = {"kv_cache_attention_bias": 1, "vace_context_scale": 1}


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
    slides = attention.local_attn_size != -1 and not room % frame_tokens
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
