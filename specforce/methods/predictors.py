"""DisCa and ATC: a trained fusion and one block stand in for all the blocks."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..engine import AuxiliaryNetwork, Generator, PassOps, Request, Video
from ..models.wan.network import Block, Residual, Wan, WanConfig
from .catalogue import Entry, Parsers, add_entry, boolean
from .step_pattern import State, Step, StepPatternMethod, embed, full_pass, head

FORMAT = "specforce-predictor"
KINDS = ("disca", "atc-chunk", "atc-last-frame")


class Predictor(nn.Module):
    """Predicts the last block's output from the embedding, the step before and, for ATC, the chunk before."""

    def __init__(self, config: WanConfig, kind: str) -> None:
        super().__init__()
        if kind not in KINDS:
            raise ValueError(f"a predictor's kind must be one of {', '.join(KINDS)}; got {kind!r}")
        self.kind = kind
        dim = config.dim
        self.fuse_in = nn.Linear((2 if kind == "disca" else 3) * dim, dim)
        self.fuse_out = nn.Linear(dim, dim)
        self.block = Block(config, 17 * config.num_layers // 30)

    def context(self, before: Tensor, frames: int) -> list[Tensor]:
        """Return the predictor's inputs from the previous chunk's output [B, N, width] at the same step."""
        if self.kind == "atc-last-frame":
            return [before.chunk(frames, 1)[-1].repeat(1, frames, 1)]
        return [before] if self.kind == "atc-chunk" else []

    def forward(self, inputs: Sequence[Tensor], model: Wan, modulation: Tensor, run: PassOps) -> Tensor:
        """Predict the last block's output.

        This block's entries replace its original's in the model's `modulation` table.
        """
        layer = self.block.layer
        vectors = modulation[:, 6 * layer : 6 * layer + 6] - model.blocks[layer].modulation + self.block.modulation
        fused = self.fuse_out(F.silu(self.fuse_in(torch.cat(list(inputs), 2))))
        x, update, gate = self.block(Residual(fused), vectors.unbind(1), run)
        return torch.addcmul(x, update, gate[:, None]).to(x.dtype)


def _outline(entries: dict[str, str]) -> Predictor:
    sizes = {name: int(entries[name]) for name in ("ffn_dim", "num_heads", "num_layers")}
    return Predictor(WanConfig(dim=int(entries["width"]), **sizes), entries["kind"])  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, kw_only=True)
class Predicting(StepPatternMethod):
    """The base of the methods in which a predictor replaces the blocks in each P step."""

    LETTERS = "FP-"
    SHAREABLE = False
    schedule: str = "FPPF"

    def network(self, like: Tensor) -> Predictor:
        raise NotImplementedError

    def letters(self, steps: int) -> str:
        return "FP-F" if (self.schedule, steps) == ("FPF", 4) else self.schedule

    def is_first(self, video: Video) -> bool:
        return self not in video.memory

    def inputs(self, video: Video, step: Step, state: State) -> list[Tensor]:
        """Return the predictor's inputs: the embedding, the previous step's output, and any from the last chunk."""
        context = self.network(state.anchor).context(state.before[step.k], video.window.chunk)
        return [embed(video, step), state.anchor, *context]

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        if step.k == 0:
            state.before = video.memory.get(self)
            video.memory[self] = {}
        if step.letter == "F":
            flow, hidden = full_pass(video, step)
        else:
            rows = [x.flatten(0, 1)[None] for x in self.inputs(video, step, state)]
            run = video.open_pass(step.x, step.timestep)
            modulation = video.modulation(step.timestep)
            hidden = self.network(rows[0])(rows, video.model, modulation, run).view_as(state.anchor)
            flow = head(video, step, hidden)
        state.anchor = video.memory[self][step.k] = hidden
        return flow, step.letter == "F"


@dataclass(frozen=True, eq=False)
class DisCa(Predicting):
    """Replace the blocks with a trained predictor in each P step of `schedule`.

    `path` is a file from `specforce train-predictor`. The first generated chunk always takes full passes.
    """

    OWN_KINDS: ClassVar[tuple[str, ...]] = KINDS[:1]
    path: str | os.PathLike[str]
    predictor: AuxiliaryNetwork[Predictor] = field(init=False, repr=False)
    _: KW_ONLY
    other_weights: InitVar[bool] = False  # accept a predictor that was made for other weights of this width

    def __post_init__(self, other_weights: bool) -> None:
        super().__post_init__()
        name = type(self).__name__
        if not self.full_first_chunk:
            raise ValueError(f"{name} always gives the first chunk every step; got full_first_chunk=False")
        object.__setattr__(self, "predictor", AuxiliaryNetwork(self.path, FORMAT, _outline, other_weights))
        if (kind := self.predictor.network.kind) not in self.OWN_KINDS:
            raise ValueError(f"{name} takes a predictor of kind {' or '.join(self.OWN_KINDS)}; {self.path} is {kind}")

    def check(self, model: Generator, request: Request) -> None:
        """Raise if the predictor does not fit the model or the schedule."""
        super().check(model, request)
        self.predictor.check(model)
        for size in ("num_heads", "num_layers"):
            if (own := int(self.predictor.metadata[size])) != getattr(model.config, size):
                raise ValueError(f"{self.path} is for {size}={own}; this model has {getattr(model.config, size)}")
        schedule = request.config.schedule
        if schedule.first_chunk and schedule.first_chunk.steps < len(schedule.timesteps):
            raise ValueError("a predictor needs a first chunk with at least as many steps as the others")

    def network(self, like: Tensor) -> Predictor:
        """Return the predictor, on the device and in the dtype of `like`."""
        return self.predictor.like(like)


class ATC(DisCa):
    """DisCa with a further input from the previous chunk: all of it or its last frame, as the predictor was trained."""

    OWN_KINDS = KINDS[1:]


OPTIONS: Parsers = {"path": str, "schedule": str, "other_weights": boolean}
add_entry(Entry("disca", DisCa, OPTIONS, required=("path",)))
add_entry(Entry("atc", ATC, OPTIONS, required=("path",)))
