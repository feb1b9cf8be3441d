"""Running one video under every method spec, beside the dense sampler and two baselines of equal cost."""

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..jobs.job import Job, file_stem
from ..jobs.runner import JobRunner
from ..ops.testing.timing import timed
from ..pipeline.comparing import side_by_side
from ..pipeline.decoding import decoded
from ..pipeline.method_spec import MethodSpec
from ..pipeline.writing import video_writer
from ..sampling.generate import Result, collect
from ..sampling.oracle import DenseOracle
from ..sampling.sampler import Method
from ..sampling.speculative import SpeculativeForcing
from ..utils.files import replacing
from ..verifiers import FixedDepths
from .metrics import DENSE, Fidelity, Quality, SameHistory, at_random, drift, later_steps, rollout_figures, shuffled

Figures = dict[str, dict[str, Any]]  # by the report row's label, then by the figure's name


class Row(NamedTuple):
    """One row of the evaluation's report: a method under its label."""

    label: str
    spec: MethodSpec
    method: Method
    # The labels of its baselines of equal cost: uniform steps and random depths.
    baselines: tuple[str, str] | None = None
    level: float | None = None  # the mean steps that it was calibrated to

    @property
    def is_oracle(self) -> bool:
        """Whether the method reads the final draft. If so it runs every step, whatever depths it reports."""
        return isinstance(self.method, DenseOracle)

    @property
    def leaves_stale_keys(self) -> bool:
        has_verifier = isinstance(self.method, SpeculativeForcing) and self.method.verifier is not None
        return has_verifier and not (self.is_oracle or self.spec.is_chunk_wise)


def even_depths(result: Result, seed: int) -> Tensor:
    """Return one depth per chunk, alternating between the two nearest to the result's mean, for equal average cost."""
    depths = result.depths[:, result.prefix_frames :].clone()
    first = 0 if result.prefix_frames else result.chunk
    chunks = (depths.shape[1] - first) // result.chunk
    offset = random.Random(seed).random()
    totals = (later_steps(result) * torch.arange(chunks + 1, dtype=torch.float64) + offset).floor().long()
    depths[:, first:] = totals.diff().repeat_interleave(result.chunk).view(-1, 1, 1).to(depths.device)
    return depths


