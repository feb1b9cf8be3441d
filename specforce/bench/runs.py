"""A clip under one configuration: its times, and the figures that follow from them."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..engine import Request
from ..models.family import PROMPT_ROWS
from ..models.precision import precision_of
from ..ops.testing import timing
from ..ops.testing.cases import relative_error
from ..pipeline import Pipeline
from ..pipeline.method_spec import MethodSpec
from ..sampling.generate import Stream, start_stream
from ..sampling.refresh import KVRefresh
from ..sampling.sampler import Method
from ..sampling.speculative import SpeculativeForcing
from ..sampling.warmup import warm_up_for
from ..utils.arithmetic import cdiv
from ..verifiers import FixedDepths
from . import flops
from .workload import ReplayedDepths, clip_depths

# The relative error allowed between two routes to the same latents. Rounding in half precision adds up over layers,
# steps and chunks.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A value near a tie of 8-bit rounding falls either way, by a whole step of the format, and later layers add to that.
EIGHT_BIT_TOLERANCE = 1e-1
BARE = {"backend": "torch", "attention": "auto", "graphs": False, "merge": False}


class _Replaying(SpeculativeForcing):
    has_fixed_passes = True


@dataclass(eq=False)
class Run:
    """A clip under one configuration, with the times of its repeats."""

    pipe: Pipeline
    depths: Tensor  # [B, F, H/2, W/2]: the clip's shape, and once it has run the steps that its tokens took
    engine: dict[str, Any] = field(default_factory=dict)  # the keywords of `stream` that say how to run
    method: Method = SpeculativeForcing(None)  # noqa: RUF009 (it is frozen)
    name: str | None = None  # the method spec's text, if the user chose the method
    # If set, the family's plain PyTorch sampler runs, with this wrapped around each block.
    plain: Callable[..., Any] | None = None
    embeddings: Tensor | None = None  # the prompt's embeddings; random by default

    def __post_init__(self) -> None:
        self.model = self.pipe.model
        self.window = self.pipe.window
        self.context = self.engine.get("context", ())
        self.batch, self.frames, *grid = self.depths.shape
        self.size = tuple(self.pipe.preset.patch * side for side in grid)
        self.repeats: list[list[float]] = []  # seconds, by repeat and chunk
        self.steps: list[list[dict[str, list[float]]]] = []  # the seconds of each named range, by repeat and chunk
        self.latents: list[Tensor] = []  # the last repeat's latents, by chunk

    def on(self, **engine: Any) -> "Run":
        return replace(self, engine=self.engine | engine)

    def following(self, spec: MethodSpec, other_weights: bool) -> "Run":
        """Return a run of the method that a spec names. With `other_weights`, its files may be another model's."""
        method = spec.method(self.pipe, other_weights)
        return replace(self.on(clean_pass=spec.clean_pass), method=method, name=spec.text())

    def replaying(self, depths: Tensor, refresh: KVRefresh | None = None, repeats: bool = False) -> "Run":
        """Return a run that commits at these depths. If it `repeats`, they serve every chunk after the first."""
        full_first_chunk = repeats or torch.equal(depths, clip_depths(self.pipe, depths))
        verifier = ReplayedDepths(depths, repeats, full_first_chunk)
        return replace(self, depths=depths, method=_Replaying(verifier, refresh))

    @cached_property
    def conditioning(self) -> Any:
        return self.pipe.family.random_scene(self.model, self.frames, self.size, self.window.chunk)  # type: ignore[arg-type]

    def prompt(self) -> Tensor:
        if self.embeddings is not None:
            return self.embeddings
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
        """Start the clip, and yield each chunk's latents and depths."""
        if self.plain is None:
            return ((chunk.latents, chunk.depths) for chunk in self.chunks())
        sampler: Any = self.pipe.family.benchmark.plain_chunks
        clip = self.prompt(), self.frames, self.size, self.window, self.conditioning
        latents = sampler(self.model, *clip, self.plain, self.pipe.schedule)
        return zip(latents, self.depths.split(self.window.chunk, 1), strict=True)

    @cached_property
    def reference(self) -> "Run":
        """This run, repeated on the unmerged torch backend.

        Rounding can change a commit, so depths are replayed where possible.
        """
        reference = self.on(**BARE, group=None)
        if isinstance(self.method, SpeculativeForcing) and self.method.verifier and not self.method.verifier.rejoins:
            reference.method = replace(self.method, verifier=FixedDepths(self.depths))
        time_runs([reference])
        return reference

    def error(self, other: "Run") -> float:
        """Return the latents' relative error.

        A user's method is compared only until the two runs' depths first differ.
        """
        pairs = zip(*(run.depths.split(self.window.chunk, 1) for run in (self, other)), strict=False)
        count = 0
        for own, others in pairs:
            if self.name and not torch.equal(own, others):
                break
            count += 1
        count = max(count, 1)
        return relative_error(torch.cat(self.latents[:count], 2), torch.cat(other.latents[:count], 2).double())

    def check(self, name: str, errors: list[float]) -> dict[str, Any]:
        has_8_bits = precision_of(self.model) == "fp8" or self.engine.get("attention") == "int8"
        tolerance = EIGHT_BIT_TOLERANCE if has_8_bits else TOLERANCES[self.model.dtype]
        error = float(torch.tensor(errors).max())  # unlike Python's max, it keeps a NaN
        return {"name": name, "error": error, "ok": error <= tolerance}

    @property
    def seconds(self) -> list[float]:
        """Each chunk's median seconds over the repeats."""
        return [statistics.median(times) for times in zip(*self.repeats, strict=True)]

    @property
    def spans(self) -> dict[str, slice]:
        """The whole clip and, if it has any, the chunks whose steps and clean pass all see a full window."""
        first = cdiv(self.window.size or self.frames, self.window.chunk)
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

    def identity(self) -> dict[str, Any]:
        """Return the entries that name this run in each of a report's tables."""
        return {
            "method": self.name,
            "mean_steps": flops.later_mean_steps(self.depths, self.window.chunk),
            "clip_mean_steps": float(self.depths.double().mean()),
        }

    def speeds(self) -> dict[str, Any]:
        median, p99 = timing.quantiles_ms(self.repeats)
        return {
            **self.identity(),
            "repeats": len(self.repeats),
            "fps": self.by_span(lambda span: self.fps(self.seconds, span)),
            "fps_error": self.by_span(lambda span: timing.standard_error([self.fps(x, span) for x in self.repeats])),
            "chunk_ms": {"median": median, "p99": p99, "first": 1e3 * self.seconds[0]},
        }

    def figures(self, dense: "Run", **baselines: "Run") -> dict[str, Any]:
        """Return the run's speeds, its gains over the dense run, and the dense run's gains over each baseline."""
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
        schedule = self.pipe.schedule
        shares = {f"step {n}": sum(self.in_range(f"step {n}")) / total for n in range(1, schedule.steps + 1)}
        long_video = flops.ideal_long_video(config, self.window, self.depths, len(schedule.timesteps), self.context)
        return self.speeds() | {
            "ideal_long_video": long_video,
            "step_shares": shares | {"other": round(max(1 - sum(shares.values()), 0.0), 9)},
            **self.by_span(gains),
        }

    def refresh_figures(self, rank: int, dense: "Run") -> dict[str, Any]:
        """Return one step's KV refresh relative to a full pass: its most FLOPs, and its time against a dense second
        step.
        """
        config = self.model.config
        last = self.frames - self.window.chunk
        full_pass = flops.ChunkWork(config, self.window, self.depths[0, 0].numel(), last, self.context).step(rows=1)
        figures = {"rank": rank, "flops_of_a_pass": flops.refresh_flops(config, 1, 1, rank) / full_pass.flops}
        if seconds := self.in_range("refresh"):
            mean = statistics.fmean(seconds)
            figures |= {"ms": 1e3 * mean, "time_of_a_pass": mean / statistics.fmean(dense.in_range("step 2"))}
        return figures


def time_runs(runs: list[Run]) -> None:
    """Time one more repeat of each run, in turns, so that a machine's drift affects all alike.

    A CPU drifts within seconds, so there a turn is a chunk. On a GPU it is a clip, and runs share a warm workspace.
    """

    def timed_chunks(run: Run) -> Iterator[tuple[Any, ...]]:
        chunks = run.start()
        for _ in range(run.frames // run.window.chunk):
            with timing.timed_steps(run.model.device) as steps:
                seconds, (latents, depths) = timing.timed(run.model.device, next, chunks)
            yield seconds, steps, latents.cpu(), depths.cpu()
        next(chunks, None)  # finish the stream, to free its workspace for the next run

    take_turns = runs[0].model.device.type == "cpu"
    groups = [runs] if take_turns else [[run] for run in runs]
    for group in groups:
        turns = list(zip(*map(timed_chunks, group), strict=True))
        for number, run in enumerate(group):
            seconds, steps, run.latents, depths = map(list, zip(*(turn[number] for turn in turns), strict=True))
            run.repeats.append(seconds)
            run.steps.append(steps)
            run.depths = torch.cat(depths, 1)
