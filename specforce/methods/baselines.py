"""The baselines with a fixed pattern of steps: fewer steps, another solver, and plain reuse."""

from dataclasses import dataclass, field

from torch import Tensor

from ..engine import Video
from ..ops.checks import check_int
from .catalogue import Entry, add_entry
from .step_pattern import PATTERN_OPTIONS, State, Step, StepPatternMethod, embed, full_pass, head

NAIVE = {1: "F---", 2: "F--F", 3: "F-FF", 4: "FFFF"}


@dataclass(frozen=True, eq=False)
class NaiveSteps(StepPatternMethod):
    """Run fewer steps on every token, re-noising straight to the next step that is kept.

    `steps` of 1, 2 or 3 runs steps {1}, {1, 4} or {1, 3, 4} of four. Or give a `schedule` such as "F--F".
    """

    LETTERS = "F-"
    NEEDS_WAN = False
    serves_streams = True
    steps: int | None = None
    schedule: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        if self.steps is not None:
            if check_int("steps", self.steps) not in NAIVE or self.schedule not in ("", NAIVE[self.steps]):
                raise ValueError(f"give steps of 1 to 4, or a schedule such as F--F; got {self.steps} {self.schedule}")
            object.__setattr__(self, "schedule", NAIVE[self.steps])
        super().__post_init__()

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        return video.step(step.x, step.timestep, video.all_tokens).flow.view_as(step.x).float(), True


@dataclass(frozen=True, eq=False, kw_only=True)
class Euler(NaiveSteps):
    """Take Euler steps along the flow, with no fresh noise between steps. This applies to the first chunk too."""

    FOLLOWS_FLOW = True
    schedule: str = "FFFF"


@dataclass(frozen=True, eq=False)
class Reuse(StepPatternMethod):
    """Skip the blocks in each R step of `schedule`: add the last full pass's residual to the embedding, and run the
    head.
    """

    LETTERS = "FR-"
    OUTER_STAGES_ONLY = True
    schedule: str = "FRRF"

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        if step.letter == "R":
            return head(video, step, embed(video, step) + state.residual), False
        flow, hidden = full_pass(video, step)
        state.residual = hidden.float() - embed(video, step)
        return flow, True


class VelocityReuse(Reuse):
    """Skip the whole network in each R step of `schedule`, and reuse the last full pass's flow."""

    NEEDS_WAN = False

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        if step.letter == "F":
            state.flow = full_pass(video, step)[0]
        return state.flow, step.letter == "F"


add_entry(Entry("naive", NaiveSteps, {"steps": int, **PATTERN_OPTIONS}))
add_entry(Entry("euler", Euler, PATTERN_OPTIONS))
add_entry(Entry("reuse", Reuse, PATTERN_OPTIONS))
add_entry(Entry("velocity-reuse", VelocityReuse, PATTERN_OPTIONS))
