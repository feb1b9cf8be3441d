"""A clip's speed on a GPU that is not there, from the operator calls of a dry run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from .end_to_end import clip_figures
from .profiler import h100
from .profiler.dry_run import generator_calls
from .profiler.tracing import Call
from .profiler.work import Attention, Gemm
from .roofline import GPUS, Peaks
from .runs import Run

Price = Callable[[Sequence[Call]], float]  # returns the ms of some calls


class Projection:
    """The calls of a run on a meta model, at a GPU's stated peaks. `ranks` GPUs share them at no cost."""

    def __init__(self, run: Run, peaks: Peaks, ranks: int = 1) -> None:
        self.run = run
        self.peaks = peaks
        self.ranks = ranks
        self.chunks = generator_calls(run)
        self.limit = self._priced(self._bound_ms)

    @cached_property
    def expected(self) -> Run | None:
        """The run with the times to expect of an H100; None for any other GPU."""
        return self._priced(h100.total_ms) if self.peaks == GPUS["h100"] else None

    def figures(self, dense: "Projection") -> dict[str, Any]:
        """Return what a measured run reports, at the roofline, with the expected FPS and a chunk's work."""
        expected_fps = self.expected and self.expected.speeds()["fps"]
        return self.limit.figures(dense.limit) | {"expected_fps": expected_fps, "chunk": self._chunk_work()}

    def decoded(self, first: list[Call], later: list[Call]) -> dict[str, Any]:
        """Return the end-to-end figures, given the decoder's calls for a video's first chunk and for a later one."""

        def figures(run: Run, price: Price) -> dict[str, Any]:
            first_seconds = price(first) / 1e3
            later_seconds = price(later) / 1e3
            decoding = first_seconds + (len(self.chunks) - 1) * later_seconds
            stages = {"generating": sum(run.seconds), "decoding": decoding}
            return clip_figures(run, [sum(stages.values())], [run.seconds[0] + first_seconds], stages, later_seconds)

        expected_fps = self.expected and figures(self.expected, h100.total_ms)["fps"]
        return figures(self.limit, self._bound_ms) | {"expected_fps": expected_fps}

    def _bound_ms(self, calls: Sequence[Call]) -> float:
        return sum(self.peaks.bound_ms(call.work) for call in calls) / self.ranks

    def _priced(self, price: Price) -> Run:
        """Return the run as if it had been timed once."""

        def step_seconds(calls: list[Call]) -> dict[str, list[float]]:
            by_step = defaultdict(list)
            for call in calls:
                by_step[call.step].append(call)
            return {step: [price(own) / 1e3] for step, own in by_step.items() if step}

        priced = replace(self.run)
        priced.repeats = [[price(calls) / 1e3 for calls in self.chunks]]
        priced.steps = [[step_seconds(calls) for calls in self.chunks]]
        return priced

    def _chunk_work(self) -> dict[str, float]:
        """Return a mean chunk's work and roofline times, on a full window if the clip reaches one."""
        *_, span = self.run.spans.values()
        chunks = self.chunks[span]
        calls = [call for chunk in chunks for call in chunk]
        attention = [x for x in calls if isinstance(x.work.shape, Attention) and x.work.name != "cross_attention"]
        linear = [call for call in calls if isinstance(call.work.shape, Gemm)]
        totals = {
            "tflop": sum(call.work.flops for call in calls) / 1e12,
            "gb": sum(call.work.bytes for call in calls) / 1e9,
            "attention_ms": self._bound_ms(attention),
            "linear_layers_ms": self._bound_ms(linear),
            "other_ms": self._bound_ms(calls) - self._bound_ms(attention + linear),
            "ms": self._bound_ms(calls),
        }
        return {name: total / len(chunks) for name, total in totals.items()}
