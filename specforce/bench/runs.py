"""A clip under one configuration: its times, measured or projected from a card's stated rates, and their figures."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine import Request
from ..generation import Stream, start_stream
from ..method import Method
from ..models.family import PROMPT_ROWS
from ..models.shared import precision_of
from ..pipeline import Pipeline
from ..refresh import KVRefresh
from ..speculative import SpeculativeForcing
from ..verifiers import FixedDepths
from ..warmup import warm_up_for
from . import flops, timing
from .cases import relative_error
from .flops import PassWork, chunk_passes
from .workload import ReplayedDepths

# Between two routes to the same latents. Rounding in half precision adds up over layers, steps and chunks.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A value near a tie of 8-bit rounding falls either way, by a whole step of the format, and later layers add to that.
EIGHT_BIT_TOLERANCE = 1e-1
BARE = {"backend": "torch", "attention": "auto", "graphs": False, "merge": False}


class _Replaying(SpeculativeForcing):
    has_fixed_passes = True


@dataclass(eq=False)
class Run:
    pipe: Pipeline
    depths: Tensor  # [B, F, H/2, W/2]: the clip's shape, and once it has run the steps that its tokens took
    engine: dict[str, Any] = field(default_factory=dict)  # the keywords of `stream` that say how to run
    method: Method = SpeculativeForcing(None)  # noqa: RUF009 (it is frozen)
    name: str | None = None  # of a method that the user chose
    plain: Callable[..., Any] | None = None  # then the family's plain sampler runs, with this around its blocks

    def __post_init__(self) -> None:
        self.model = self.pipe.model
        self.window = self.pipe.window
        self.context = self.engine.get("context", ())
        self.batch, self.frames, *grid = self.depths.shape
        self.size = tuple(self.pipe.preset.patch * side for side in grid)
        self.repeats: list[list[float]] = []  # seconds, by repeat and chunk
        self.steps: list[list[dict[str, list[float]]]] = []  # those of each named range, by repeat and chunk
        self.latents: list[Tensor] = []  # of the last repeat, by chunk

    def on(self, **engine: Any) -> "Run":
        return replace(self, engine=self.engine | engine)

    def replaying(self, depths: Tensor, refresh: KVRefresh | None = None, repeats: bool = False) -> "Run":
        return replace(self, depths=depths, method=_Replaying(ReplayedDepths(depths, repeats), refresh))

    @cached_property
    def conditioning(self) -> Any:
        return self.pipe.family.random_scene(self.model, self.frames, self.size, self.window.chunk)  # type: ignore[arg-type]

    def prompt(self) -> Tensor:
        shape = self.batch, min(PROMPT_ROWS, self.model.config.text_len), self.model.config.text_dim
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.model.device)

    def request(self, **scene: Any) -> Request:
        options = {"frames": self.frames, "size": self.size, "verifier": None, **self.engine}
        return self.pipe.request(self.prompt(), None, **options, **(scene or {"conditioning": self.conditioning}))[0]

    def warm_up(self) -> None:
        warm_up_for(self.model, self.request(), self.method, tune=True)

    def chunks(self) -> Stream[Tensor]:
        return start_stream(self.model, self.request(), self.method)

    def start(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each chunk's latents and depths."""
        if self.plain is None:
            return ((chunk.latents, chunk.depths) for chunk in self.chunks())
        sampler: Any = self.pipe.family.benchmark.plain_chunks
        latents = sampler(self.model, self.prompt(), self.frames, self.size, self.window, self.conditioning, self.plain)
        return zip(latents, self.depths.split(self.window.chunk, 1), strict=True)

    @cached_property
    def reference(self) -> "Run":
        """The same on the unmerged torch backend. Rounding can change a choice, so depths that tell it are replayed."""
        reference = self.on(**BARE, group=None)
        if isinstance(self.method, SpeculativeForcing) and self.method.verifier and not self.method.verifier.rejoins:
            reference.method = replace(self.method, verifier=FixedDepths(self.depths))
        time_runs([reference])
        return reference

    def error(self, other: "Run") -> float:
        """Of a method that the user chose, only until it first decides otherwise on the two routes."""
        pairs = zip(*(run.depths.split(self.window.chunk, 1) for run in (self, other)), strict=False)
        count = max([*(torch.equal(*pair) or not self.name for pair in pairs), False].index(False), 1)
        return relative_error(torch.cat(self.latents[:count], 2), torch.cat(other.latents[:count], 2).double())

    def check(self, name: str, errors: list[float]) -> dict[str, Any]:
        has_8_bits = precision_of(self.model) == "fp8" or self.engine.get("attention") == "int8"
        tolerance = EIGHT_BIT_TOLERANCE if has_8_bits else TOLERANCES[self.model.dtype]
        error = float(torch.tensor(errors).max())  # unlike Python's max, it keeps a NaN
        return {"name": name, "error": error, "ok": error <= tolerance}

    @property
    def seconds(self) -> list[float]:
        """Each chunk's median."""
        return [statistics.median(times) for times in zip(*self.repeats, strict=True)]

    @property
    def spans(self) -> dict[str, slice]:
        """The whole clip and, if it has any, the chunks whose steps and clean pass all see a full window."""
        first = -(-(self.window.size or self.frames) // self.window.chunk)
        is_filled = first < self.frames // self.window.chunk
        return {"whole_clip": slice(None)} | ({"full_window": slice(first, None)} if is_filled else {})

    def by_span(self, figure: Callable[[slice], Any]) -> dict[str, Any]:
        return {"whole_clip": None, "full_window": None} | {name: figure(span) for name, span in self.spans.items()}

    def fps(self, seconds: Sequence[float], span: slice) -> float:
        ends = [self.pipe.preset.units.video_frames(end) for end in range(0, self.frames + 1, self.window.chunk)]
        return self.batch * sum([end - start for start, end in itertools.pairwise(ends)][span]) / sum(seconds[span])

    def in_range(self, name: str) -> list[float]:
        *_, span = self.spans.values()
        return [took for repeat in self.steps for chunk in repeat[span] for took in chunk.get(name, [])]

    def speeds(self) -> dict[str, Any]:
        median, p99 = timing.quantiles_ms(self.repeats)
        return {
            "method": self.name,
            "mean_steps": float(self.depths.double().mean()),
            "repeats": len(self.repeats),
            "fps": self.by_span(lambda span: self.fps(self.seconds, span)),
            "fps_error": self.by_span(lambda span: timing.standard_error([self.fps(x, span) for x in self.repeats])),
            "chunk_ms": {"median": median, "p99": p99, "first": 1e3 * self.seconds[0]},
        }

    def figures(self, dense: "Run", **baselines: "Run") -> dict[str, Any]:
        """Its speeds, its gains over our four steps, and theirs over each baseline."""
        config = self.model.config
        dense_flops, own_flops = (
            flops.chunk_flops(config, self.window, run.depths, self.context) for run in (dense, self)
        )

        def gains(span: slice) -> dict[str, float]:
            speed_up = sum(dense.seconds[span]) / sum(self.seconds[span])
            ideal = sum(dense_flops[span]) / sum(own_flops[span])
            return {
                **{name: sum(other.seconds[span]) / sum(dense.seconds[span]) for name, other in baselines.items()},
                "speculation_gain": speed_up,
                "ideal": ideal,
                "realised_over_ideal": speed_up / ideal,
                "tflops": sum(own_flops[span]) / sum(self.seconds[span]) / 1e12,
            }

        *_, span = self.spans.values()
        total = sum(sum(seconds[span]) for seconds in self.repeats)
        shares = {f"step {n}": sum(self.in_range(f"step {n}")) / total for n in range(1, flops.STEPS + 1)}
        return self.speeds() | {
            "ideal_long_video": flops.ideal_long_video(config, self.window, self.depths, self.context),
            "step_shares": shares | {"other": round(max(1 - sum(shares.values()), 0.0), 9)},
            **self.by_span(gains),
        }

    def refresh_figures(self, rank: int, dense: "Run") -> dict[str, Any]:
        """A step's refresh beside a full pass: at most so many FLOPs, and the time beside the second of four steps."""
        config = self.model.config
        last = self.frames - self.window.chunk
        full_pass = flops.ChunkWork(config, self.window, self.depths[0, 0].numel(), last, self.context).step(rows=1)
        figures = {"rank": rank, "flops_of_a_pass": flops.refresh_flops(config, 1, 1, rank) / full_pass.flops}
        if seconds := self.in_range("refresh"):
            mean = statistics.fmean(seconds)
            figures |= {"ms": 1e3 * mean, "time_of_a_pass": mean / statistics.fmean(dense.in_range("step 2"))}
        return figures


def time_runs(runs: list[Run]) -> None:
    """One more repeat of each, in turns, so that a machine's drift falls on all alike.

    A CPU drifts within seconds, so there a turn is a chunk. On a GPU it is a clip, and runs share a warm workspace.
    """

    def timed_chunks(run: Run) -> Iterator[tuple[Any, ...]]:
        chunks = run.start()
        for _ in range(run.frames // run.window.chunk):
            with timing.timed_steps(run.model.device) as steps:
                seconds, (latents, depths) = timing.timed(run.model.device, next, chunks)
            yield seconds, steps, latents.cpu(), depths.cpu()
        next(chunks, None)  # ends it, so that its workspace is free for the next

    for group in [runs] if runs[0].model.device.type == "cpu" else [[run] for run in runs]:
        turns = list(zip(*map(timed_chunks, group), strict=True))
        for number, run in enumerate(group):
            seconds, steps, run.latents, depths = map(list, zip(*(turn[number] for turn in turns), strict=True))
            run.repeats.append(seconds)
            run.steps.append(steps)
            run.depths = torch.cat(depths, 1)


class Card(NamedTuple):
    """Dense rates. docs/benchmarking.md gives their sources."""

    name: str  # as torch reports it
    tflops: float  # bfloat16 and float16
    eight_bit_tflops: float | None  # FP8; None if it has no such tensor cores
    terabytes_a_second: float


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 989, 1979, 3.35),
    "h200": Card("NVIDIA H200", 989, 1979, 4.8),
    "b200": Card("NVIDIA B200", 2250, 4500, 8.0),
    "a100": Card("NVIDIA A100-SXM4-80GB", 312, None, 2.039),
}
DEFAULT_CARD = "h100"


