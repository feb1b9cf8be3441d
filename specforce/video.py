"""A video in progress: its cache, its prompt and its pending clean pass."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ops
from .conditioning import Conditioning, conditioned, keeping
from .graphs import MAX_ROWS
from .models.patches import join_channels, to_tokens, token_positions
from .models.segments import Pass, Segment
from .models.wan import Wan
from .ops.attention import KERNEL_HEADS
from .ops.attention_cudnn import bucket
from .ops.attention_table import choose
from .ops.backends import pick_backend
from .ranges import named_range
from .workspace import Workspace, release

CLEAN = 0.0  # the timestep at which history is written


class Active(NamedTuple):
    """The tokens of a chunk that a step computes."""

    mask: Tensor  # bool [B, F, H/2, W/2]
    flat: Tensor  # int32 [1, B * N]: their places among all videos' tokens, ascending, then -1
    counts: Tensor  # int32 [B]
    total: int


class Output(NamedTuple):
    """A step's result for its rows, valid until the next step. A graph adds padding rows, whose place is -1."""

    flow: Tensor  # [1, rows, 4C]
    hidden: Tensor  # [1, rows, width]
    places: Tensor  # [1, rows], a prefix of Active.flat


class Video:
    """A batch of videos in progress. A method calls `step` on any rows of the current chunk, and `finish` closes it."""

    def __init__(
        self,
        model: Wan,
        workspace: Workspace,
        *,
        merge: bool = True,
        clean_pass: bool = True,
        given: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        self.model, self.workspace, self.merge, self.clean_pass = model, workspace, merge, clean_pass
        self.given, self.conditioning = given, conditioning  # `given` frames head the video
        self.batch, self.grid, self.window, _, self.backend, *_ = workspace.layout
        self.memory: dict[object, Any] = {}  # what a method keeps from chunk to chunk, under itself
        self.followers: list[Video] = []  # other models' views of this video: they get its prompts and chunks
        self.watch: Callable[[Tensor], object] | None = None  # see Pass.watch; a graph would not call it
        self._kernels = pick_backend(self.backend, model.device) == "triton" and model.config.head_dim in KERNEL_HEADS
        self.start = 0  # the current chunk's first frame
        self.history: deque[Tensor] = deque(maxlen=self.window.size)  # the last clean frames, each [B, C, 1, H, W]
        self._modulations: dict[float, Tensor] = {}
        self._chunk: Segment | None = None  # the current chunk's tokens, once a step has placed them
        self._pending: tuple[Tensor, Segment] | None = None  # clean tokens whose keys are still to be written
        self._sink_start = 0  # the frame at which the sink's keys were written

        mask = torch.ones((self.batch, self.window.chunk, *self.grid), dtype=torch.bool, device=model.device)
        flat = torch.arange(mask.numel(), dtype=torch.int32, device=model.device)[None]
        self.everything = Active(mask, flat, flat.new_full((self.batch,), mask[0].numel()), mask.numel())
        self._lengths = flat.new_zeros(self.batch)  # the current chunk's live keys

    @property
    def begun(self) -> bool:
        """Whether the current chunk has had a step."""
        return self._chunk is not None

    @property
    def chunk(self) -> Segment:
        assert self._chunk is not None, "the chunk has had no step"
        return self._chunk

    def set_prompt(self, prompt: Tensor, keep_sink: bool = True) -> None:
        """Use prompt [B, L, text_dim] from the current chunk on. The window is written again under it, in one pass."""
        for follower in self.followers:
            follower.set_prompt(prompt, keep_sink)
        config, text, self.prompt = self.model.config, self.workspace.text, prompt
        rows = self.model.embed_text(text.collapse(prompt))
        for block, keys, values in zip(self.model.blocks, text.keys, text.values, strict=True):
            k, v = block.text_kv(rows).chunk(2, -1)
            k = ops.rms_norm(k, block.text_k_norm, eps=config.eps, backend=self.backend)
            keys[:, : rows.shape[1]] = k.unflatten(-1, (config.num_heads, -1))
            values[:, : rows.shape[1]] = v.unflatten(-1, (config.num_heads, -1))
        if not self.history:
            return

        first = self.start - len(self.history)
        if keep_sink and first > 0:
            first += self.window.sink
        else:
            self._sink_start = first
            self.workspace.cache.forget_sink()
        latents = torch.cat(list(self.history)[first - self.start :], 2)
        self._pending = to_tokens(latents), replace(self._place(first, self.start), clean=True)  # covers the last chunk
        self.write_pending()

    def step(self, x: Tensor, timestep: float, active: Active) -> Output:
        """Run the active rows of tokens x [B, N, 4C]. A chunk's first step must take them all."""
        x = x.view(1, -1, x.shape[2])
        if self._chunk is None:
            if active.total != self.everything.total:
                raise ValueError(f"a chunk's first step must run all {x.shape[1]} tokens; got {active.total}")
            return Output(*self._first_step(x, timestep), active.flat)
        chunk, graphs, modulation = (
            self._chunk,
            None if self.watch else self.workspace.graphs,
            self.modulation(timestep),
        )
        graphed = graphs is not None and active.total <= MAX_ROWS
        if active.total == self.everything.total and not graphed:
            return Output(*self._run(x, modulation, [chunk]), active.flat)

        rows = min(bucket(active.total), self.everything.total) if graphed else active.total
        keys = self._host_keys(rows)
        run = partial(self._run_rows, rows, keys, graphed)
        inputs = [x, active.flat, active.counts, chunk.slots, chunk.cos, chunk.sin, self._lengths, modulation]
        inputs += [] if chunk.image is None else [chunk.image]
        if graphs is None or not graphed:
            return Output(*run(*inputs), active.flat[:, :rows])
        with named_range(f"graph: {rows} rows", self.model.device):
            flow, hidden = graphs.run((rows, keys), run, *inputs)
        return Output(flow, hidden, active.flat[:, :rows])

    def select(self, mask: Tensor) -> Active:
        """The tokens of a mask [B, F, H/2, W/2]. Reads their count back from the device."""
        mask, flat, total = torch.ops.specforce.compact(self.agree(mask).reshape(1, -1), self.backend)
        counts = mask.view(self.batch, -1).sum(1, dtype=torch.int32)
        return Active(mask.view_as(self.everything.mask), flat, counts, int(total))

    def agree(self, decision: Tensor) -> Tensor:
        """A decision that all who work on this video share."""
        return decision

    def first_rows(self, total: int) -> Active:
        """The chunk's first `total` tokens, for warming up and timing a pass of that size."""
        mask, flat, counts, _ = self.everything
        mask = (flat < total).view_as(mask)
        return Active(mask, flat.where(flat < total, -1), mask.flatten(1).sum(1, dtype=counts.dtype), total)

    def finish(self, latents: Tensor) -> None:
        """Close the chunk with its latents [B, C, F, H, W]. Its clean pass waits, as the last chunk needs none."""
        for follower in self.followers:
            follower.finish(latents)
        self.write_pending()
        end = self.start + self.window.chunk
        if self.clean_pass or self._chunk is None:
            self._pending = to_tokens(latents), replace(self._chunk or self._place(self.start, end), clean=True)
        self.history.extend(latents.split(1, 2))
        self.start, self._chunk = end, None

    def close(self) -> None:
        for video in (self, *self.followers):
            release(video.model, video.workspace)

    def _first_step(self, x: Tensor, timestep: float) -> tuple[Tensor, Tensor]:
        if not self.merge:
            self.write_pending()
        segment = self._place(self.start, self.start + self.window.chunk)
        self._chunk = replace(segment, before_layer=None)
        if segment.camera:
            table = self.workspace.camera
            segment, self._chunk = keeping(segment, table), replace(self._chunk, camera=table.__getitem__)
        self._lengths.fill_(self.window.live(self.start + self.window.chunk) * self.grid[0] * self.grid[1])
        if self._pending is None:
            return self._run(x, self.modulation(timestep), [segment])
        (tokens, clean), self._pending = self._pending, None
        modulation = torch.cat([self.modulation(CLEAN), self.modulation(timestep)])
        return self._run(torch.cat([tokens.view(1, -1, x.shape[2]), x], 1), modulation, [clean, segment])

    def _run_rows(self, rows: int, keys: int | None, padded: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """A pass on some of the chunk's tokens. A graph may hold it, so it reads no state of this video."""
        x, flat, counts, slots, cos, sin, lengths, modulation, *image = inputs
        places = flat[0, :rows]
        tokens = places.clamp_min(0) if padded else places
        x, slots, cos, sin = (table.index_select(1, tokens) for table in (x, slots, cos, sin))
        if padded:  # padding repeats a token, writes nothing, and attends with the last video
            slots = slots.masked_fill(places < 0, -1)
            if self.batch > 1:
                counts = counts + F.pad(rows - counts.sum(0, keepdim=True, dtype=counts.dtype), (self.batch - 1, 0))
        segment = Segment(slots, cos, sin, lengths if keys is None else keys, counts if self.batch > 1 else None)
        if image:
            table, own = self.workspace.camera, image[0].index_select(1, tokens)
            segment = replace(segment, image=own, camera=lambda layer: table[layer].index_select(1, tokens))
        return self._run(x, modulation, [segment])

    def _host_keys(self, rows: int) -> int | None:
        """The live keys of a pass on some rows, or None to leave them on the device, where only our kernel looks.

        cuDNN plans for each length and a graph freezes it, so they get one only once the window is full.
        """
        frames, config = self.window.live(self.start + self.window.chunk), self.model.config
        keys = frames * self.grid[0] * self.grid[1]
        if not self._kernels:
            return keys
        if self.backend != "auto" or self.batch > 1 or frames != self.window.size:
            return None
        choice = choose(
            self.model.device, 1, rows, config.num_heads // self.workspace.layout.ranks, config.head_dim, keys
        )
        return keys if choice.backend == "cudnn" else None

    def write_pending(self) -> None:
        if self._pending is not None:
            (tokens, clean), self._pending = self._pending, None
            self._run(tokens.view(1, -1, tokens.shape[2]), self.modulation(CLEAN), [clean])

    def _run(self, tokens: Tensor, modulation: Tensor, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        if images := [segment.image for segment in segments if segment.image is not None]:
            tokens = join_channels(tokens, torch.cat(images, 1))
        kinds = " + ".join(f"{segment.rows} {'clean ' * segment.clean}rows" for segment in segments)
        with named_range(f"pass: {kinds}", self.model.device):
            return self.forward(tokens, modulation, segments)

    def forward(self, tokens: Tensor, modulation: Tensor, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        run = Pass(self.model.config, segments, self.workspace, self.backend)
        run.watch = self.watch
        return self.model(tokens, modulation, run)

    def modulation(self, timestep: float) -> Tensor:
        if timestep not in self._modulations:
            timesteps = torch.full((1,), timestep, dtype=torch.float64, device=self.model.device)
            self._modulations[timestep] = self.model.modulation(timesteps)
        return self._modulations[timestep]

    def _place(self, first: int, end: int) -> Segment:
        """The segment of all tokens of frames `first` to `end`, whose window ends with them."""
        window, cache = self.window, self.workspace.cache
        device, head_dim = self.model.device, self.model.config.head_dim
        per_frame, frames = self.grid[0] * self.grid[1], torch.arange(first, end, device=device)
        in_sink = frames - self._sink_start < window.sink  # a prompt switch can make later frames the sink
        slots = torch.where(in_sink, frames - self._sink_start, window.slots(frames))
        videos, within = torch.arange(self.batch, device=device), torch.arange(per_frame, device=device)
        slots = (videos[:, None, None] * cache.slots + slots[:, None] * per_frame + within).view(1, -1)
        cos, sin = ops.rope_angles(token_positions(frames, self.grid).repeat(1, self.batch, 1), head_dim)
        keys = window.live(end) * per_frame
        # An unbounded window has a new length in every chunk, each of which cuDNN would plan for.
        on_device = self._kernels and (self.backend != "auto" or window.size is None)
        segment = Segment(slots, cos, sin, torch.full_like(self._lengths, keys) if on_device else keys)
        if self.conditioning is not None:
            segment = conditioned(segment, self.model, self.conditioning, range(first, end), self.batch)

        # In a relative window the sink sits right before the oldest frame: positions stay absolute, and it turns.
        turn = end - window.live(end) - self._sink_start
        if not (window.relative and window.sink and turn):
            return segment
        position = F.pad(frames.new_full((1, 1, 1), turn), (0, 2))
        angles = ops.rope_angles(position, head_dim)
        return replace(segment, before_layer=lambda layer: cache.turn_sink(layer, window.sink * per_frame, *angles))
