"""Rendering one job into one file, which is written while it is generated."""

import itertools
import time
import uuid
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..engine import Request
from ..models.wan.decoder import WanDecoder
from ..pipeline.comparing import LABEL, enlargement, side_by_side
from ..pipeline.decoding import DecodingTime, decoded
from ..pipeline.method_spec import MethodSpec
from ..pipeline.mp4 import Write
from ..pipeline.writing import check_video_output, video_writer
from ..sampling.generate import Stream, collect
from ..sampling.rollout import Chunk
from ..sampling.speculative import SpeculativeForcing
from ..utils.arithmetic import cdiv
from ..utils.files import write_tensors
from ..utils.memory import check_fits
from ..utils.progress import tracked
from .job import Job
from .runner import FEWER_FRAMES, JobRunner

LATENTS = {"format": "specforce-latents", "version": 1}
COUNTS_DECODING = {"end_to_end_fps": True, "dense_end_to_end_fps": True, "fps": False, "dense_fps": False}
STEM_CHARACTERS = 50  # of the output's name, so that the longer name of a partial file is still valid
EVERY_STEP = SpeculativeForcing(None)
Turns = Iterable[tuple[Chunk, ...]]  # the method's chunk and, in a comparison, the dense sampler's


class Tally:
    """Sums the generator's time and depths. Each chunk ends with a device read, so the host's clock is accurate."""

    def __init__(self, steps: int) -> None:
        self.seconds = 0.0
        self.cheap_passes = 0.0
        self.full_passes = 0.0
        # Tokens by depth, for the first chunk and for the later ones.
        self.counts = torch.zeros(2, steps + 1, dtype=torch.int64)

    def watch(self, chunks: Stream[Any], prefix_frames: int) -> Generator[Chunk, None, None]:
        with closing(chunks):
            began = time.perf_counter()
            for chunk in chunks:
                depths = chunk.depths.cpu()
                self.seconds += time.perf_counter() - began
                if chunk.start >= prefix_frames:
                    self.counts[min(chunk.start, 1)] += depths.flatten().bincount(minlength=self.counts.shape[1])
                    self.full_passes += float(depths.double().mean())
                    self.cheap_passes += chunk.cheap_passes
                yield chunk
                began = time.perf_counter()

    def figures(self) -> dict[str, Any]:
        def mean(counts: torch.Tensor) -> float | None:
            return int(counts @ torch.arange(len(counts))) / int(counts.sum()) if counts.any() else None

        return {
            "mean_steps": mean(self.counts.sum(0)),
            "later_mean_steps": mean(self.counts[1]),
            "depth_shares": (self.counts.sum(0)[1:] / self.counts.sum()).tolist(),
            "full_passes": self.full_passes,
            "cheap_passes": self.cheap_passes,
            "seconds": self.seconds,
        }