class Roofline(NamedTuple):
    card: Card
    is_fp8: bool
    is_int8: bool
    ranks: int = 1  # cards, which share the work at no cost

    def projected(self, run: Run) -> tuple[Run, dict[str, float]]:
        """The run as if it had been timed once; and a chunk's work and times in the last span that it has."""
        config = run.model.config
        passes = chunk_passes(config, run.window, run.depths, run.context)
        chunks = [[self._cost(config, work) for work in chunk] for chunk in passes]
        limit = replace(run)
        limit.steps = [[{f"step {n}": [cost["ms"] / 1e3] for n, cost in enumerate(chunk, 1)} for chunk in chunks]]
        limit.repeats = [[sum(cost["ms"] for cost in chunk) / 1e3 for chunk in chunks]]
        *_, span = run.spans.values()
        total: Any = sum((cost for chunk in chunks[span] for cost in chunk), Counter())
        return limit, {name: figure / len(chunks[span]) for name, figure in total.items()}

    def _cost(self, config: Any, work: PassWork) -> Any:
        """Each part is bound by its arithmetic or by its memory, and parts do not overlap."""
        card = self.card
        dim = config.dim
        row = 2 * 20 * dim  # three residual norms move 12 widths, RoPE with the cache write 6, and the text norm 2
        if self.is_fp8:  # three more quantisations; the norms write bytes
            row += 3 * (getattr(config, "ffn_dim", 4 * dim) + 2 * dim) - 3 * dim
        if self.is_int8:
            row -= 2 * dim
        sizes = work.weights * (2 - self.is_fp8), work.cached * (2 - self.is_int8), work.layer_rows * row  # in bytes
        weights, cache, rows = (size / (1e9 * card.terabytes_a_second) for size in sizes)

        def arithmetic(flops: int, has_8_bits: bool) -> float:
            return flops / (1e9 * ((has_8_bits and card.eight_bit_tflops) or card.tflops))

        parts = {
            "attention_ms": max(arithmetic(work.attention_flops, self.is_int8), cache) / self.ranks,
            "linear_layers_ms": max(arithmetic(work.linear_flops, self.is_fp8), weights) / self.ranks,
            "other_ms": (arithmetic(work.other_flops, False) + rows) / self.ranks,
        }
        return Counter({"tflop": work.flops / 1e12, "gb": sum(sizes) / 1e9, **parts, "ms": sum(parts.values())})
