"""HY-WorldPlay's retrieved memory: before each chunk, some past frames are chosen and encoded afresh, in one pass.

A batch entry of the cache is [prefix, memory, chunk], so the live keys come first. The prefix holds the keys of the
image and the prompt. A frame's RoPE position is its place in the list [memory, chunk]. All tracks must be at one
position, and share their conditioning.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...engine import LONGLIVE, EngineConfig, KVCache, Layout, Norm, Request, Runner, TextCache, Window
from ...engine.conditioning import Conditioning
from ...engine.history import History, Track, frames_of
from ...engine.segments import OPS, Segment, on_device, packed, to_tokens, token_positions
from ...ops.checks import check_shape
from .config import CHUNK
from .scene import PosedScene, PosePath, overlaps

SINK = 4  # the video's first frames, which are always chosen
RECENT = 12  # the latest frames, also always chosen. The camera picks one more chunk from those between
MEMORY_FRAMES = SINK + CHUNK + RECENT
MEMORY_TIMESTEP = 14  # the timestep of the pass that encodes the memory
WINDOW = Window(CHUNK, SINK, MEMORY_FRAMES + CHUNK)


def recall(scene: PosedScene, start: int) -> list[int]:
    """Return the memory's frames for the chunk at `start`, in ascending order: the sink, one chunk, and the latest."""
    if start <= MEMORY_FRAMES:
        return list(range(start))
    first = SINK + CHUNK * int(candidate_overlaps(scene, start).argmax())  # a tie goes to the earliest
    return [*range(SINK), *range(first, first + CHUNK), *range(start - RECENT, start)]


