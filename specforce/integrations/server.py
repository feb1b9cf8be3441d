"""Serving the calls to the caller's network: translating its arguments and caches for a `CallersVideo`."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..engine import Generator, Request, Window, blank_request, check_prompt
from ..ops.checks import FLOATS, check_dtype, check_shape
from ..sampling.rollout import inference
from ..sampling.skipping import by_frame, check_skipping, without_backward
from ..sampling.speculative import SpeculativeForcing
from .callers_video import CallersVideo, Steps
from .callers_window import Placement
from .their_cache import END, OURS, Layers, Position, free_tensors, keys_and_values, read_position, write_position
from .their_generator import (
    KEEPS_NO_SINK,
    Attention,
    attention_of,
    is_refill,
    network_of,
    protects_sink,
    rope_of,
    sigma_lookup,
)

# Further keywords that the supported networks take: those that change no result, and those with one neutral value.
WITHOUT_EFFECT = ("seq_len", "cache_start", "current_end", "update_cache", "update_bank", "q_bank", "is_recache")
NEUTRAL = {"kv_cache_attention_bias": 1, "vace_context_scale": 1}


class Loan:
    """A `CallersVideo`, kept in the caller's cache under `OURS`. It ends when that cache is emptied or dropped."""

    def __init__(self, video: CallersVideo, layers: Layers) -> None:
        self.video: CallersVideo | None = video
        self.placeholders = keys_and_values(layers)
        self._close = weakref.finalize(self, video.close)

    def end(self) -> None:
        self._close()
        self.video = None

    def __deepcopy__(self, memo: object) -> None:
        """Return None, so that a copy of the caller's cache does not share this video."""


