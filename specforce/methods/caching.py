"""The caching baselines.

TeaCache reuses a chunk's residual, FlowCache decides that frame by frame, and MotionCache token by token. TaylorSeer
forecasts every branch's output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import ops
from ..engine import Schedule, Video
from ..ops.checks import check_int
from ..sampling.sampler import Denoised, Noise
from ..verifiers.base import check_threshold
from .catalogue import Entry, Target, Values, add_entry
from .step_pattern import PATTERN_OPTIONS, State, Step, StepPatternMethod, embed, full_pass, head, indicator

LEAST = 1e-8  # added to each divisor


def mean_size(x: Tensor) -> Tensor:
    """Return each token's mean absolute value."""
    return torch.linalg.vector_norm(x, 1, dim=-1, dtype=torch.float32) / x.shape[-1]


@dataclass(frozen=True, eq=False)
class TeaCache(StepPatternMethod):
    """Reuse a chunk's residual until the estimated change since its last pass adds up to `threshold`.

    polynomial:  maps the relative change of the first block's modulated input to that estimate. Coefficients are
                 highest power first, and `specforce calibrate` fits them
    """

    OUTER_STAGES_ONLY = True
    SELECTS_TOKENS = True
    threshold: float
    polynomial: Sequence[float] = (1, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_threshold("threshold", self.threshold)
        object.__setattr__(self, "polynomial", tuple(map(float, self.polynomial)))
        if not self.polynomial or not all(map(math.isfinite, self.polynomial)):
            raise ValueError(f"polynomial must be finite coefficients, highest power first; got {self.polynomial}")

    def pool(self, values: Tensor) -> Tensor:
        """Average [B, F, H/2, W/2] over each group of tokens that is decided together. The result broadcasts back."""
        return values.mean((1, 2, 3), keepdim=True)

    def estimate(self, change: Tensor, state: State) -> Tensor:
        """Estimate the output's change from the relative `change` of the first block's modulated input."""
        total = torch.zeros_like(change)
        for coefficient in self.polynomial:
            total = total * change + coefficient
        return total

    def observe(self, video: Video, g: Tensor, state: State) -> None:
        """Record the last block's output `g`, computed or reused.

        Called after every step; by default it does nothing.
        """

    def relative_change(self, now: Tensor, before: Tensor, grid: torch.Size) -> Tensor:
        """Return the pooled relative L1 change from `before` to `now`."""
        return self.pool(mean_size(now - before).view(grid)) / (self.pool(mean_size(before).view(grid)) + LEAST)

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, Tensor | bool]:
        """Return the step's flow and the tokens that were computed. The others reuse their residuals."""
        if step.letter == "F":
            flow, hidden = full_pass(video, step)
            embedded = embed(video, step)
            state.residual = hidden.float() - embedded
            state.indicator = indicator(video, step, embedded)
            state.accumulated = 0.0
            computed = video.all_tokens.mask
        else:
            embedded = embed(video, step)
            computed = self._refresh_due_tokens(video, step, state, embedded)
            hidden = embedded + state.residual
            flow = head(video, step, hidden)
        self.observe(video, hidden, state)
        return flow, computed

    def _refresh_due_tokens(self, video: Video, step: Step, state: State, embedded: Tensor) -> Tensor:
        """Recompute the residuals of the tokens whose accumulated change has reached the threshold. Returns a mask."""
        grid = video.all_tokens.mask.shape
        before = state.indicator
        state.indicator = indicator(video, step, embedded)
        accumulated = state.accumulated + self.estimate(self.relative_change(state.indicator, before, grid), state)
        due = video.select((accumulated >= self.threshold).expand(grid).contiguous())
        state.accumulated = torch.where(due.mask, 0, accumulated)
        if due.total:
            output = video.step(step.x, step.timestep, due)
            residual = output.hidden.float() - ops.gather_rows(embedded.flatten(0, 1)[None], output.index)
            ops.scatter_rows(residual, output.index, state.residual.flatten(0, 1)[None])
        return due.mask


def _preset_polynomial(target: Target) -> Values:
    slope, offset = target.preset.polynomial or (1.0, 0.0)
    return {"slope": slope, "offset": offset}


def _arguments(options: Values, target: Target) -> Values:
    polynomial = options.pop("slope"), options.pop("offset")
    return {**options, "polynomial": polynomial}


