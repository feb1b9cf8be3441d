"""A video's past: its state (`Track`), what a chunk sees of it (`History`), and the usual rolling window (`Ring`)."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import AttentionCache, Int8Cache, KVCache, TextCache
from .conditioning import Conditioning
from .config import EngineConfig
from .context import frame_ages
from .generator import Generator
from .layout import Layout
from .request import Request
from .runner import Runner
from .segments import Segment, SinkRotation, on_device, packed, to_tokens, token_positions
from .window import Window


@dataclass(eq=False)
class Track:
    """One video's own state, which outlasts the batches that it shares passes with."""

    batch_index: int  # its entry in the KV cache
    history: deque[Tensor]  # the clean frames that its `History` keeps, each [1, C, 1, H, W]
    conditioning: Conditioning | None = None  # its own, or a whole batch's with an entry for each video
    start: int = 0  # the current chunk's first frame
    sink_start: int = 0  # the sink's first frame, which a prompt switch can move
    is_sink_saved: bool = False
    failure: BaseException | None = None


def frames_of(tracks: Sequence[Track], places: Sequence[int]) -> Tensor:
    """Return the frames at these `places` of each track's history, as [B, C, F, H, W]."""
    frames = [track.history[place] for track in tracks for place in places]
    return torch.cat(frames, 2)[0].unflatten(1, (len(tracks), len(places))).transpose(0, 1).contiguous()


def last_frames(tracks: Sequence[Track], count: int) -> Tensor:
    return frames_of(tracks, range(-count, 0))


class History(ABC):
    """What a chunk sees of the frames before it, and the passes that put that into the cache.

    A model's `Traits` name its class, whose class methods say what it takes and allocates. An instance serves one
    batch of tracks, which start with `prefix_frames` frames from the caller. `Ring` is the usual history.
    """

    has_fixed_lengths: ClassVar[bool] = True  # a chunk's count of keys follows from its position alone
    serves_streams: ClassVar[bool] = True  # the tracks may be at different positions

    def __init__(self, runner: Runner, tracks: Sequence[Track], config: EngineConfig, prefix_frames: int) -> None:
        self.runner = runner
        self.layout = runner.layout
        self.tracks = tracks
        self.config = config
        self.prefix_frames = prefix_frames
        self.pending: Segment | None = None  # a clean segment that is still to run

    @classmethod
    def window(cls, model: Generator, asked: Window) -> Window:
        """Return the window that the cache holds, given the one that the caller asked for."""
        return asked

    @classmethod
    def check(cls, model: Generator, request: Request) -> None:
        """Raise if this history cannot serve the request."""
        if request.conditioning is not None:
            raise ValueError("conditioning is for a world model; this one has no camera")

    @classmethod
    def blank(cls, model: Generator, size: tuple[int, int]) -> Conditioning | None:
        """Return conditioning to warm up with, if the model needs any."""
        return None

    @classmethod
    @abstractmethod
    def caches(cls, model: Generator, layout: Layout, device: torch.device) -> tuple[AttentionCache, TextCache]: ...

    @classmethod
    def new_track(cls, batch_index: int, layout: Layout, conditioning: Conditioning | None) -> Track:
        return Track(batch_index, deque(maxlen=layout.window.size), conditioning)

    @classmethod
    def on_device(cls, segment: Segment, runner: Runner) -> Segment:
        """Adjust a segment on the device. This must be safe to capture in a CUDA graph."""
        return segment

    @abstractmethod
    def set_prompt(self, tracks: Sequence[Track], prompt: Tensor, keep_sink: bool) -> None:
        """Give these tracks a prompt each, from the current chunk on."""

    @abstractmethod
    def open_chunk(self) -> Segment:
        """Return the current chunk's segment. This is called before its first step, which `pending` may join."""

    def revisited(self, segment: Segment) -> Segment:
        """Return the segment without the work that only the first pass on its frames does."""
        return segment._replace(sink_rotation=None, chooses=False)

    def modulation(self, timestep: float) -> Tensor:
        """Return the model's modulation for a step on the current chunk."""
        return self.runner.modulation(timestep)

    @abstractmethod
    def kv_lens(self) -> tuple[int, ...]:
        """Return how many keys the current chunk sees, for each batch entry; 0 for an entry without a track."""

    @abstractmethod
    def close_chunk(self, latents: Tensor, segment: Segment | None) -> None:
        """Take the finished chunk, before the tracks move on. `segment` is None if the chunk has had no step."""

    def can_merge(self, pending: Segment) -> bool:
        """Return whether this clean segment may run in a merged pass with the next step."""
        return True

    def write_pending(self) -> None:
        """Run the segment that waits, if there is one, as a pass of its own."""
        if self.pending is not None:
            self.runner.run(self.pending)
            self.pending = None


Spans = dict[Track, range]  # equally many frames of each track. Its window ends with them