@dataclass(eq=False)
class Server:
    """Serves a generator's calls on specforce's copy of its weights."""

    generator: Any
    model: Generator
    relative: bool  # positions count from the window's start
    caches_prompt: bool  # the original network reads the prompt only while its crossattn_cache is not initialised
    loans: weakref.WeakSet[Loan] = field(default_factory=weakref.WeakSet)

    # Settings for the videos that start from now on.
    method: SpeculativeForcing = field(default_factory=lambda: SpeculativeForcing(None))
    options: dict[str, Any] = field(default_factory=dict)  # the engine's keywords
    expected: Steps | None = None

    def __call__(
        self,
        x: Tensor,
        t: Tensor,
        context: Any,
        *,
        kv_cache: Layers | None = None,
        crossattn_cache: Layers | None = None,
        current_start: int = 0,
        defer_cache_updates: bool = False,
        **others: Any,
    ) -> Any:
        """Return the flow of x [B, C, F, H, W]. LongLive 2.0 may also ask for cache updates, and gets none."""
        network = network_of(self.generator)
        keeps_sink = protects_sink(network) and not others.pop(KEEPS_NO_SINK, False)
        _check_keywords(others)
        if not kv_cache or not crossattn_cache:
            raise ValueError("an accelerated generator needs kv_cache and crossattn_cache; else call specforce.restore")
        check_shape({"C": self.model.config.out_dim}, "B C F H W", x=x)
        check_dtype(FLOATS, x=x)
        batch, _, count, height, width = x.shape
        frame_tokens = max(height * width // 4, 1)
        times = (t[:, None] if t.ndim == 1 else t).cpu()
        by_frame("timestep", times, batch, count)  # validates the timesteps before any state changes

        refills = is_refill(network)
        chunk = getattr(network, "num_frame_per_block", 1)
        piece = chunk if refills else count
        start, rest = divmod(0 if refills else int(current_start), frame_tokens)
        if rest or count % piece:
            raise ValueError(f"an accelerated generator serves whole frames of {frame_tokens} tokens, and whole chunks")
        attention = attention_of(self.generator)
        room = _room(kv_cache, attention, (start + count) * frame_tokens, frame_tokens)
        if keeps_sink and count < attention.sink:
            raise ValueError(f"LongLive keeps noisy keys in a sink that is longer than a chunk; got a chunk of {count}")
        rope = rope_of(network)

        theirs = read_position(kv_cache, frame_tokens)
        with inference(self.model):
            if refills or theirs.end == 0:
                window = Window(max(chunk, piece), attention.sink, room, self.relative)
                self._start_video(kv_cache, self.request(batch, (height, width), window), refills)
                theirs = Position(0, 0, None)
            rewrites_window = (start + count, count) == (theirs.end, theirs.filled) and not keeps_sink
            video = self._video_in(kv_cache, x, rewrites_window)
            video.use_prompt(self._prompt(context, crossattn_cache[0], batch))
            flows = []
            position = theirs
            for first in range(0, count, piece):
                frames = range(start + first, start + first + piece)
                position = video.move_to(Placement(frames, keeps_sink, *rope), attention, position)
                own = slice(first, first + piece)
                timestep = by_frame("timestep", times.expand(batch, count)[:, own], batch, piece)
                flows.append(video.serve(x[:, :, own], timestep))
            if position != theirs:
                write_position(kv_cache, position, frame_tokens)
        flow = torch.cat(flows, 2).to(x.dtype)
        if torch.is_grad_enabled():
            flow = without_backward(flow, "an accelerated generator", x, *context, *network.parameters())
        return (flow, []) if defer_cache_updates else flow

    def request(self, batch: int, size: tuple[int, int], window: Window) -> Request:
        request = blank_request(self.model, batch, size=size, window=window, **self.options)
        check_skipping(self.method, self.model, request)
        return request

    def end_loans(self) -> None:
        for loan in list(self.loans):
            loan.end()

    def _start_video(self, layers: Layers, request: Request, refills: bool) -> None:
        expected = self.expected
        if loan := layers[0].pop(OURS, None):
            if refills and loan.video is not None:
                expected = loan.video.learnt_steps(ends_with_clean_pass=False)
            loan.end()
        free_tensors(layers)  # before specforce's cache is allocated
        video = CallersVideo(self.model, request, self.method, expected, sigma_lookup(self.generator))
        layers[0][OURS] = loan = Loan(video, layers)
        self.loans.add(loan)

    def _video_in(self, layers: Layers, x: Tensor, rewrites_window: bool) -> CallersVideo:
        """Return the video behind the caller's cache. Raise if anything but this server has changed that cache."""
        loan = layers[0].get(OURS)
        cure = f"To start a new video, set {END} to 0"
        if loan is None or loan not in self.loans or loan.video is None:
            raise RuntimeError(f"this kv_cache is a copy, or was filled by another generator or older weights. {cure}")
        if any(now is not ours for now, ours in zip(keys_and_values(layers), loan.placeholders, strict=True)):
            raise RuntimeError(f"an accelerated generator cannot use keys or values that were put in kv_cache. {cure}")
        if any(each.is_zeroed for each in loan.placeholders) and not rewrites_window:
            raise RuntimeError(f"after zeroing kv_cache, the next call must write the whole window again. {cure}")
        for each in loan.placeholders:
            each.is_zeroed = False
        video: CallersVideo = loan.video
        sizes = dict(zip("BHW", (video.batch, *video.layout.size), strict=True))
        check_shape(sizes, "B C F H W", x=x)
        return video

    def _prompt(self, context: Any, text: dict[str, Any], batch: int) -> Tensor:
        if self.caches_prompt and text["is_init"]:
            if OURS not in text:
                raise RuntimeError("this crossattn_cache was filled by another generator: set is_init to False")
            return text[OURS]
        prompt = pad_sequence(list(context), batch_first=True).to(self.model.device)
        check_prompt(self.model, "prompt_embeds", prompt)
        if len(prompt) not in (1, batch):
            raise ValueError(f"an accelerated generator takes one prompt per video; got {len(prompt)} for {batch}")
        if self.caches_prompt:
            text |= {OURS: prompt, "is_init": True}
        return prompt


def _check_keywords(others: dict[str, Any]) -> None:
    for name, value in others.items():
        is_neutral = value is None or (name in NEUTRAL and value == NEUTRAL[name])
        if not (is_neutral or name in WITHOUT_EFFECT):
            raise ValueError(f"an accelerated generator cannot honour {name}; leave it out")


def _room(layers: Layers, attention: Attention, video_tokens: int, frame_tokens: int) -> int:
    """Return the number of frames that the caller's cache holds. A call must attend to all of them."""
    if not isinstance(layers[0]["k"], Tensor):
        raise ValueError("an accelerated generator cannot honour kv_quant; use attention='int8' in its place")
    keys = layers[0]["k"].shape[1]
    if video_tokens > keys and keys % frame_tokens:
        raise ValueError(f"a cache that slides must hold whole frames of {frame_tokens} tokens; got {keys}")
    if min(video_tokens, keys) > attention.most_keys:
        raise ValueError(f"max_attention_size must cover the cache's {keys} keys; got {attention.most_keys}")
    return keys // frame_tokens
