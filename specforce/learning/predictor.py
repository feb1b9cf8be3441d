"""Training DisCa's and ATC's predictors: on dense rollouts, and then on their own."""

import copy
import statistics
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine import Video, save_auxiliary
from ..jobs.job import Job
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..jobs.sparing import spares_inputs
from ..methods.predictors import FORMAT, Predicting, Predictor
from ..methods.step_pattern import State, Step, full_pass
from ..models.precision import precision_of
from ..models.wan.differentiable import DifferentiablePass
from ..models.wan.family import WanFamily
from ..models.wan.network import Wan
from ..ops.attention.reference import attend_torch
from ..pipeline import Pipeline
from ..utils.arithmetic import cdiv
from ..utils.report import Report
from .training import Sample, Samples, fit, load_sample, training


@dataclass(frozen=True, eq=False)
class _Recording(Predicting):
    """Records, at each later step of each later chunk, the predictor's inputs and a full pass's output."""

    predictor: Predictor  # in the model's dtype
    samples: list[Sample] = field(default_factory=list)

    def network(self, like: Tensor) -> Predictor:
        return self.predictor

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, bool]:
        if step.k == 0 or state.before is None:
            return super().flow(video, step, state)
        if step.k == 1:
            state.block_context = _block_context(video, step, self.predictor.block.layer)
        inputs = {f"input {i}": _stored(x) for i, x in enumerate(self.inputs(video, step, state))}
        target = full_pass(video, step)[1] if step.letter == "P" else None
        flow, computed = super().flow(video, step, state)
        target = _stored(state.anchor if target is None else target)
        modulation = video.modulation(step.timestep).cpu()
        self.samples.append({**inputs, **state.block_context, "target": target, "modulation": modulation})
        return flow, computed


def _stored(x: Tensor) -> Tensor:
    return x.to("cpu", torch.bfloat16, copy=True)


def _block_context(video: Video, step: Step, layer: int) -> Sample:
    """Return the block's other inputs: the history's and the prompt's keys and values, the positions and the camera."""
    segment = video.segment
    workspace = video.runner.workspace
    is_history = torch.ones(video.kv_len, dtype=torch.bool, device=segment.slots.device)
    is_history.index_fill_(0, segment.slots[0], False)
    text_len = int(workspace.text.lengths[0])
    keys, values = workspace.cache.read(layer, video.kv_len)
    rounded = {
        "keys": keys[:, is_history],
        "values": values[:, is_history],
        "text keys": workspace.text.keys[layer][:, :text_len],
        "text values": workspace.text.values[layer][:, :text_len],
    }
    if steering := video.open_pass(step.x, step.timestep).segments[0].steering:
        rounded["camera"] = steering(layer)
    exact = {"cos": segment.cos, "sin": segment.sin, "text bias": workspace.text.last_key_bias}
    sample = {name: _stored(x) for name, x in rounded.items()}
    return sample | {name: x.to("cpu", copy=True) for name, x in exact.items()}


def predict(predictor: Predictor, model: Wan, sample: Sample) -> Tensor:
    """Return the predictor's output as in a rollout, but computed by differentiable ops."""
    x = {name: tensor.float() for name, tensor in sample.items()}
    config = model.config

    def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k = torch.cat([x["keys"].to(k), k], 1)
        v = torch.cat([x["values"].to(v), v], 1)
        return attend_torch(q, k, v, None, config.head_dim**-0.5)

    text = [(x["text keys"], x["text values"], x["text bias"])] * config.num_layers
    run = DifferentiablePass(config, x["cos"].shape[1], x["cos"], x["sin"], attention, text, x.get("camera"))
    return predictor([x[name] for name in sorted(x) if name.startswith("input")], model, x["modulation"], run)


