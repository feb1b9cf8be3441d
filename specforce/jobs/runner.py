"""A pipeline with the settings that all of a command's videos share."""

import copy
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..context import parse
from ..engine import Request, model_identity
from ..models.precision import precision_of, with_precision
from ..pipeline import Pipeline
from ..pipeline.method_spec import MethodSpec, context_names
from ..sampling.generate import Result, Stream, check_result_fits, collect, start_stream
from ..sampling.sampler import Method
from ..sampling.speculative import SpeculativeForcing
from ..sampling.warmup import warm_up_for
from ..utils.arithmetic import round_up
from ..utils.description import weights_digest
from ..utils.files import content_digest, file_digest
from .environment import running_on
from .job import Job, make_jobs
from .journal import IMPLIED, Journal
from .ranks import Ranks

GROUP = 32  # prompts to encode each time the text encoder is moved to the GPU
MAX_BYTES = 1 << 30  # of host memory for embeddings: 256 prompts of maximum length in 16 bits
PathLike = str | os.PathLike[str]
Prompts = Sequence[str | Sequence[str]]  # per video: one prompt, or several that follow one another
EIGHT_BITS = ("fp8", "int8")
FEWER_FRAMES = "ask for fewer --frames"
BASE_PARTS = ("*encoder*", "tokenizer*", "vae", "google", "*.pth")  # a base folder may hold a generator too


class PromptCache:
    """An LRU cache of prompt embeddings. `encode` maps a list of prompts to the embeddings of each."""

    def __init__(self, encode: Callable[[Sequence[str]], list[Tensor]]) -> None:
        self._encode = encode
        self._embeds: OrderedDict[str, Tensor] = OrderedDict()
        self._expected: list[str] = []

    def expect(self, prompts: Iterable[str]) -> None:
        """Say which prompts will be asked for, in order."""
        self._expected = list(dict.fromkeys(prompts))

    def get(self, prompts: Sequence[str]) -> list[Tensor]:
        """Return the prompts' embeddings, on the CPU. On a miss, the prompts expected next are encoded too."""
        if missing := [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._embeds]:
            first = [*self._expected, missing[0]].index(missing[0])
            upcoming = [prompt for prompt in self._expected[first : first + GROUP] if prompt not in self._embeds]
            group = list(dict.fromkeys([*missing, *upcoming]))
            self._embeds.update(zip(group, (embeds.cpu() for embeds in self._encode(group)), strict=True))
        for prompt in prompts:
            self._embeds.move_to_end(prompt)
        found = [self._embeds[prompt] for prompt in prompts]
        while missing and sum(embeds.nbytes for embeds in self._embeds.values()) > MAX_BYTES:
            self._embeds.popitem(last=False)
        return found


