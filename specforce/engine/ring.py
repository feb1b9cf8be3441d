"""The rolling window: a clean pass writes each chunk's keys once, and they stay until the ring overwrites them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import AttentionCache, Int8Cache, KVCache, TextCache
from .generator import Generator
from .history import History, Track, last_frames
from .layout import Layout
from .segments import Segment, SinkRotation
from .tokens import on_device, packed, to_tokens, token_positions

Spans = dict[Track, range]  # equally many frames of each track. Its window ends with them


class Ring(History):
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
        """The window is written again under it, in one pass."""
        if len(tracks) < len(self.tracks) or (self.pending and self.runner.sets_scales(self.pending)):
            self.write_pending()
        self.pending = None  # the rewrite covers the last chunk
        self.runner.write_prompt(prompt, [track.row for track in tracks])
        if tracks[0].history:
            self._rewrite(tracks, keep_sink)

    def open_chunk(self) -> Segment:
        return self.place(self._chunks())

    def kv_lens(self) -> tuple[int, ...]:
        return self._kv_lens(self._chunks())

    def close_chunk(self, latents: Tensor, segment: Segment | None) -> None:
        """Its clean pass waits, as the last chunk needs none."""
        self.write_pending()
        if self.config.clean_pass or segment is None:
            timestep = 0 if self.tracks[0].start < self.given else self.config.schedule.context_timestep
            self.pending = self._clean(segment or self.open_chunk(), latents, self._chunks(), timestep)

    def can_merge(self, pending: Segment) -> bool:
        """Given frames that are no whole chunk, or have work of their own, would add kinds of graph."""
        is_whole = pending.rows == len(self.tracks) * self.layout.window.chunk * self.layout.frame_tokens
        return is_whole and pending.sink_rotation is None and pending.camera is None

    def place(self, spans: Spans) -> Segment:
        """The cache slots and RoPE angles of all tokens of these frames."""
        layout = self.layout
        rows, starts, sink_starts = (
            on_device(values, layout.device)[:, None]
            for values in zip(*((track.row, own.start, track.sink_start) for track, own in spans.items()), strict=True)
        )
        frames = starts + torch.arange(len(next(iter(spans.values()))), device=layout.device)
        in_sink = frames - sink_starts < layout.window.sink
        frame_slots = torch.where(in_sink, frames - sink_starts, layout.window.slots(frames))
        first_slots = (rows * layout.frames + frame_slots) * layout.frame_tokens
        slots = first_slots[..., None] + torch.arange(layout.frame_tokens, device=layout.device)
        angles = self.runner.angles(token_positions(frames.flatten(), layout.grid))
        return Segment(slots.view(1, -1), *angles, sink_rotation=self._sink_rotation(spans))

    def _sink_rotation(self, spans: Spans) -> SinkRotation | None:
        """In a relative window the sink appears to sit just before the oldest frame.

        Positions stay absolute, so its keys are rotated forward by the frames that have left the window.
        """
        layout = self.layout
        window = layout.window
        if not (window.relative and window.sink):
            return None
        by_row = {track.row: own.stop - window.live(own.stop) - track.sink_start for track, own in spans.items()}
        if not any(by_row.values()):
            return None
        for track in spans:
            if by_row[track.row] and not track.is_sink_saved:
                self.write_pending()  # it may hold the sink's last frames
                self.runner.workspace.cache.save_sink(track.row)
                track.is_sink_saved = True
        shifts = on_device([by_row.get(row, 0) for row in range(layout.batch)], layout.device)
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
        segment = self._clean(self.place(spans), latents, spans, self.config.schedule.context_timestep)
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
        by_row = {track.row: self.layout.live_slots(own.stop) for track, own in spans.items()}
        return tuple(by_row.get(row, 0) for row in range(self.layout.batch))