def candidate_overlaps(scene: PosedScene, start: int) -> Tensor:
    """Score each chunk between the sink and the latest frames: its even frames' mean overlap with the new ones."""
    shares = overlaps(scene.path.views[start : start + CHUNK], scene.path.views[SINK : start - RECENT : 2])
    return shares.unflatten(1, (-1, CHUNK // 2)).mean((0, 2))


class PropeCache(KVCache):
    """A KV cache whose second half of heads serves the camera attention.

    A segment's `camera` is [1, N, 2, 4, 4]: each row's matrix, and its inverse.
    """

    attentions = 2

    def write_prefix(self, layer: int, batch_index: int, k: Tensor, v: Tensor) -> None:
        """Write k and v [1, N, H, D] to one batch entry's first slots. Both attentions see them unrotated."""
        for stored, x in ((self.keys[layer], k), (self.values[layer], v)):
            stored[batch_index, : x.shape[1]] = x[0].repeat(1, self.attentions, 1)

    def write(self, layer: int, segment: Segment, qkv: Sequence[Tensor], norm: Norm, backend: str) -> Tensor:
        assert segment.camera is not None
        caches = self.packed_keys[layer], self.packed_values[layer]
        rotation = segment.slots, segment.cos, segment.sin, *segment.camera.unbind(2)
        return OPS.prope_kv_write.default(*qkv, *caches, *rotation, *norm, backend)

    def attend(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None, backend: str) -> Tensor:
        assert segment.camera is not None
        out = super().attend(layer, segment, q, out, backend)
        OPS.project_heads.default(out.view(q.shape).chunk(2, 2)[1], segment.camera[:, :, 0], backend)
        return out


class RetrievedMemory(History):
    """HY-WorldPlay's `History`: it recalls and re-encodes past frames before each chunk."""

    has_fixed_lengths = False
    serves_streams = False

    def __init__(self, runner: Runner, tracks: Sequence[Track], config: EngineConfig, prefix_frames: int) -> None:
        super().__init__(runner, tracks, config, prefix_frames)
        self.model: Any = runner.model
        self.cache = cast(PropeCache, runner.workspace.cache)
        self.scene = cast(PosedScene, tracks[0].conditioning)
        self._prefix_lens = dict.fromkeys(tracks, 0)
        self._is_recalled = False  # whether the current chunk's memory pass has run, or is pending

    @classmethod
    def window(cls, model: Any, asked: Window) -> Window:
        """Return the model's own window. Raise if a call asks for another that is not just the default."""
        if asked is not LONGLIVE and asked != WINDOW:
            name = type(model).__name__
            raise ValueError(f"{name} retrieves its memory, so its window is always {WINDOW}; got {asked}")
        return WINDOW

    @classmethod
    def check(cls, model: Any, request: Request) -> None:
        lacks = {
            "context policy: it chooses its memory itself": bool(request.config.context),
            "group: its passes run on one rank": request.config.ranks > 1,
            "leading frame: initial_latents must be whole chunks": bool(request.layout.lead),
            "keep_sink=False: its memory always has the video's first frames": not request.config.keep_sink,
            "clean_pass=False: it encodes its memory afresh for each chunk": not request.config.clean_pass,
        }
        for what, is_asked in lacks.items():
            if is_asked:
                raise ValueError(f"{type(model).__name__} takes no {what}")

        config = model.config
        scene = request.conditioning
        if scene is None:
            raise ValueError("a world model needs an image and a camera path as conditioning; got None")
        if not isinstance(scene, PosedScene):
            raise TypeError(f"conditioning must be a PosedScene for this model; got {type(scene).__name__}")
        sizes = {"vision_dim": config.vision_dim}
        check_shape(sizes, "batch V vision_dim", vision=scene.vision)
        if sizes["V"] > config.vision_len:
            raise ValueError(f"vision must have at most {config.vision_len} rows; got {sizes['V']}")
        if (channels := scene.image.shape[1]) != config.out_dim:
            raise ValueError(f"the image's latent must have the model's {config.out_dim} channels; got {channels}")

    @classmethod
    def blank(cls, model: Any, size: tuple[int, int]) -> Conditioning:
        config = model.config
        path = PosePath(torch.eye(4).expand(2 * MEMORY_FRAMES, 4, 4))
        scene = PosedScene(torch.zeros(1, config.out_dim, 1, *size), torch.zeros(1, 1, config.vision_dim), path)
        scene.frames = None  # a warm-up ends before the path does, however long its videos are
        return scene

    @classmethod
    def caches(cls, model: Any, layout: Layout, device: torch.device) -> tuple[PropeCache, TextCache]:
        config = model.config
        slots = config.prefix_len + layout.frames * layout.frame_tokens
        shape = layout.batch, slots, PropeCache.attentions * config.num_heads, config.head_dim
        cache = PropeCache(config.num_layers, shape, layout.kernels.cache_dtype, device, sink_slots=0)
        return cache, TextCache(1, (layout.batch, 0, 1, 1), model.dtype, device)

    @classmethod
    def new_track(cls, batch_index: int, layout: Layout, conditioning: Conditioning | None) -> Track:
        return Track(batch_index, deque(), conditioning)

    def set_prompt(self, tracks: Sequence[Track], prompt: Tensor, keep_sink: bool) -> None:
        """Write the prompt's keys to the prefix.

        Nothing else is recomputed: the next memory pass sees the prompt anyway.
        """
        visions = self.scene.vision.to(self.model.device).expand(self.layout.batch, -1, -1)
        for track, own in zip(tracks, prompt.split(1), strict=True):
            for layer, (k, v) in enumerate(self.model.text_keys_and_values(own, visions[track.batch_index, None])):
                self.cache.write_prefix(layer, track.batch_index, k, v)
            self._prefix_lens[track] = k.shape[1]
        self._is_recalled = False

    def open_chunk(self) -> Segment:
        self._recall()
        return self._place(self._chunk(), first_position=self._memory_frames())

    def modulation(self, timestep: float, frames: Sequence[int] | None = None) -> Tensor:
        """Return the modulation, with an entry for each frame, from its action."""
        actions = self.scene.path.actions
        return torch.cat([self.runner.modulation(timestep, actions[frame]) for frame in frames or self._chunk()])

    def kv_lens(self) -> tuple[int, ...]:
        return self._kv_lens(self._memory_frames() + CHUNK)

    def close_chunk(self, latents: Tensor, segment: Segment | None) -> None:
        """End the chunk, keeping nothing in the cache: a frame's keys depend on the frames recalled with it."""
        self._is_recalled = False

    def write_pending(self) -> None:
        self._recall()
        super().write_pending()

    def _recall(self) -> None:
        """Queue the memory pass, once a chunk needs it. Earlier would be too soon: the camera path may have ended."""
        if not self._is_recalled and (frames := recall(self.scene, self.tracks[0].start)):
            self.pending = self._place(frames, first_position=0)._replace(
                tokens=packed(to_tokens(frames_of(self.tracks, frames), patch=1)),
                modulation=self.modulation(self.config.schedule.context_timestep or MEMORY_TIMESTEP, frames),
                kv_lens=self._kv_lens(len(frames)),
                clean=True,
            )
        self._is_recalled = True

    def _chunk(self) -> range:
        return self.layout.chunk_frames(self.tracks[0].start)

    def _memory_frames(self) -> int:
        return min(self.tracks[0].start, MEMORY_FRAMES)

    def _kv_lens(self, frames: int) -> tuple[int, ...]:
        return tuple(self._prefix_lens[track] + frames * self.layout.frame_tokens for track in self.tracks)

    def _place(self, frames: Sequence[int], first_position: int) -> Segment:
        layout = self.layout
        device = layout.device
        videos = len(self.tracks)
        images, cameras = zip(*(self.scene.inputs(frame, frame + 1) for frame in frames), strict=True)
        image = to_tokens(torch.cat(images, 2).to(device), patch=1).to(self.model.dtype)

        numbers = torch.arange(len(frames), device=device)
        frame_of_row = numbers.repeat_interleave(layout.frame_tokens).repeat(videos)[None]
        positions = token_positions(first_position + numbers, layout.grid).repeat(1, videos, 1)
        after_prefix = [track.batch_index * self.cache.slots + self._prefix_lens[track] for track in self.tracks]
        places = first_position * layout.frame_tokens + torch.arange(image.shape[1], device=device)
        return Segment(
            (on_device(after_prefix, device)[:, None] + places).view(1, -1),
            *self.runner.angles(positions),
            image=image.expand(videos, -1, -1).flatten(0, 1)[None],
            camera=torch.cat(cameras).to(device)[frame_of_row],
            entry_of_row=frame_of_row,
        )
