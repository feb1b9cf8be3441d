"""The attention window of a video whose caller says which frames come next.

The caller's cache shifts its keys as frames leave. specforce's never moves a key, so `order` maps each position in the
caller's cache to the place that holds that frame in specforce's.
"""

from typing import Any, NamedTuple

import torch

from ..engine import Ring, Segment, Spans, Track, on_device, token_positions
from .their_cache import END, Position
from .their_generator import GLOBAL, Attention

PROTECTED = -1  # the place of a frame whose keys must not be written


class Placement(NamedTuple):
    """Where a call's frames lie in the video, and in RoPE's time."""

    frames: range
    keeps_sink: bool = False  # frames that are written again leave the sink as it is
    rope_offset: float = 0.0  # a frame's position is (frame + rope_offset) * rope_scale
    rope_scale: float = 1.0


class CallersWindow(Ring):
    """The `History` of an accelerated generator. `move_to` comes before each call that has another placement."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.end = 0
        self.order: list[int] = []
        self.frame_in = list(range(self.layout.frames))  # the frame that each place holds
        self.placement = Placement(range(0))
        self.is_rewrite = False  # the call rewrites frames other than just the last chunk
        self._places: list[int] = []  # the places of the call's frames

    def follow(self, theirs: Position, start: int, attention: Attention) -> None:
        """Raise unless the caller's cache indices match this window.

        One change is followed: LongLive 2.0 may drop all but its global sink before a clean pass.
        """
        is_ours = (theirs.end, theirs.filled) == (self.end, len(self.order))
        if theirs.end == start and theirs.filled == attention.global_sink <= len(self.order) and not is_ours:
            if not attention.global_sink or sorted(self.order[: theirs.filled]) != list(range(theirs.filled)):
                raise self._moved(theirs)
            del self.order[theirs.filled :]
            self.end = theirs.end
            self.placement = Placement(range(0))
        elif not is_ours:
            raise self._moved(theirs)

    def move_to(self, placement: Placement, attention: Attention, pinned: range | None) -> Position:
        """Assign places to frames that follow the video's end, or that rewrite its last frames."""
        frames = placement.frames
        if pinned and self.layout.context:
            raise ValueError("context policies do not follow a pinned shot: leave out context, or multi_shot_sink")
        if frames.start == self.end:
            self.is_rewrite = False
            pinned = self._append(frames, attention, pinned)
            self._places = self.order[-len(frames) :]
        elif frames.stop == self.end and len(frames) <= len(self.order):
            self.is_rewrite = frames != self.placement.frames
            self._places = self._rewritten(placement, max(attention.sink, self.layout.window.sink))
        else:
            raise self._out_of_window(frames)
        for frame, place in zip(frames, self._places, strict=True):
            if place != PROTECTED:
                self.frame_in[place] = frame
        self.end = frames.stop
        self.placement = placement
        return Position(self.end, len(self.order), pinned)

    def open_chunk(self) -> Segment:
        return self.place(self._chunks())._replace(ages=None) if self.is_rewrite else super().open_chunk()

    def place(self, spans: Spans) -> Segment:
        layout = self.layout
        frames, _, offset, scale = self.placement
        places = on_device(self._places, layout.device)[:, None]
        entries = torch.arange(layout.batch, device=layout.device)[:, None, None]
        first_slots = (entries * layout.frames + places) * layout.frame_tokens
        slots = first_slots + torch.arange(layout.frame_tokens, device=layout.device)
        numbers = torch.arange(frames.start, frames.stop, device=layout.device).repeat(layout.batch)
        positions = token_positions(numbers, layout.grid).double()
        positions[..., 0] = (positions[..., 0] + offset) * scale
        return Segment(
            slots.masked_fill(places == PROTECTED, -1).view(1, -1),
            *self.runner.angles(positions),
            sink_rotation=self._sink_rotation(spans),
            **self._context(spans),
        )

    def _append(self, frames: range, attention: Attention, pinned: range | None) -> range | None:
        """Append frames, evicting the oldest after the sink as the caller would.

        Return the pinned frames' new position.
        """
        room = self.layout.frames
        if pinned is None:
            sink = max(attention.sink, attention.global_sink, self.layout.window.sink)
        else:  # a pinned shot moves with the others until it reaches the global sink
            sink = pinned.stop if pinned.start == attention.global_sink else attention.global_sink
        evicted = max(len(self.order) + len(frames) - room, 0)
        if evicted and (attention.size == GLOBAL or sink + evicted > len(self.order)):
            raise self._out_of_window(frames)

        unused = range(len(self.order), min(len(self.order) + len(frames), room))
        freed = self.order[sink : sink + evicted]
        del self.order[sink : sink + evicted]
        self.order += [*unused, *freed]
        if pinned is not None and pinned.start >= sink:
            return range(pinned.start - evicted, pinned.stop - evicted)
        return pinned

    def _rewritten(self, placement: Placement, sink: int) -> list[int]:
        frames = placement.frames
        first = len(self.order) - len(frames)  # a position in the caller's cache
        places = self.order[first:]
        # How many of the frames would overwrite the sink's earlier ones.
        on_sink = min(max(sink - first, 0), len(frames)) if frames.start > first else 0
        if on_sink and placement.keeps_sink:
            places[:on_sink] = [PROTECTED] * on_sink
        elif on_sink and first:
            raise self._out_of_window(frames)
        elif on_sink:
            for track in self.tracks:
                track.sink_start = frames.start
                track.is_sink_saved = False
        return places

    def _frame_ages(self, track: Track, chunk: range) -> list[int]:
        return [chunk.start - frame for frame in self.frame_in]

    def _chunks(self) -> Spans:
        return dict.fromkeys(self.tracks, self.placement.frames)

    def _kv_lens(self, spans: Spans) -> tuple[int, ...]:
        return (len(self.order) * self.layout.frame_tokens,) * self.layout.batch

    def _moved(self, theirs: Position) -> ValueError:
        return ValueError(
            f"an accelerated generator cannot follow a kv_cache that was rewound or copied back: its video ends at "
            f"frame {self.end}, and {END} says {theirs.end}. To start a new video, set that to 0"
        )

    def _out_of_window(self, frames: range) -> ValueError:
        served = f"frames from {self.end} on or up to there, within its window of {self.layout.frames}"
        return ValueError(f"an accelerated generator serves {served}; got {frames.start} to {frames.stop}")
