"""The settings that a video is run with. A new keyword of the entry points is added here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..ops.checks import check_type
from .context import ContextPolicy
from .schedule import FOUR_STEPS, Schedule
from .window import LONGLIVE, Window


@dataclass(frozen=True)
class EngineConfig:
    """The settings that all entry points share. `specforce.generate` describes each."""

    window: Window = LONGLIVE
    schedule: Schedule = FOUR_STEPS
    keep_sink: bool = True
    clean_pass: bool = True
    merge: bool = True
    backend: str = "auto"
    attention: str = "auto"
    context: tuple[ContextPolicy, ...] = ()
    graphs: bool | None = None
    group: Any = None

    def __post_init__(self) -> None:
        check_type("window", self.window, Window, "a specforce.Window")
        check_type("schedule", self.schedule, Schedule, "a specforce.Schedule")
        check_type("graphs", self.graphs, bool | None, "True, False or None")
        policies = self.context or ()
        if not isinstance(policies, list | tuple):
            policies = [policies]
        for policy in policies:
            check_type("context", policy, ContextPolicy, "a policy from specforce.context, or a list of them")
            object.__setattr__(self, "window", policy.window(self.window))
        object.__setattr__(self, "context", tuple(policies))
        if self.group is not None:
            expected = "a torch.distributed process group with this rank in it"
            check_type("group", self.group, torch.distributed.ProcessGroup, expected)

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()


class EngineOptions(TypedDict, total=False):
    """The fields of `EngineConfig`, as keywords."""

    window: Window
    schedule: Schedule
    keep_sink: bool
    clean_pass: bool
    merge: bool
    backend: str
    attention: str
    context: ContextPolicy | Sequence[ContextPolicy] | None
    graphs: bool | None
    group: Any


class VideoOptions(EngineOptions, total=False):
    """The keywords of `EngineOptions`, and those that say which videos to make."""

    frames: int | None
    size: Sequence[int] | None
    seed: int | Sequence[int]
    noise: Tensor | None
    initial_latents: Tensor | None
    conditioning: Any  # a `Conditioning`
