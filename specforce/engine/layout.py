"""The shapes of a rollout, the limited set of passes that follows from them, and whether those can be CUDA graphs."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import nn

from ..ops.attention.call import AttentionCall
from ..ops.attention.registry import AttentionKernel
from ..ops.backends import kernels
from ..ops.linear import Fp8Linear, has_hooks, is_plain, stream_problem
from ..ops.tuning import BUCKET, bucket, tuning_for
from ..utils.arithmetic import cdiv
from .context import ContextPolicy
from .generator import Generator, Traits
from .graphs import replay_problem
from .kernels import Kernels
from .window import Window

MAX_WINDOW_LENGTHS = 21  # a window that takes more lengths as it fills gets no cuDNN plans and graphs for them
MAX_GRAPHS = 400  # in one workspace
DENSE_PASSES = 6  # at most, for each length of the window: first and later steps, clean passes, and merged ones


@dataclass(frozen=True)
class Layout:
    """The shapes and kernels of a rollout. Rollouts with equal layouts can reuse one workspace."""

    batch: int
    grid: tuple[int, int]  # a frame's rows and columns of tokens
    window: Window
    frames: int  # the latent frames that the cache holds
    heads: int  # the heads that this rank attends with
    kernels: Kernels
    device: torch.device
    traits: Traits  # the model's
    history: Any  # the model's subclass of `History`, which is built on this class
    context: tuple[ContextPolicy, ...]
    lead: int = 0  # 1 if a single prefix frame is a chunk of its own, as in Self-Forcing's image-to-video
    graphs: bool = False

    def chunk_frames(self, start: int) -> range:
        return range(start, self.lead if start < self.lead else start + self.window.chunk)

    def policies(self, clean: bool) -> list[ContextPolicy]:
        """Return the context policies that apply to a clean pass, or to a denoising step."""
        return [policy for policy in self.context if clean or not policy.clean_only]

    def chunk_starts(self, frames: int) -> list[int]:
        return [*range(self.lead), *range(self.lead, frames, self.window.chunk)]

    def live_slots(self, end: int) -> int:
        """Return how many keys a chunk that ends at frame `end` attends to."""
        return self.window.live(end) * self.frame_tokens

    @property
    def size(self) -> tuple[int, int]:
        """A frame's height and width in latents."""
        return self.traits.patch * self.grid[0], self.traits.patch * self.grid[1]

    @property
    def frame_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def chunk_tokens(self) -> int:
        """The tokens in one chunk of all the videos."""
        return self.batch * self.window.chunk * self.frame_tokens

    @property
    def window_lengths(self) -> int:
        """The number of different key counts that the chunks meet as the window fills."""
        return self.lead + cdiv(self.frames - self.lead, self.window.chunk)

    @property
    def has_few_window_lengths(self) -> bool:
        return self.window.size is not None and self.window_lengths <= MAX_WINDOW_LENGTHS

    def is_worth_a_plan(self, keys: int, is_dense: bool) -> bool:
        """Return whether a pass on this many keys recurs often enough to pay for a cuDNN plan and a CUDA graph.

        Each key count on the host costs one of each. So while the window fills, only dense passes get them.
        """
        is_full = keys == (self.window.size or 0) * self.frame_tokens
        return self.history.has_fixed_lengths and (is_full or (is_dense and self.has_few_window_lengths))

    @property
    def plans_by_shape(self) -> bool:
        """Whether a kernel that may run is slow on each new shape."""
        alternatives = self.kernels.alternatives if self.history.has_fixed_lengths else ()
        return any(kernel.plans_by_shape for kernel in (self.kernels.attention, *alternatives))

    @property
    def pads_rows(self) -> bool:
        """Whether passes are padded to a row bucket, since each new row count costs a capture or a cuDNN plan."""
        return self.graphs or self.plans_by_shape

    @cached_property
    def row_buckets(self) -> list[int]:
        """The padded row counts, ascending: `Tuning.row_buckets` multiples of 128, then as many in equal ratios."""
        count = tuning_for(self.device).row_buckets
        even = [BUCKET * i for i in range(1, count + 1)]
        ratio = max(1, self.chunk_tokens / even[-1]) ** (1 / count)
        growing = [bucket(round(even[-1] * ratio**i)) for i in range(1, count + 1)]
        return sorted({min(rows, self.chunk_tokens) for rows in even + growing})

    def padded(self, rows: int) -> int:
        return self.row_buckets[bisect.bisect_left(self.row_buckets, rows)] if self.pads_rows else rows


def with_graphs(model: Generator, layout: Layout, graphs: bool | None) -> Layout:
    """Return the layout with a caller's `graphs` applied. None uses CUDA graphs wherever they are safe."""
    if graphs is False:
        return layout
    reason = no_graphs_reason(model, layout, insisted=bool(graphs))
    if graphs and reason:
        raise ValueError(f"graphs=True needs the Triton kernels on one CUDA device, but {reason}")
    return replace(layout, graphs=reason is None)


def no_graphs_reason(model: Generator, layout: Layout, insisted: bool = False) -> str | None:
    """Return why the passes must run eagerly; None if they can be graphs.

    Users' code is captured only if `insisted`.
    """
    attention = layout.kernels.attention
    name = f"the attention {attention.name!r}"
    if layout.heads < model.config.num_heads:
        return "ranks share the passes"
    if problem := graph_problem(layout):
        return problem
    if (problem := stream_problem(layout.device)) and any(isinstance(x, Fp8Linear) for x in model.modules()):
        return problem
    if not attention.capturable:
        return f"{name} runs on its PyTorch reference implementation here, which reads back to the host"
    if attention.host_lengths and layout.batch > 1:
        return f"{name} needs each video's rows on the host"
    if attention.host_lengths and not layout.history.has_fixed_lengths:
        return f"{name} needs the count of keys on the host, and that changes with the prompt"
    if attention.host_lengths and layout.window_lengths * (DENSE_PASSES + len(layout.row_buckets)) > MAX_GRAPHS:
        return f"{name} needs a graph for each length of the window, over {MAX_GRAPHS} in all"
    if not insisted and (code := name if attention.custom else _foreign_module(model)):
        return f"a replay would not call {code}"
    if attention.custom:
        shape = 1, BUCKET, layout.heads, model.config.head_dim
        if problem := _replay_problem(attention, shape, layout.kernels.cache_dtype, layout.device):
            return f"{name} {problem}"
    return None


@lru_cache(maxsize=16)
def _replay_problem(
    attention: AttentionKernel, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> str | None:
    q, k, v = torch.randn((3, *shape), generator=torch.Generator(device), dtype=dtype, device=device)
    return replay_problem(lambda: attention.function(AttentionCall(q, k, v, shape[3] ** -0.5)), device)


def graph_problem(layout: Layout) -> str | None:
    """Return why the device or the backend rules out CUDA graphs; None if neither does."""
    if layout.device.type != "cuda":
        return f"the model is on {layout.device}"
    if layout.kernels.text_attention.host_lengths:
        return "the torch backend reads back to the host"
    return "Triton's interpreter runs on the host" if kernels().INTERPRETED else None


def _foreign_module(model: Generator) -> str | None:
    """Describe the first user's module that a pass runs, if any. A graph would run its Python only at the capture."""
    for module in model.modules():
        is_known = type(module).__module__.startswith(("specforce.", "torch.nn.modules."))
        is_safe = is_plain(module) if isinstance(module, nn.Linear) else is_known and not has_hooks(module)
        if not is_safe:
            return f"a hooked, swapped or quantised {type(module).__name__}"
    return None