class Renderer:
    """Renders jobs into files under one method spec.

    With `compares`, the dense sampler runs in turns with the method, and both are shown beside the depth map.
    """

    def __init__(self, runner: JobRunner, spec: MethodSpec, compares: bool, writes: bool) -> None:
        self.runner = runner
        self.pipe = runner.pipe
        self.spec = spec
        self.method = runner.method(spec)
        self.compares = compares
        self.writes = writes  # if False, this rank only takes part in the passes
        self._has_told = False

    def render(self, job: Job, output: Path) -> dict[str, Any]:
        """Generate the job into `output`, and return its figures: steps, seconds and FPS."""
        pipe = self.pipe
        request = self.runner.request(job)
        as_latents = output.suffix.lower() == ".safetensors"
        self._check_fits(request, output, as_latents)
        decodes = self.writes and not as_latents
        codec = pipe.codec if decodes else None
        if not self.runner.is_warm:
            self._warm_up(job, decodes)

        tally, dense = (Tally(pipe.schedule.steps) for _ in range(2))
        decoding = DecodingTime()
        streams = [tally.watch(self.runner.chunks(job, self.method, self.spec.clean_pass), request.prefix_frames)]
        if self.compares:
            streams.append(dense.watch(self.runner.exact.chunks(job, EVERY_STEP), request.prefix_frames))
        if codec is not None:
            clocks = zip(streams, (decoding, DecodingTime()), strict=False)
            streams = [decoded(chunks, codec, pipe.model.device, spent) for chunks, spent in clocks]
        total_chunks = request.frames and cdiv(request.frames, pipe.window.chunk)
        began = time.perf_counter()
        turns = tracked(zip(*streams, strict=True), total_chunks, "generating", "chunk")
        if decodes:
            with self._watching_the_pace(decoding, tally):
                self._write_video(turns, output)
        elif self.writes:
            self._write_latents(turns, job, output)
        else:
            for _ in turns:
                pass

        units = pipe.preset.units
        batch = request.layout.batch
        frames = batch * (units.video_frames(request.frames or 0) - units.video_frames(request.prefix_frames))
        figures = {"output": str(output), "videos": batch, **tally.figures(), "fps": frames / tally.seconds}
        if self.compares:
            figures |= {"dense_fps": frames / dense.seconds, "speed_up": dense.seconds / tally.seconds}
        if decodes:
            seconds = tally.seconds + decoding.seconds if self.compares else time.perf_counter() - began
            figures |= {"decoding_seconds": decoding.seconds, "end_to_end_fps": frames / seconds}
        if decodes and self.compares:
            figures["dense_end_to_end_fps"] = frames / (dense.seconds + decoding.seconds)
        return figures

    def _check_fits(self, request: Request, output: Path, as_latents: bool) -> None:
        layout = request.layout
        units = self.pipe.preset.units
        if as_latents:
            numbers = layout.batch * request.channels * (request.frames or 0) * layout.size[0] * layout.size[1]
            size = 3 * 4 * numbers  # float32, and saving makes copies
            check_fits(size, torch.device("cpu"), f"saving {request.frames} latent frames", FEWER_FRAMES)
            return
        if layout.batch > 1:
            raise ValueError(f"a video file holds one video; got {layout.batch} embeddings. Save them as .safetensors")
        height, width = (units.pixels * side for side in layout.size)
        if self.compares:
            scale = enlargement(height)
            height = scale * height + LABEL
            width = 3 * scale * width
        frames = units.video_frames(request.frames) if request.frames else torch.inf
        check_video_output(output.suffix, frames * height * width)

    def _warm_up(self, job: Job, decodes: bool) -> None:
        """Pay the first-call costs now. They would count against one side of a comparison, or against a GPU's FPS."""
        runner = self.runner
        device = self.pipe.model.device
        runner.warm_up(job, self.method, self.spec.clean_pass)
        if not (self.compares or device.type == "cuda"):
            return
        with closing(runner.chunks(job, self.method, self.spec.clean_pass)) as stream:
            first = [next(stream)]
            if self.compares:  # while the method's stream is open, the dense one gets its own cache and graphs
                runner.exact.warm_up(job, EVERY_STEP)
            first += itertools.islice(stream, 1)  # a later chunk has other shapes in the decoder
        if decodes:
            list(decoded((chunk for chunk in first), self.pipe.codec, device))

    @contextmanager
    def _watching_the_pace(self, decoding: DecodingTime, tally: Tally) -> Iterator[None]:
        """Warn once if decoding took longer than generating.

        On a GPU they overlap, but the larger job still takes longer.
        """
        try:
            yield
        finally:  # an endless video ends by Ctrl-C
            if decoding.seconds > tally.seconds and isinstance(self.pipe.codec, WanDecoder) and not self._has_told:
                self._has_told = True
                times = f"decoding took longer than generating ({decoding.seconds:.1f} s against {tally.seconds:.1f} s)"
                warnings.warn(f"{times}; --decoder tiny is much faster, with a softer picture", stacklevel=1)

    def _write_latents(self, turns: Turns, job: Job, output: Path) -> None:
        request = self.runner.request(job)
        result = collect((chunks[0] for chunks in turns), request)
        verifier = self.method.verifier if isinstance(self.method, SpeculativeForcing) else self.method
        settings = {"size": request.layout.size, "window": self.runner.window, "seed": job.seed, "verifier": verifier}
        write_tensors(output, {"latents": result.latents, "depths": result.depths.to(torch.uint8)}, LATENTS | settings)

    def _write_video(self, turns: Turns, output: Path) -> None:
        label = "Speculative Forcing" if self.spec.is_verifier else self.spec.name
        overlap = not self.compares  # in a comparison, a background encoder would slow only the method's turn
        with interruptible_writer(output, self.pipe.preset.units.fps, overlap) as write:
            for chunks in turns:
                frames, *dense = (chunk.frames[0] for chunk in chunks if chunk.frames is not None)
                if dense:
                    panels = {"every step": dense[0], label: frames}
                    frames = side_by_side(panels, chunks[0].depths[0], self.pipe.schedule.steps)
                write(frames)


@contextmanager
def interruptible_writer(output: Path, fps: int, overlap: bool = True) -> Iterator[Write]:
    """Yield a function that appends frames to a partial file, which is renamed to `output` at the end.

    A video that is cut short gets the output's name only if no earlier file has it and no write has failed.
    """
    suffix = output.suffix
    output = output.resolve()
    partial = output.with_name(f"{output.stem[:STEM_CHARACTERS]}.partial-{uuid.uuid4().hex[:12]}{suffix}")
    stopped = None
    try:
        with video_writer(partial, fps, overlap) as write:
            try:
                yield write
            except BaseException as error:  # re-raised below, so that the writer can first raise an error of its own
                stopped = error
    except BaseException as error:
        if suffix.lower() == ".gif" and isinstance(error, Exception):  # unlike an MP4, a partly written GIF is useless
            partial.unlink(missing_ok=True)
        _keep(partial, partial)
        raise
    if stopped is not None:
        _keep(partial, partial if output.exists() else output)
        raise stopped
    partial.replace(output)


def _keep(partial: Path, name: Path) -> None:
    if partial.exists() and partial.stat().st_size:
        warnings.warn(f"the frames so far are in {partial.replace(name)}", stacklevel=1)
    else:
        partial.unlink(missing_ok=True)
