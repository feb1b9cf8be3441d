"""Forcing-KV: a window of five frames, and for the heads that follow motion, the strips that have changed most."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine import Config, ContextPolicy, View, Window, part_bounds
from .heads import Heads, with_first_frame

STRIPS = 6  # the strips in a frame, and also how many strips are read
CHOOSING_LAYER = 1
FIRST_CHUNK = 4  # the first chunk that reads strips, counted from 0, as in the original


@dataclass(frozen=True)
class ForcingKV(ContextPolicy):
    """Forcing-KV's context policy: a short window for all heads, and the most changed strips for dynamic ones.

    Every head reads the video's first frame, the newest clean frame and the chunk. Past layer 0, dynamic heads also
    read six strips, each a sixth of a frame. They come from the chunk's worth of frames before the newest clean one,
    and are those that are least like the same strip a frame later.

    static_heads:  bool [layers, heads], or a head file. By default every head is dynamic
    """

    parts = STRIPS
    choosing_layer = CHOOSING_LAYER
    static_heads: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "static_heads", Heads.of(self.static_heads))

    def window(self, asked: Window) -> Window:
        """Return the window with a sink of at least one frame, since the first frame must stay in the cache."""
        return with_first_frame(asked)

    def check(self, config: Config, window: Window, ranks: int) -> None:
        """Raise unless the window is long enough, there is one rank, and the head labels fit the model."""
        if window.size is not None and window.size - window.sink <= 2 * window.chunk:
            least = window.sink + 2 * window.chunk + 1
            raise ValueError(
                f"ForcingKV needs a window of at least {least} frames (sink + 2 chunks + 1); got {window.size}. "
                f"Try --window {window.chunk},{window.sink},{least}"
            )
        if ranks > 1:
            raise ValueError("ForcingKV compares the keys of all heads, so ranks cannot share it; got a group")
        if self.static_heads:
            self.static_heads.check(config, ranks)

    def choose(self, view: View) -> Tensor:
        """Return the strips that the chunk's dynamic heads read."""
        if view.config.num_layers <= CHOOSING_LAYER:
            return view.ages.new_zeros((*view.ages.shape, STRIPS), dtype=torch.bool)
        if self.static_heads:
            return _strips(view, ~self.static_heads.on(view.ages.device)[CHOOSING_LAYER, 0, :, 0])
        return _strips(view, None)

    def reads(self, view: View) -> Tensor:
        """Return the mask of the frames that all heads read, and of the strips that dynamic heads add."""
        frames = ((view.places == 0) | (view.ages <= 1))[None, :, None, :, None]
        if view.choice is None:
            return frames
        device = frames.device
        is_dynamic = (torch.arange(view.config.num_layers, device=device) >= CHOOSING_LAYER).view(-1, 1, 1, 1, 1)
        if self.static_heads:
            is_dynamic = is_dynamic & ~self.static_heads.on(device)
        return frames | (is_dynamic & view.choice[None, :, None])


def _strips(view: View, is_dynamic: Tensor | None) -> Tensor:
    """Return bool [B, frames, STRIPS], judged by the keys of the heads that are dynamic [heads, 1], or of all."""
    ages = view.ages
    chunk = view.window.chunk
    wanted = torch.arange(chunk + 1, 0, -1, device=ages.device)
    places = (ages[:, None] == wanted[:, None]).int().argmax(2)  # [B, chunk + 1], the oldest first
    if view.cache is None:
        likeness = ages.new_zeros((len(ages), chunk * STRIPS))
    else:
        tokens = view.cache.keys[0].shape[1] // ages.shape[1]
        slots = places[..., None] * tokens + torch.arange(tokens, device=ages.device)
        keys = view.cache.keys_at(CHOOSING_LAYER, slots.flatten(1))
        if is_dynamic is not None:
            keys = keys * is_dynamic
        keys = keys.flatten(2)
        cosines = F.cosine_similarity(keys[:, :-tokens], keys[:, tokens:], 2)
        bounds = part_bounds(tokens, STRIPS, chunk, ages.device)
        likeness = F.pad(cosines.cumsum(1, dtype=torch.float64), (1, 0))[:, bounds].diff() / bounds.diff()
    least = likeness.argsort(dim=1, stable=True)[:, :STRIPS]  # a strip without tokens is NaN, and comes last
    chosen = places.gather(1, least // STRIPS) * STRIPS + least % STRIPS
    mask = ages.new_zeros((len(ages), ages.shape[1] * STRIPS), dtype=torch.bool).scatter_(1, chosen, True)
    starts = ages[:, 0] if view.starts is None else view.starts  # they differ once a switch has moved the sink
    return mask.view(len(ages), -1, STRIPS) & (starts[:, None, None] >= FIRST_CHUNK * chunk)