@dataclass
class Comparison:
    """Runs a job under every row's method, measures the results, and writes the videos."""

    runner: JobRunner
    rows: list[Row]
    fidelities: Mapping[str, Fidelity]
    qualities: Mapping[str, Quality]
    folder: Path
    suffix: str | None  # the suffix of the videos to write, if any
    paired: set[str]  # the names of the jobs that also get side-by-side videos
    names: Mapping[str, str]  # the files' names, by job key

    def __call__(self, job: Job) -> Figures:
        """Return each row's figures, from free rollouts and then from chunks on the dense rollout's history."""
        methods: dict[str, Method] = {DENSE: SpeculativeForcing(None)}
        self._pay_first_costs(job, methods[DENSE])
        dense, times = self._timed_rollout(self.runner.exact, job, methods[DENSE], clean_pass=True)
        figures = {DENSE: self._judge(job, DENSE, dense, dense) | times}
        shuffled_rows = {}

        def add_rollout(label: str, method: Method, clean_pass: bool) -> Result:
            result, times = self._timed_rollout(self.runner, job, method, clean_pass)
            figures[label] = self._judge(job, label, result, dense) | times
            return result

        for row in self.rows:
            methods[row.label] = row.method
            result = add_rollout(row.label, row.method, row.spec.clean_pass)
            if row.baselines:
                uniform_label, random_label = row.baselines
                methods[uniform_label] = SpeculativeForcing(FixedDepths(even_depths(result, job.seed)))
                add_rollout(uniform_label, methods[uniform_label], row.spec.clean_pass)
                random_depths = shuffled(result.depths[:, result.prefix_frames :], result.chunk, job.seed)
                random_method = at_random(row.method, random_depths, self.runner.pipe.schedule)
                add_rollout(random_label, random_method, row.spec.clean_pass)
                shuffled_rows[random_label] = row.label

        split = [row.label for row in self.rows if row.leaves_stale_keys]
        probe = SameHistory(methods, shuffled_rows, job.seed, split).on(self.runner, job)
        for label in figures:
            figures[label] |= probe.figures(label)
        for row in self.rows:
            if row.baselines:  # uniform steps at exactly the row's cost, which whole chunks cannot have
                figures[row.baselines[0]] |= dict.fromkeys(
                    ("error", "uniform_error"), figures[row.label]["uniform_error"]
                )
        return figures

    def _pay_first_costs(self, job: Job, method: Method) -> None:
        """Pay the first-call costs, which would otherwise count against the dense row because it runs first."""
        for request in (self.runner.exact.request(job), self.runner.request(job)):
            if request.conditioning is not None and request.frames:
                request.conditioning.inputs(request.frames - 1, request.frames)
        pipe = self.runner.pipe
        first = list(itertools.islice(self.runner.exact.chunks(job, method), 1))
        list(decoded((chunk for chunk in first), pipe.codec, pipe.model.device))

    def _timed_rollout(
        self, runner: JobRunner, job: Job, method: Method, clean_pass: bool
    ) -> tuple[Result, dict[str, float]]:
        """Return the decoded video, and the seconds that the generator and the decoder took."""
        pipe = runner.pipe
        device = pipe.model.device
        seconds, chunks = timed(device, list, runner.chunks(job, method, clean_pass))
        with_frames = decoded((chunk for chunk in chunks), pipe.codec, device)
        decoding, result = timed(device, collect, with_frames, runner.request(job))
        return result, {"seconds": seconds, "decoding_seconds": decoding}

    def _judge(self, job: Job, label: str, result: Result, dense: Result) -> dict[str, Any]:
        assert result.frames is not None and dense.frames is not None
        units = self.runner.pipe.preset.units
        frames = result.frames[0]
        reference = dense.frames[0]
        figures: dict[str, Any] = {
            "steps": later_steps(result),
            "full_passes": result.full_passes,
            "cheap_passes": result.cheap_passes,
            "video_frames": len(frames) - units.video_frames(result.prefix_frames),
        }
        first = units.video_frames(result.prefix_frames or result.chunk)  # earlier frames equal the dense ones
        figures |= rollout_figures(result, frames, units.video_frames)
        for name, fidelity in self.fidelities.items():
            # Four frames at a time, to bound GPU memory.
            pairs = zip(frames[first:].split(4), reference[first:].split(4), strict=True)
            figures[name] = float(
                torch.cat([fidelity(*torch.stack(x).to(result.latents.device)) for x in pairs]).mean()
            )
        for name in self.qualities:
            values = self._frame_qualities(name, job, frames, result)
            figures[name] = float(values[first:].mean())
            figures[f"{name} drift"] = drift(values, units.fps)

        if self.suffix:
            self._write("videos", label, job, frames)
            if job.name in self.paired and label != DENSE:
                panels = side_by_side({DENSE: reference, label: frames}, result.depths[0])
                self._write("side-by-side", label, job, panels)
        return figures

    def _frame_qualities(self, name: str, job: Job, frames: Tensor, result: Result) -> Tensor:
        """Return a quality value for each frame. Each chunk is judged against the prompt that was in effect."""
        units = self.runner.pipe.preset.units
        parts = []
        layout = self.runner.request(job).layout
        for start in layout.chunk_starts(result.depths.shape[1]):
            chunk_frames = frames[units.video_frames(start) : units.video_frames(layout.chunk_frames(start).stop)]
            part = self.qualities[name](chunk_frames, job.text_at(start))
            parts.append(torch.as_tensor(part).double().cpu().flatten())
        values = torch.cat(parts)
        if len(values) != len(frames) or not values.isfinite().all():
            rule = f"{name} must give a finite value for each of {len(frames)} frames"
            raise ValueError(f"{rule}; got {len(values)} values")
        return values

    def _write(self, kind: str, label: str, job: Job, frames: Tensor) -> None:
        folder = self.folder / kind / file_stem(label.replace(":", " "), 100)
        folder.mkdir(parents=True, exist_ok=True)
        fps = self.runner.pipe.preset.units.fps
        with replacing(folder / f"{self.names[job.key]}{self.suffix}") as path, video_writer(path, fps) as write:
            write(frames)


def uniform_label(steps: int) -> str:
    return f"best uniform {steps}"
