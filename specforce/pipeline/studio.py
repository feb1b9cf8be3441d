"""A pipeline with the settings that all of a command's videos share."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..generation import Result, Stream, collect, start_stream
from ..method import Method
from ..models.attached import model_identity
from ..request import Request
from ..world import random_actions
from .jobs import Job
from .pipeline import Pipeline


@dataclass
class Studio:
    """`options` are keywords of a Pipeline's call. A camera of "random" is drawn from each job's seed."""

    pipe: Pipeline
    options: dict[str, Any]
    embeds: Tensor | None = None  # in place of every job's prompts

    def __post_init__(self) -> None:
        self._last: tuple[str, Request] | None = None

    @property
    def identity(self) -> dict[str, str]:
        return model_identity(self.pipe.model, self.pipe.name)

    def request(self, job: Job) -> Request:
        """The last job's is kept, so that its text and pictures are encoded once for all the methods that run it."""
        if self._last is None or self._last[0] != job.key:
            options: dict[str, Any] = {**self.options, "verifier": None}
            if options.get("camera") == "random":
                options["camera"] = random_actions(job.seed, self.pipe.preset.units.video_frames(options["frames"]) - 1)
            self._last = (
                job.key,
                self.pipe.request(job.prompts if self.embeds is None else self.embeds, None, seed=job.seed, **options)[
                    0
                ],
            )
        return self._last[1]

    def chunks(self, job: Job, method: Method, clean_pass: bool = True) -> Stream[Tensor]:
        return start_stream(self.pipe.model, replace(self.request(job), clean_pass=clean_pass), method)

    def run(self, job: Job, method: Method, clean_pass: bool = True) -> Result:
        return collect(self.chunks(job, method, clean_pass), self.request(job))
