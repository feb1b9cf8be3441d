"""TaylorSeer: forecast every branch's output in place of computing it."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..engine import Video
from ..verifiers.base import check_threshold
from . import parts
from .catalogue import Entry, add_entry
from .step_pattern import PATTERN_OPTIONS, State, Step, StepPatternMethod


@dataclass(frozen=True, eq=False)
class TaylorSeer(StepPatternMethod):
    """An x is computed once `interval` steps have passed since a full one; a fraction alternates from chunk to chunk.

    Until then, each branch's output is extrapolated from the chunk's last two full steps, under the current gates.
    """

    SHAREABLE = False
    interval: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_threshold("interval", self.interval)
        if not 1 <= self.interval < math.inf:
            raise ValueError(f"interval must be finite and at least 1; got {self.interval}")

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        chunk = video.start // video.window.chunk
        gap = math.floor((chunk + 2) * self.interval) - math.floor((chunk + 1) * self.interval)
        if step.letter == "x" and step.k - state.k < gap:
            return parts.head(video, step, self._forecast(video, step, state)), False
        if self.is_first(video) or "x" not in self.schedule[step.k + 1 :]:
            return parts.full_pass(video, step)[0], True

        outputs: list[Tensor] = []
        video.runner.watch = lambda output: outputs.append(_last_rows(output, video.all_tokens.total))
        try:
            flow, _ = parts.full_pass(video, step)
        finally:
            video.runner.watch = None
        outputs = outputs[-3 * video.model.config.num_layers :]  # an unmerged clean pass may have come first
        state.slopes = None
        if step.k:
            state.slopes = [(new - old) / (step.k - state.k) for new, old in zip(outputs, state.outputs, strict=True)]
        state.outputs = outputs
        state.k = step.k
        return flow, True

    @staticmethod
    def _forecast(video: Video, step: Step, state: State) -> Tensor:
        run = video.open_pass(step.x, step.timestep)
        gates = video.modulation(step.timestep)[:, 2::3]
        x = parts.embed(video, step).flatten(0, 1)[None]
        for i, output in enumerate(state.outputs):
            layer, branch = divmod(i, 3)  # self-attention, cross-attention (which has no gate), FFN
            update = output
            gate = None if branch == 1 else gates[:, 2 * layer + branch // 2]
            if state.slopes:
                update = output.add(state.slopes[i], alpha=step.k - state.k)
            if gate is not None and branch == 0:
                x, update, gate = run.steer(layer, x, update, gate)
            if update is not None:
                x = x.add_(update) if gate is None else x.addcmul_(update, gate)
        return x.view(*step.x.shape[:2], -1)


def _last_rows(output: Tensor, rows: int) -> Tensor:
    """Without the clean rows of a merged pass, whose memory a view would keep."""
    return output if output.shape[1] == rows else output[:, -rows:].clone()


OPTIONS = {"interval": float, **PATTERN_OPTIONS}
add_entry(Entry("taylorseer", TaylorSeer, OPTIONS, ("interval",), lambda amount: {"interval": 1 + math.exp(amount)}))