@dataclass(eq=False)
class JobRunner:
    """Runs a command's jobs on one pipeline, under shared settings.

    The keywords are the commands' flags of the same names. So `frames` counts video frames (81) or seconds ("5s"), and
    `size` pixels, whereas a `Pipeline` call counts latents.
    """

    pipe: Pipeline
    _: KW_ONLY
    frames: int | str | None = None
    size: tuple[int, int] | None = None
    switch_at: str | None = None
    new_sink: bool = False
    relative: bool = False
    image: PathLike | None = None
    video: PathLike | None = None
    leading_frame: bool = False
    actions: str | None = None
    poses: PathLike | None = None
    intrinsics: PathLike | None = None
    intrinsics_size: tuple[int, int] | None = None
    other_weights: bool = False
    backend: str = "auto"
    attention: str | None = None  # `attention` and `context` default to those of the pipeline's recipe
    context: Any = None
    precision: str = "native"  # "fp8" runs a quantised copy, so that the pipeline's model can be the reference
    graphs: bool | None = None
    model_flags: Sequence[str] = ()  # the flags that loaded the pipeline, which `eval` repeats in its advice

    def __post_init__(self) -> None:
        pipe = self.pipe
        self.attention = self.attention or (pipe.recipe.attention if pipe.recipe else "auto")
        self.context = context_names(pipe.recipe.context if pipe.recipe and self.context is None else self.context)
        self.model = pipe.model
        if self.precision not in ("native", precision_of(pipe.model)):
            shared = {id(weight): weight for weight in pipe.model.parameters()}
            self.model = with_precision(copy.deepcopy(pipe.model, shared), self.precision)
        self.precision = precision_of(self.model)
        self._machine = running_on(self.model, self.backend, self.attention)
        self.is_endless = str(self.frames).lower() == "endless"
        self.window = replace(pipe.window, relative=pipe.window.relative or self.relative or self.is_endless)
        self.options: dict[str, Any] = {  # the keywords of a Pipeline's call
            "size": self.size and pipe.preset.units.latent_size(self.size, pipe.preset.patch),
            "window": self.window,
            "keep_sink": not self.new_sink,
            "backend": self.backend,
            "graphs": self.graphs,
            "attention": self.attention,
            "context": list(map(parse, self.context)),
        }
        self.prefix_frames = self._add_start()
        self._add_length_and_camera()
        self.embeds: Tensor | None = None  # if set, replaces every job's prompts
        self.is_warm = False
        self._last: tuple[str, Request] | None = None
        self._prompts = PromptCache(pipe.encode_each)

    @property
    def approximations(self) -> list[str]:
        """The settings that change the result of every step: context policies' names, "fp8" and "int8"."""
        return [*self.context, *(name for name in EIGHT_BITS if name in (self.precision, self.attention))]

    @cached_property
    def exact(self) -> "JobRunner":
        """A runner for the same videos with no approximations."""
        return self.under(())

    def under(self, approximations: Sequence[str]) -> "JobRunner":
        """Return a runner for the same videos with only the given approximations."""
        if precision_of(self.pipe.model) == "fp8":
            raise ValueError('the reference must be exact: load a native pipeline, and pass precision="fp8" here')
        if list(approximations) == self.approximations:
            return self
        attention = "auto" if self.attention == "int8" else self.attention
        if "int8" in approximations:
            attention = "int8"
        context = [name for name in approximations if name not in EIGHT_BITS]
        precision = "fp8" if "fp8" in approximations else "native"
        other = replace(self, attention=attention, context=context, precision=precision)
        other._prompts = self._prompts
        return other

    def _add_start(self) -> int:
        """Add the image or video to the options, and return the number of prefix frames.

        A video is encoded only once.
        """
        pictures = {"image": self.image, "video": self.video, "leading_frame": self.leading_frame}
        if not (self.video or self.leading_frame):
            self.options |= pictures
            return 0
        model = self.pipe.model
        blank_prompt = torch.zeros(1, 1, model.config.text_dim, device=model.device)
        request, _ = self.pipe.request(blank_prompt, self.window.chunk, verifier=None, **self.options, **pictures)
        self.options["initial_latents"] = request.initial
        return request.prefix_frames

    def _add_length_and_camera(self) -> None:
        chunk = self.window.chunk
        frames = None
        if self.frames is not None and not self.is_endless:
            frames = self.pipe.preset.units.latent_frames(str(self.frames), chunk, self.prefix_frames % chunk)
        if self.actions and self.poses:
            raise ValueError("a camera path is --actions or --poses; got both")
        if self.intrinsics_size and not self.intrinsics:
            raise ValueError("--intrinsics-size needs --intrinsics")
        if self.poses or (self.actions or "random").lower() != "random":
            path = Path(self.poses) if self.poses else self.actions
            self.options["camera"] = self.pipe.family.camera(path, frames, chunk, self.intrinsics, self.intrinsics_size)
            frames = frames or self.options["camera"].frames
        elif self.pipe.family.has_camera or self.actions or self.intrinsics:
            if self.is_endless or self.intrinsics:
                raise ValueError("a random camera path needs a length, and takes no --intrinsics")
            self.options["camera"] = "random"
        usual = None if self.is_endless else self.prefix_frames + round_up(self.pipe.frames, chunk)
        self.options["frames"] = frames or usual

    @property
    def identity(self) -> dict[str, str]:
        return model_identity(self.pipe.model, self.pipe.name)

    @cached_property
    def setting(self) -> dict[str, Any]:
        """The report's entries that say what ran, and where."""
        pipe = self.pipe
        frames = self.options["frames"]
        files = {name: getattr(self, name) for name in ("image", "video", "poses", "intrinsics")}
        inputs = {name: content_digest(file) for name, file in files.items() if file}
        inputs |= {name: value for name in ("leading_frame", "intrinsics_size") if (value := getattr(self, name))}
        if heads := content_digest(*(text.partition(":")[2] for text in self.context)):
            inputs["heads"] = heads
        return {
            **self.identity,
            **self._machine,
            "context": self.context,
            "decoder": _decoder_identity(pipe),
            "window": repr(self.window),
            "schedule": repr(pipe.schedule),
            "latent_frames": frames,
            "video_frames": frames and pipe.preset.units.video_frames(frames),
            "inputs": {"size": self.size, "new_sink": self.new_sink, "actions": self.actions, **inputs},
        }

    def description(self, **more: Any) -> dict[str, Any]:
        """Return everything that results depend on, besides prompts and method.

        The device is left out: work may resume on another.
        """
        model = self.model
        base = self.pipe.base
        parts = None
        if base is not None:
            files = [file for name in BASE_PARTS for file in sorted(base.glob(name))]
            parts = content_digest(*files)
        setting = {name: value for name, value in self.setting.items() if name != "device"}
        return {"weights": weights_digest(model), "config": repr(model.config), "base": parts} | more | setting

    @contextmanager
    def journal(self, folder: Path, description: dict[str, Any], ranks: Ranks) -> Iterator[Journal]:
        """Lock `folder`, and yield the journal in it."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        with ranks.claimed(folder):
            yield Journal(folder, description, IMPLIED | {"schedule": repr(self.pipe.preset.schedule)})

    def jobs(self, prompts: Prompts | None, seed: int, count: int | None = None) -> list[Job]:
        """Return `count` jobs that cycle through the prompts; by default one each.

        Without prompts, use the model's examples.
        """
        pipe = self.pipe
        prompts = [prompts] if isinstance(prompts, str) else prompts or pipe.prompts
        videos = [[texts] if isinstance(texts, str) else texts for texts in prompts]
        if not videos:
            raise ValueError(f"{pipe.name} has no example prompts: give --prompts")
        if pipe.preset.folder:  # a demo refuses unknown words, and should do so before any work
            pipe.encode_prompt([text for video in videos for text in video])
        chunk = self.window.chunk
        lead = self.prefix_frames % chunk
        times = self.switch_at.split(",") if self.switch_at else []
        switches = [pipe.preset.units.switch_frame(time, chunk, lead) for time in times]
        cycled = [videos[i % len(videos)] for i in range(count or len(videos))]
        return make_jobs(cycled, seed, self.options["frames"], chunk, switches or None, lead)

    def expect(self, jobs: Iterable[Job]) -> None:
        """Say which jobs will run, in order, so that their prompts are encoded in groups."""
        self._prompts.expect(prompt for job in jobs for prompt in job.prompts.values())

    def expect_studied(self, jobs: Sequence[Job]) -> None:
        """Call `expect`, and check that the videos fit in memory whole and have later chunks to study."""
        if self.is_endless:
            raise ValueError("--frames must be a length here, such as 81 or 5s; got endless")
        self.expect(jobs)
        request = self.request(jobs[0])
        check_result_fits(self.pipe.model, request, FEWER_FRAMES)
        if (request.frames or 0) <= self.window.chunk:
            raise ValueError("--frames must make at least two chunks, as the first takes every step")

    def request(self, job: Job, clean_pass: bool = True) -> Request:
        """Return the job's request. The last one is cached, so that its images are encoded once for all methods."""
        if self._last is None or self._last[0] != job.key:
            self._last = job.key, self._new_request(job)
        request = self._last[1]
        return replace(request, config=replace(request.config, clean_pass=clean_pass))

    def _new_request(self, job: Job) -> Request:
        options: dict[str, Any] = {**self.options, "verifier": None, "refresh": None, "seed": job.seed}
        if options.get("camera") == "random":
            options["camera"] = self.pipe.family.random_camera(job.seed, options["frames"])
        if self.embeds is not None:
            return self.pipe.request(self.embeds, None, **options)[0]
        encoded = self._prompts.get(list(job.prompts.values()))
        embeds = {frame: x.to(self.pipe.model.device) for frame, x in zip(job.prompts, encoded, strict=True)}
        request, _ = self.pipe.request(embeds, None, **options)
        for start, tensor in request.prompts.items():
            request.texts[tensor] = [job.text_at(start)] * request.layout.batch
        return request

    def method(self, spec: MethodSpec) -> Method:
        return spec.method(self.pipe, self.other_weights)

    def check(self, job: Job, method: Method, clean_pass: bool = True) -> None:
        """Raise if the method cannot make this video. It allocates no workspace."""
        request = self.request(job, clean_pass)
        request.layout.history.check(self.model, request)
        method.check(self.model, request)

    def warm_up(self, job: Job, method: Method, clean_pass: bool = True) -> None:
        """Tune the GPU's kernels if that was never done, and capture the CUDA graphs that this method will replay."""
        self.check(job, method, clean_pass)  # report a mistake before the slow part
        warm_up_for(self.model, self.request(job, clean_pass), method, tune=True)
        self.is_warm = True

    def chunks(self, job: Job, method: Method, clean_pass: bool = True) -> Stream[Tensor]:
        if not self.is_warm:  # nothing is being timed, so the method's other passes can be captured as they come
            self.check(job, method, clean_pass)
            self.warm_up(job, SpeculativeForcing(None))
        return start_stream(self.model, self.request(job, clean_pass), method)

    def run(self, job: Job, method: Method, clean_pass: bool = True) -> Result:
        return collect(self.chunks(job, method, clean_pass), self.request(job))


def _decoder_identity(pipe: Pipeline) -> str:
    """Name the decoder. A tiny one includes its hash, since different weights have been published under one name."""
    if pipe.decoder_file is None:
        return "wan"
    return f"{'lighttaew2_1' if getattr(pipe.codec, 'light', False) else 'taew2_1'} {file_digest(pipe.decoder_file)}"