def predictor_loss(predictor: Predictor, model: Wan, sample: Sample) -> Tensor:
    """Return the mean squared error of the normalised output, plus that of the flow from the frozen head."""
    with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
        hidden = predict(predictor, model, sample)
    got, want = (F.layer_norm(x.float(), hidden.shape[-1:], eps=model.config.eps) for x in (hidden, sample["target"]))
    flow_error = F.linear((got - want) * sample["modulation"][0, -1], model.patch_out.weight.float())
    return F.mse_loss(got, want) + flow_error.square().mean()


@torch.no_grad()
def _mean_loss(predictor: Predictor, model: Wan, samples: Samples) -> float:
    return statistics.fmean(float(predictor_loss(predictor, model, load_sample(*x, model.device))) for x in samples)


def _optimiser(predictor: Predictor, rate: float) -> torch.optim.Optimizer:
    fusion = [*predictor.fuse_in.parameters(), *predictor.fuse_out.parameters()]
    block = list(predictor.block.parameters())
    return torch.optim.AdamW([{"params": fusion, "lr": rate}, {"params": block, "lr": rate / 10}], rate)


@spares_inputs()
def train_predictor(
    pipe: Pipeline,
    prompts: Prompts | None = None,
    *,
    kind: str = "disca",
    own_rounds: int = 0,
    updates: int = 2000,
    batch: int = 64,
    rate: float = 1e-4,
    videos: int = 64,
    output: PathLike = "predictor.safetensors",
    seed: int = 200_000,
    **settings: Any,
) -> Report:
    """Train a predictor for DisCa or ATC. This is `specforce train-predictor`.

    `rate` is the learning rate of the fusion layers; the block's is a tenth of it.

    `settings` are the command's other flags: `frames` counts video frames (81) or seconds ("5s"), and `size` pixels. A
    `Pipeline` call counts latents instead.
    """
    model = pipe.model
    if not isinstance(pipe.family, WanFamily):
        raise ValueError(f"a predictor is a copy of a Wan model's block; got {type(model).__name__}")
    if "fp8" in (precision_of(model), settings.get("precision")):
        raise ValueError("a predictor learns from the native model: leave out --precision fp8")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        predictor = Predictor(model.config, kind).to(model.device)
    predictor.block.load_state_dict(model.blocks[predictor.block.layer].state_dict())
    recipe = {"kind": kind, "own_rounds": own_rounds, "updates": updates, "batch": batch, "rate": rate}
    with training(JobRunner(pipe, **settings), prompts, videos, seed, output, **recipe) as run:

        def labels(name: str, jobs: list[Job], letter: str) -> Samples:
            """Record rollouts whose steps after the first are `letter`: F for dense rollouts, P for the predictor's
            own.
            """
            frozen = copy.deepcopy(predictor).requires_grad_(False).to(model.dtype)
            schedule = "F" + letter * (pipe.schedule.steps - 1)
            return run.samples(name, jobs, partial(_Recording, frozen, schedule=schedule))

        def train(name: str, samples: Samples, rate: float, updates: int) -> None:
            loss = partial(predictor_loss, predictor, model)
            checkpoint = run.journal.path(name, ".safetensors")
            fit(predictor, _optimiser(predictor, rate), loss, samples, updates, batch, checkpoint)
            losses[name] = _mean_loss(predictor, model, tests)

        tests = labels("held-out rollouts", run.held_out, "F")
        losses = {"untrained": _mean_loss(predictor, model, tests)}
        train("supervised", labels("dense rollouts", run.jobs, "F"), rate, updates)
        for number in range(1, own_rounds + 1):
            name = f"own rollouts, round {number}"
            samples = labels(name, run.jobs[number - 1 :: own_rounds] or run.jobs, "P")
            train(name, samples, rate / 2, cdiv(updates, own_rounds))
        sizes = {name: getattr(model.config, name) for name in ("ffn_dim", "num_heads", "num_layers")}
        save_auxiliary(run.output, FORMAT, predictor, {**run.runner.identity, **sizes, "kind": kind})
    return run.report(predictor, "loss", {name: {"": x} for name, x in losses.items()}, held_out_loss=losses)
