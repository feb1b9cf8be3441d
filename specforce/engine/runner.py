"""Running a pass. Matmuls and norms run once over all its rows, and attention once for each segment.

There is one route, `Runner._compute`, which is either called or replayed as a CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops.linear import Fp8Rows, LinearInput, is_plain, linear, linear_gelu, takes_fp8
from ..utils.description import weights_version
from ..utils.ranges import named_range
from .attention import by_video, plan_attention
from .context import View
from .generator import Config, Generator
from .key_ranges import KeyRanges
from .merged_pass import attend_in_order, modulation_entries, stops
from .segments import OPS, Segment, on_device, split_rows
from .workspace import Workspace

MAX_MODULATIONS = 128  # the most that a video caches. One is a megabyte for the 1.3B model


class Pass:
    """The engine's `PassOps`: the kernels, the caches, and which rows belong to which segment."""

    def __init__(self, config: Config, segments: Sequence[Segment], workspace: Workspace) -> None:
        kernels = workspace.layout.kernels
        self.config = config
        self.segments = segments
        self.workspace = workspace
        self.dtype = workspace.text.keys[0].dtype  # the model's
        self.backend = kernels.backend
        self.cache_backend = kernels.cache_backend
        self.text_kernel = kernels.text_attention.name
        self.watch: Callable[[Tensor], object] | None = None  # is shown each branch's output, before its gate
        self.entry_of_row = modulation_entries(segments)

    def norm(
        self, x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor, *, feeds: Any = None
    ) -> tuple[Tensor, LinearInput]:
        if self.watch and update is not None:
            self.watch(update)
        entries = self.entry_of_row
        if entries is not None and x.shape[1] < entries.shape[1]:  # the clean rows have stopped
            entries = entries[:, entries.shape[1] - x.shape[1] :]
        arguments = x, update, gate, weight, bias, entries, self.config.eps, self.backend
        if not takes_fp8(feeds):
            total, normed = OPS.residual_norm.default(*arguments)
            return total, normed.to(self.dtype)  # the residual stream may be wider
        total, values, scales = OPS.residual_norm_fp8.default(*arguments)
        return total, Fp8Rows(values, scales)

    def steer(self, layer: int, x: Tensor, update: Tensor, gate: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.segments[0].steering is None:
            return x, update, gate
        total, _ = self.norm(x, update, gate, gate, gate)  # for the sum alone, with each segment's gate
        segments = self._continuing(layer)
        for segment, rows in zip(segments, split_rows(total, segments), strict=True):
            assert segment.steering is not None
            scale, shift = segment.steering(layer).chunk(2, 2)
            rows.addcmul_(rows, scale).add_(shift)
        return total, None, None

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        segments = self.segments
        rows = split_rows(qkv, segments)
        cache = self.workspace.cache
        shared, outs = self._output_buffer(qkv, self._continuing(layer), cache.dtype, cache.attentions)

        def write(number: int) -> Tensor:
            return self.write_cache(layer, segments[number], rows[number], q_weight, k_weight)

        def attend(number: int, q: Tensor) -> Tensor:
            return self.attend_cache(layer, segments[number], q, outs.pop(0))

        outputs = attend_in_order(segments, self.is_last(layer), write, attend)
        if not outputs:  # a clean pass by itself, in the last layer
            return qkv[:, :0]
        return (outputs[0] if shared is None else shared).to(qkv.dtype)

    def write_cache(
        self, layer: int, segment: Segment, qkv: Tensor, q_weight: Tensor | None = None, k_weight: Tensor | None = None
    ) -> Tensor:
        """Write the segment's keys and values, and return its rotated q. Without weights, q and k are not normed."""
        heads = qkv.view(1, -1, 3, self.workspace.layout.heads, self.config.head_dim).unbind(2)
        cache = self.workspace.cache
        if segment.sink_rotation is not None:
            cache.rotate_sink(layer, segment.sink_rotation)
        return cache.write(layer, segment, heads, (q_weight, k_weight, self.config.eps), self.cache_backend)

    def attend_cache(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None = None) -> Tensor:
        return self.workspace.cache.attend(layer, segment, q, out, self.cache_backend)

    def attend_text(self, layer: int, q: Tensor, q_weight: Tensor) -> Tensor:
        text = self.workspace.text
        k = text.keys[layer]
        v = text.values[layer]
        segments = self._continuing(layer)
        attended = q.new_empty(q.shape)
        for segment, rows, out in zip(segments, split_rows(q, segments), split_rows(attended, segments), strict=True):
            shape = by_video(k, segment.counts)
            ops.cross_attention(
                rows.view(shape),
                q_weight,
                k,
                v,
                text.lengths,
                text.last_key_bias,
                q_len=segment.counts,
                eps=self.config.eps,
                out=out.view(shape),
                backend=self.text_kernel,
            )
        return attended

    def linear(self, layer: nn.Module, x: LinearInput, *, transient: bool = False) -> Tensor:
        if isinstance(x, Tensor) and self.workspace.is_scratch(x) and not is_plain(layer):
            x = x.clone()  # a hook may keep its input
        return linear(layer, x, self.backend, self.workspace.scratch if transient else None)

    def linear_gelu(self, layer: nn.Module, x: LinearInput, *, feeds: nn.Module | None = None) -> LinearInput:
        return linear_gelu(layer, x, self.backend, self.workspace.scratch, feeds)

    def is_last(self, layer: int) -> bool:
        return layer == self.config.num_layers - 1

    def _continuing(self, layer: int) -> list[Segment]:
        return [segment for segment in self.segments if not stops(segment, self.is_last(layer))]

    def _output_buffer(
        self, like: Tensor, segments: list[Segment], dtype: torch.dtype, attentions: int = 1
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """Return one buffer for several segments' attention output, and each one's part. One segment needs none."""
        if len(segments) < 2:
            return None, [None]
        width = attentions * self.config.num_heads * self.config.head_dim
        buffer = like.new_empty((1, sum(segment.rows for segment in segments), width), dtype=dtype)
        return buffer, list(split_rows(buffer, segments))


class Runner:
    """The executor of passes on one workspace. It knows nothing of the videos' progress."""

    def __init__(self, model: Generator, workspace: Workspace) -> None:
        self.model = model
        self.workspace = workspace
        self.layout = workspace.layout
        self.watch: Callable[[Tensor], object] | None = None  # see Pass.watch. A replay would not call it
        self.is_writing_history = False  # stays true if a pass with clean rows is interrupted
        self._weights = weights_version(model)
        self._modulations: dict[tuple[float, ...], Tensor] = {}  # the oldest first

    def run(self, *segments: Segment, recurs: bool = True) -> tuple[Tensor, Tensor]:
        """Run a pass. Return the flow and hidden state of the rows that are not clean, valid until the next pass.

        A pass whose shape seldom `recurs` is not worth a graph.
        """
        planned = [self._planned(segment) for segment in segments]
        graphs = self.workspace.graphs
        name = " + ".join(f"{segment.rows} {'clean rows' if segment.clean else 'rows'}" for segment in planned)
        with named_range(f"pass: {name}", self.model.device):
            self.is_writing_history = segments[0].clean
            if graphs is None or self.watch or not recurs:
                flow, hidden = self._compute(planned)
            else:
                flow, hidden = graphs.run("pass", self._compute, planned)
            self.is_writing_history = False
        return flow, hidden

    def has_old_weights(self) -> bool:
        """Return whether the model has changed since this runner's keys, modulation and graphs were made."""
        return self._weights != weights_version(self.model)

    def execute(self, function: Callable[..., None], *arguments: object) -> None:
        """Run `function(self, *arguments)`, as a CUDA graph if those are on. It may only write to the workspace."""

        def without_outputs(*static: object) -> tuple[()]:
            function(self, *static)
            return ()

        graphs = self.workspace.graphs
        if graphs is None:
            function(self, *arguments)
        else:
            graphs.run(function, without_outputs, *arguments)

    def open_pass(self, segment: Segment) -> Pass:
        """Return a `Pass` on this segment, for a method that runs the model's blocks itself."""
        gathered = self._gathered(self._planned(segment))
        return Pass(self.model.config, [gathered], self.workspace)

    def write_prompt(self, prompt: Tensor, entries: Sequence[int]) -> None:
        """Compute the prompts' cross-attention keys and values, and store them in these batch entries."""
        text = self.workspace.text
        places = on_device(entries, prompt.device)
        for layer, (k, v) in enumerate(self.model.text_keys_and_values(text.collapse(prompt, places))):
            text.write(layer, k, v, places)

    def modulation(self, *numbers: float) -> Tensor:
        """Return the model's modulation for a timestep, and for any further numbers that its `modulation` takes."""
        if numbers not in self._modulations:
            if len(self._modulations) == MAX_MODULATIONS:
                del self._modulations[next(iter(self._modulations))]
            tensors = [torch.full((1,), x, dtype=torch.float64, device=self.model.device) for x in numbers]
            self._modulations[numbers] = self.model.modulation(*tensors)
        return self._modulations[numbers]

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        traits = self.layout.traits
        return ops.rope_angles(positions, self.model.config.head_dim, base=traits.rope_base, split=traits.rope_split)

    def ranks_differ(self, x: Tensor) -> bool:
        """Return whether any rank holds other values in x, beyond rounding. All ranks get the same answer."""
        return False

    def agree(self, decision: Tensor) -> Tensor:
        """Return rank 0's tensor. On one GPU, that is the argument."""
        return decision

    def forward(self, tokens: Tensor, modulation: Tensor, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        run = Pass(self.model.config, segments, self.workspace)
        run.watch = self.watch
        return self.model(tokens, modulation, run)

    def _planned(self, segment: Segment) -> Segment:
        """Prepare a segment on the host. Whatever changes from one graph replay to the next becomes a tensor."""
        layout = self.layout
        active = segment.active
        has_every_video = all(segment.kv_lens)
        counts = None
        if active is not None:
            index = active.index
            if layout.pads_rows and not has_every_video:  # with tables as long as for all, it needs no graph of its own
                index = _lengthened(index, layout.chunk_tokens, -1)
                segment = segment.map_tables(lambda table: _lengthened(table, layout.chunk_tokens, 0))
            segment = segment._replace(chosen=index[:, : layout.padded(active.total)])
            counts = active.counts if layout.batch > 1 else None
        return segment._replace(
            kv_lens=(),
            active=None,
            attention=plan_attention(segment, layout),
            counts=counts if has_every_video else on_device(segment.video_rows(), layout.device, torch.int32),
        )

    # The methods below run on the device, and must be safe to capture in a CUDA graph.

    def _compute(self, planned: Sequence[Segment]) -> tuple[Tensor, Tensor]:
        segments = [self._gathered(segment) for segment in planned]
        tables = [segment.modulation for segment in segments if segment.modulation is not None]
        tokens = self.model_input(segments)
        modulation = torch.cat(tables) if len(tables) > 1 else tables[0]
        return self.forward(tokens, modulation, segments)

    def model_input(self, segments: Sequence[Segment]) -> Tensor:
        """Return all rows in the model's dtype. Each of a token's latents has its own channels, then the image's."""
        config = self.model.config
        latents = self.layout.traits.patch**2
        shape = 1, sum(segment.rows for segment in segments), latents, config.in_dim
        tokens = segments[0].cos.new_empty(shape, dtype=self.model.dtype)
        for segment, rows in zip(segments, split_rows(tokens, segments), strict=True):
            assert segment.tokens is not None
            rows[..., : config.out_dim] = segment.tokens.unflatten(2, (latents, -1))
            if segment.image is not None:
                rows[..., config.out_dim :] = segment.image.unflatten(2, (latents, -1))
        return tokens.flatten(2)

    def _gathered(self, segment: Segment) -> Segment:
        """Return the segment with only the chosen rows in its tables, and with its key ranges."""
        if segment.chosen is not None:
            is_padding = segment.chosen < 0
            segment = segment.map_tables(segment.pick)
            if self.layout.pads_rows:  # padding writes nothing, and attends with the last video
                counts = segment.counts
                if counts is not None:
                    padding = segment.rows - counts.sum(0, keepdim=True, dtype=counts.dtype)
                    counts = counts + F.pad(padding, (len(counts) - 1, 0))
                segment = segment._replace(slots=segment.slots.masked_fill(is_padding, -1), counts=counts)
        layout = self.layout
        if segment.ages is not None and layout.policies(segment.clean):
            view = View(self.model.config, layout.window, segment.ages, segment.clean, 0, self.workspace.cache)
            view = view._replace(starts=segment.starts)
            segment = segment._replace(key_ranges=KeyRanges(segment, view, layout, self.workspace.choices))
        return layout.history.on_device(segment, self)


def _lengthened(table: Tensor, rows: int, fill: int) -> Tensor:
    return F.pad(table, (0, 0) * (table.ndim - 2) + (0, rows - table.shape[1]), value=fill)