class Ring(History):
    """The usual history: an attention sink, and a ring of the most recent frames in fixed slots."""

    @classmethod
    def caches(cls, model: Generator, layout: Layout, device: torch.device) -> tuple[AttentionCache, TextCache]:
        config = model.config
        window = layout.window
        shape = layout.batch, layout.frames * layout.frame_tokens, layout.heads, config.head_dim
        rotated_slots = window.sink * layout.frame_tokens if window.relative else 0
        kind = KVCache if layout.kernels.attention.cache == "float" else Int8Cache
        cache = kind(config.num_layers, shape, layout.kernels.cache_dtype, device, rotated_slots)
        text_shape = layout.batch, config.text_len, config.num_heads, config.head_dim
        return cache, TextCache(config.num_layers, text_shape, model.dtype, device)

    def set_prompt(self, tracks: Sequence[Track], prompt: Tensor, keep_sink: bool) -> None:
        """Switch these tracks' prompts, and recompute their window's keys and values under them, in one pass."""
        if len(tracks) < len(self.tracks):
            self.write_pending()
        self.pending = None  # the rewrite covers the last chunk
        self.runner.write_prompt(prompt, [track.batch_index for track in tracks])
        if tracks[0].history:
            self._rewrite(tracks, keep_sink)

    def open_chunk(self) -> Segment:
        chooses = any(policy.choosing_layer is not None for policy in self.layout.context)
        return self.place(self._chunks())._replace(chooses=chooses)

    def kv_lens(self) -> tuple[int, ...]:
        return self._kv_lens(self._chunks())

    def close_chunk(self, latents: Tensor, segment: Segment | None) -> None:
        """Queue the chunk's clean pass. It is deferred, because the last chunk needs none."""
        self.write_pending()
        if self.config.clean_pass or segment is None:
            timestep = 0 if self.tracks[0].start < self.prefix_frames else self.config.schedule.context_timestep
            self.pending = self._clean(segment or self.open_chunk(), latents, self._chunks(), timestep)

    def can_merge(self, pending: Segment) -> bool:
        """Merge only a whole chunk without a sink rotation or a camera. Any other would add kinds of CUDA graph."""
        is_whole = pending.rows == len(self.tracks) * self.layout.window.chunk * self.layout.frame_tokens
        return is_whole and pending.sink_rotation is None and pending.camera is None

    def place(self, spans: Spans) -> Segment:
        """Return a segment with the cache slots and RoPE angles of all tokens of these frames."""
        layout = self.layout
        entries, starts, sink_starts = (
            on_device(values, layout.device)[:, None]
            for values in zip(
                *((track.batch_index, own.start, track.sink_start) for track, own in spans.items()), strict=True
            )
        )
        frames = starts + torch.arange(len(next(iter(spans.values()))), device=layout.device)
        in_sink = frames - sink_starts < layout.window.sink
        frame_slots = torch.where(in_sink, frames - sink_starts, layout.window.slots(frames))
        first_slots = (entries * layout.frames + frame_slots) * layout.frame_tokens
        slots = first_slots[..., None] + torch.arange(layout.frame_tokens, device=layout.device)
        angles = self.runner.angles(token_positions(frames.flatten(), layout.grid))
        return Segment(slots.view(1, -1), *angles, sink_rotation=self._sink_rotation(spans), **self._context(spans))

    def _context(self, spans: Spans) -> dict[str, Any]:
        """Return the fields of a segment that only context policies read."""
        layout = self.layout
        if not layout.context:
            return {}
        starts = [0] * layout.batch
        ages = [[0] * layout.frames] * layout.batch
        for track, own in spans.items():
            ages[track.batch_index] = self._frame_ages(track, own)
            starts[track.batch_index] = own.start
        flat_ages = on_device([age for video_ages in ages for age in video_ages], layout.device)
        return {"ages": flat_ages.view(layout.batch, -1), "starts": on_device(starts, layout.device)}

    def _frame_ages(self, track: Track, chunk: range) -> list[int]:
        """Return how long before the chunk each frame of a video's cache lies."""
        return frame_ages(self.layout.window, self.layout.frames, chunk, track.sink_start)

    def _sink_rotation(self, spans: Spans) -> SinkRotation | None:
        """Return the rotation that puts a relative window's sink just before its oldest frame; None if none is due.

        Positions stay absolute, so its keys are rotated forward by the frames that have left the window.
        """
        layout = self.layout
        window = layout.window
        if not (window.relative and window.sink):
            return None
        by_entry = {
            track.batch_index: own.stop - window.live(own.stop) - track.sink_start for track, own in spans.items()
        }
        if not any(by_entry.values()):
            return None
        for track in spans:
            if by_entry[track.batch_index] and not track.is_sink_saved:
                self.write_pending()  # it may hold the sink's last frames
                self.runner.workspace.cache.save_sink(track.batch_index)
                track.is_sink_saved = True
        shifts = on_device([by_entry.get(entry, 0) for entry in range(layout.batch)], layout.device)
        cos, sin = self.runner.angles(F.pad(shifts.view(-1, 1, 1), (0, 2)))
        return SinkRotation(cos, sin, moves=None if layout.batch == 1 else shifts.view(-1, 1, 1, 1) != 0)

    def _rewrite(self, tracks: Sequence[Track], keep_sink: bool) -> None:
        end = tracks[0].start
        first = end - len(tracks[0].history)
        if keep_sink and first > 0:
            first += self.layout.window.sink
        else:
            for track in tracks:
                track.sink_start = first
                track.is_sink_saved = False
        spans = dict.fromkeys(tracks, range(first, end))
        latents = last_frames(tracks, end - first)
        segment = self._clean(
            self.place(spans)._replace(ages=None), latents, spans, self.config.schedule.context_timestep
        )
        self.runner.run(segment, recurs=False)

    def _clean(self, segment: Segment, latents: Tensor, spans: Spans, timestep: float) -> Segment:
        return segment._replace(
            tokens=packed(to_tokens(latents, self.layout.traits.patch)),
            modulation=self.modulation(timestep),
            kv_lens=self._kv_lens(spans),
            clean=True,
        )

    def _chunks(self) -> Spans:
        return {track: self.layout.chunk_frames(track.start) for track in self.tracks}

    def _kv_lens(self, spans: Spans) -> tuple[int, ...]:
        by_entry = {track.batch_index: self.layout.live_slots(own.stop) for track, own in spans.items()}
        return tuple(by_entry.get(entry, 0) for entry in range(self.layout.batch))