TEACACHE = add_entry(
    Entry(
        "teacache",
        TeaCache,
        {"threshold": float, "slope": float, "offset": float, **PATTERN_OPTIONS},
        knobs=("threshold",),
        turn=lambda amount: {"threshold": 0.5 * math.exp(amount)},
        defaults=_preset_polynomial,
        arguments=_arguments,
        fits_polynomial=True,
    )
)


@dataclass(frozen=True, eq=False)
class FlowCache(TeaCache):
    """TeaCache with an accumulator and a residual for each `group` of latent frames.

    Due groups share one partial pass.
    """

    group: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("group", self.group, 1)

    def pool(self, values: Tensor) -> Tensor:
        """Average [B, F, H/2, W/2] over each group of frames."""
        groups = values.mean((2, 3), keepdim=True).split(self.group, 1)
        return torch.cat([frames.mean(1, keepdim=True).expand_as(frames) for frames in groups], 1)


add_entry(replace(TEACACHE, name="flowcache", build=FlowCache, options={**TEACACHE.options, "group": int}))


class MotionCache(TeaCache):
    """TeaCache with an accumulator and a residual for each token, weighted by its motion.

    A skipped token is re-noised, and may be computed again.
    """

    def pool(self, values: Tensor) -> Tensor:
        """Return `values` unchanged, since each token is decided alone."""
        return values

    def estimate(self, change: Tensor, state: State) -> Tensor:
        """Return TeaCache's estimate, scaled by each token's motion."""
        return self.weights(state.g, state.frame_before) * super().estimate(change, state)

    def observe(self, video: Video, g: Tensor, state: State) -> None:
        """Keep the last block's output `g`, from which motion is measured."""
        memory = video.memory[self]
        memory.g = state.g = g.view(*video.all_tokens.mask.shape, -1)
        state.frame_before = memory.frame_before

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        """Denoise a chunk, measuring its first frame's motion against the previous chunk's last frame."""
        last = video.memory.get(self)
        video.memory[self] = State(frame_before=None if last is None else last.g[:, -1:])
        return super().denoise(video, noise, schedule)

    @staticmethod
    def weights(g: Tensor, frame_before: Tensor | None) -> Tensor:
        """Return how far each token of g [B, F, H/2, W/2, width] is from a frame earlier, over its frame's mean."""
        pairs = [(g[:, 1:], g[:, :-1])]
        if frame_before is not None:
            pairs.insert(0, (g[:, :1], frame_before))
        elif g.shape[1] > 1:
            pairs.insert(0, (g[:, 1:2], g[:, :1]))  # the first frame copies the second's
        else:
            return torch.ones_like(g[..., 0], dtype=torch.float32)
        motion = torch.cat([mean_size(now - before) / (mean_size(before) + LEAST) for now, before in pairs], 1)
        return motion / (motion.mean((2, 3), keepdim=True) + LEAST)


add_entry(replace(TEACACHE, name="motioncache", build=MotionCache))


@dataclass(frozen=True, eq=False)
class TaylorSeer(StepPatternMethod):
    """Forecast each branch's output from the chunk's last two full steps, under the current gates.

    An x step of `schedule` is computed once `interval` steps have passed since a full one, and is forecast until then.
    A fractional `interval` alternates between whole ones from chunk to chunk.
    """

    SHAREABLE = False
    interval: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_threshold("interval", self.interval)
        if not 1 <= self.interval < math.inf:
            raise ValueError(f"interval must be finite and at least 1; got {self.interval}")

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        """Return the step's flow, and whether it came from a full pass and not a forecast."""
        chunk = video.start // video.window.chunk
        gap = math.floor((chunk + 2) * self.interval) - math.floor((chunk + 1) * self.interval)
        if step.letter == "x" and step.k - state.k < gap:
            return head(video, step, self._forecast(video, step, state)), False
        if self.is_first(video) or "x" not in self.schedule[step.k + 1 :]:
            return full_pass(video, step)[0], True

        outputs: list[Tensor] = []
        video.runner.watch = lambda output: outputs.append(_last_rows(output, video.all_tokens.total))
        try:
            flow, _ = full_pass(video, step)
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
        x = embed(video, step).flatten(0, 1)[None]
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
    """Return the last `rows` rows. Those of a merged pass are copied, as a view would keep its clean rows in memory."""
    return output if output.shape[1] == rows else output[:, -rows:].clone()


OPTIONS = {"interval": float, **PATTERN_OPTIONS}
add_entry(Entry("taylorseer", TaylorSeer, OPTIONS, ("interval",), lambda amount: {"interval": 1 + math.exp(amount)}))
