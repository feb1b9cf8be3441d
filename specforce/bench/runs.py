"""Whole rollouts, timed chunk by chunk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..engine.arguments import check_request
from ..engine.generator import traits_of
from ..engine.request import Request
from ..engine.window import Window
from ..generation import Stream, start_stream
from ..method import Method
from ..models.benchmark import PROMPT_ROWS
from ..models.families import family_of
from ..models.shared import precision_of
from ..refresh.kv_refresh import KVRefresh
from ..speculative import SpeculativeForcing
from ..verifiers import FixedDepths
from ..warmup import warm_up_for
from . import timing
from .cases import relative_error
from .figures import Times
from .flops import STEPS
from .workload import ReplayedDepths

# Between two routes to the same latents. Rounding in half precision adds up over layers, steps and chunks.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A value near a tie of 8-bit rounding falls either way, by a whole step of the format, and later layers add to that.
EIGHT_BIT_TOLERANCE = 1e-1
BARE = {"backend": "torch", "attention": "auto", "graphs": False, "merge": False}


class _Replaying(SpeculativeForcing):
    @property
    def has_fixed_passes(self) -> bool:
        return True


@dataclass(frozen=True)
class Setup:
    model: Any
    batch: int
    frames: int
    size: tuple[int, int]
    window: Window
    engine: dict[str, Any] = field(default_factory=dict)  # the keywords of `stream` that say how to run
    refresh: KVRefresh | None = None  # for the runs that replay depths

    def running(self, **engine: Any) -> "Setup":
        return replace(self, engine=self.engine | engine)

    @property
    def grid(self) -> tuple[int, int]:
        patch = traits_of(self.model).patch
        return self.size[0] // patch, self.size[1] // patch

    @property
    def chunks(self) -> int:
        return self.frames // self.window.chunk

    @cached_property
    def conditioning(self) -> Any:
        return family_of(self.model).random_scene(self.model, self.frames, self.size, self.window.chunk)

    def prompt(self) -> Tensor:
        shape = self.batch, min(PROMPT_ROWS, self.model.config.text_len), self.model.config.text_dim
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.model.device)

    def request(self) -> Request:
        video: dict[str, Any] = {"frames": self.frames, "size": self.size, "window": self.window}
        return check_request(self.model, self.prompt(), conditioning=self.conditioning, **video, **self.engine)

    def replaying(self, depths: Tensor) -> "Run":
        return Run(self, _Replaying(ReplayedDepths(depths), self.refresh))

    def check(self, name: str, errors: list[float]) -> dict[str, Any]:
        has_8_bits = precision_of(self.model) == "fp8" or self.engine.get("attention") == "int8"
        tolerance = EIGHT_BIT_TOLERANCE if has_8_bits else TOLERANCES[self.model.dtype]
        error = float(torch.tensor(errors).max())  # unlike Python's max, it keeps a NaN
        return {"name": name, "error": error, "ok": error <= tolerance}


@dataclass
class Run:
    """One configuration, and what its repeats measured."""

    setup: Setup
    method: Method = SpeculativeForcing(None)  # noqa: RUF009 (it is frozen)
    name: str | None = None  # of a method that the user chose
    plain: Callable[..., Any] | None = None  # then the family's plain sampler runs, with this around its blocks
    repeats: list[list[float]] = field(default_factory=list)
    steps: list[list[dict[str, list[float]]]] = field(default_factory=list)
    latents: list[Tensor] = field(default_factory=list)  # of the last repeat, by chunk
    depths: list[Tensor] = field(default_factory=list)

    def warm_up(self) -> None:
        warm_up_for(self.setup.model, self.setup.request(), self.method, tune=True)

    def chunks(self) -> Stream[Tensor]:
        return start_stream(self.setup.model, self.setup.request(), self.method)

    def start(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each chunk's latents and depths."""
        setup = self.setup
        if self.plain is None:
            return ((chunk.latents, chunk.depths) for chunk in self.chunks())
        sampler = family_of(setup.model).benchmark.plain_chunks
        assert sampler is not None
        video = setup.frames, setup.size, setup.window, setup.conditioning
        depths = torch.full((setup.batch, setup.window.chunk, *setup.grid), STEPS)
        return ((latents, depths) for latents in sampler(setup.model, setup.prompt(), *video, self.plain))

    @property
    def times(self) -> Times:
        return Times(self.setup.window, torch.cat(self.depths, 1), self.repeats, self.steps)

    @property
    def label(self) -> str:
        return self.name or f"{self.times.mean_steps:.2f} steps"

    def reference(self) -> "Run":
        """The same on the unmerged torch backend. A verifier's choices are replayed, as rounding can change them."""
        method = self.method
        if isinstance(method, SpeculativeForcing) and method.verifier is not None:
            method = replace(method, verifier=FixedDepths(self.times.depths))
        reference = Run(self.setup.running(**BARE, group=None), method)
        time_runs([reference])
        return reference

    def error(self, other: "Run") -> float:
        """Of a method that the user chose, only until it first decides otherwise on the two routes."""
        agree = [torch.equal(*pair) or not self.name for pair in zip(self.depths, other.depths, strict=True)]
        count = max([*agree, False].index(False), 1)
        return relative_error(torch.cat(self.latents[:count], 2), torch.cat(other.latents[:count], 2).double())


def time_runs(runs: list[Run]) -> None:
    """One more repeat of each, in turns, so that a machine's drift falls on all alike.

    A CPU drifts within seconds, so there a turn is a chunk. On a GPU it is a clip, and runs share a warm workspace.
    """
    device = runs[0].setup.model.device
    for group in [runs] if device.type == "cpu" else [[run] for run in runs]:
        streams = [run.start() for run in group]
        for run in group:
            run.repeats.append([])
            run.steps.append([])
            run.latents, run.depths = [], []
        for _ in range(group[0].setup.chunks):
            for run, chunks in zip(group, streams, strict=True):
                with timing.timed_steps(device) as steps:
                    seconds, (latents, depths) = timing.timed(device, next, chunks)
                run.steps[-1].append(steps)
                run.repeats[-1].append(seconds)
                run.latents.append(latents.cpu())
                run.depths.append(depths.cpu())
        for chunks in streams:
            next(chunks, None)  # ends it, so that its workspace is free for the next
