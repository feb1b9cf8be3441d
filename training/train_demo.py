"""Train a demo generator on procedural video, on one CPU core: python training/train_demo.py FOLDER"""

import argparse
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from muon import Muon
from teacher_forcing import CHUNK, HILLS, PHOTOGRAPHS, Clips, Scenery, drafts, draw_clips
from torch import Tensor, nn

from specforce import load_model
from specforce.engine.schedule import FOUR_STEPS
from specforce.models.loading.sources import WEIGHT_FILES
from specforce.models.wan.checkpoint import checkpoint_views
from specforce.models.wan.network import Residual, Wan, WanConfig
from specforce.ops.kv_cache import BASE
from specforce.pipeline.demo import HILL_WORDS
from specforce.utils.files import write_json, write_tensors

SIGMAS = torch.tensor(FOUR_STEPS.sigmas)


class Phase(NamedTuple):
    steps: int
    sides: tuple[int, ...]  # sides of the token grid. The sprite keeps its size, so small grids teach it cheaply
    clips: str  # F: a first chunk alone. A: two chunks. B: three. C: the first, a jump, and three more
    tokens: int  # tokens in a frame, summed over the batch, for a clip A
    rates: tuple[float, float]
    own_history: float  # the chance that a step's history holds the model's own drafts
    firsts: tuple[str, ...] = ()  # what a clip's first chunk may be; see draw_clips


# A sprite that may start anywhere is a faint haze in the first draft, and a third of the videos never get one.
# So the second stage teaches the model to open with it in the middle.
HILL_STAGES = {
    1: (
        Phase(1500, (6, 8), "A", 256, (1, 0.8), 0),
        Phase(5000, (8, 8, 8, 8, 8, 10), "AAAABC", 256, (0.8, 0.35), 0.1),
        Phase(2500, (12,), "AABC", 432, (0.35, 0.225), 0.4),
    ),
    2: (Phase(3200, (12,), "AABC", 432, (0.35, 0), 0.4, ("centred", "centred", "history")),),
}
# A photograph has to be drawn from memory in the first chunk, so clips of that chunk alone run all through.
PAN_STAGES = {
    1: (
        Phase(400, (12,), "F", 144, (1, 1), 0, ("centred",)),
        Phase(4000, (6, 8, 8), "AAAAABCF", 144, (1, 0.5), 0.1, ("history",)),
    ),
    2: (
        Phase(750, (12,), "AAABBCF", 144, (0.5, 0.4), 0.5, ("centred", "centred", "history")),
        Phase(3600, (12,), "AAAABCCF", 144, (0.55, 0), 0.2, ("centred", "history", "history")),
    ),
}
RECIPES = {"hills": (HILLS, HILL_STAGES), "photographs": (PHOTOGRAPHS, PAN_STAGES)}
FULL_SIDE = 12


class PlaceProbe(nn.Module):
    """A loss that teaches an early layer which part of the photograph each token shows. It is not saved.

    Later layers can then draw the photograph from memory. RoPE tells only relative places, so in a first chunk the
    model must find the picture's edges in pure noise, which it is slow to learn without help.
    """

    CELLS = 24  # along the photograph's side

    def __init__(self, model: Wan) -> None:
        super().__init__()
        self.linear = nn.Linear(model.config.dim, 2 * self.CELLS)
        self.hidden = torch.empty(0)
        model.blocks[len(model.blocks) // 3].register_forward_hook(self._keep)

    def _keep(self, block: nn.Module, inputs: object, stream: Residual) -> None:
        self.hidden = stream.x

    def loss(self, clips: Clips) -> Tensor:
        spans = [slice(clips.starts[chunk], clips.starts[chunk] + CHUNK) for chunk in clips.scored]
        places = torch.stack([scene.places(span)[:, 2::4, 2::4] for scene in clips.scenes for span in spans])
        distances = (places.reshape(-1, 1) + 1) / 2 * self.CELLS - torch.arange(self.CELLS) - 0.5
        hidden = self.hidden[:, -clips.targets[0, :, :, 0].numel() :]  # the noised rows come last
        logits = self.linear(F.layer_norm(hidden, hidden.shape[-1:]))
        return F.cross_entropy(logits.view(-1, self.CELLS), (-2 * distances.square()).softmax(1))


@torch.no_grad()
def fresh_model(layers: int) -> Wan:
    """Return a model near the identity, with each head attending to its own neighbourhood 2, 0 or 1 frames back."""
    sizes = {"in_dim": 12, "out_dim": 12, "freq_dim": 64, "text_dim": len(HILL_WORDS.vocabulary), "text_len": 3}
    model = Wan(WanConfig(dim=96, ffn_dim=192, num_heads=3, num_layers=layers, **sizes))
    for weight in (model.head_modulation, *model.patch_out.parameters(), *model.time_projection.parameters()):
        weight.zero_()
    phases = torch.zeros(3, 16)  # 6 pairs of a head follow the frame, 10 the row and the column
    phases[:, :6] = -torch.tensor([[2], [0], [1]]) * BASE ** -(torch.arange(6) / 6)
    gains = torch.tensor([[0.5] + [1.3] * 5 + [spatial] * 10 for spatial in (3, 2, 1.3)]).repeat_interleave(2)
    for block in model.blocks:
        block.modulation.zero_()[2::3] = 1
        for layer in (block.out, block.text_out, block.ffn_out):
            layer.weight *= 0.2
        block.qkv.weight[:192] *= 0.5
        for bias, angles in zip(block.qkv.bias.chunk(3), (phases, 0 * phases), strict=False):
            bias.copy_(1.5 * torch.stack([angles.cos(), angles.sin()], -1).flatten())
        block.q_norm.copy_(gains)
        block.k_norm.copy_(gains)
    return model


def with_fewer_layers(model: Wan, layers: int) -> Wan:
    """Return a drafter's starting point: a deeper model's first layers and its last."""
    model.blocks = nn.ModuleList([*model.blocks[: layers - 1], model.blocks[-1]])
    model.config = replace(model.config, num_layers=layers)
    return model


def next_clips(rng: np.random.Generator, phase: Phase, scenery: Scenery) -> Clips:
    side = int(rng.choice(phase.sides))
    chunks = 1 + "FABC".index(rng.choice(list(phase.clips)))
    if chunks == 1:
        return draw_clips(rng, 2, FULL_SIDE, chunks, first="centred", scenery=scenery)
    jump = 0
    if chunks == 4:
        jump = int(rng.integers(3, 118 if rng.random() < 0.3 else 16))
    first = str(rng.choice(phase.firsts)) if phase.firsts else "anywhere"
    if chunks == 4 and scenery is PHOTOGRAPHS:  # as in every rollout, the sink is the opening view
        first = "centred"
        jump = int(rng.integers(3, 60))
    batch = max(1, round(phase.tokens / side**2 * 2 / chunks))
    return draw_clips(rng, batch, side, chunks, jump, first, scenery)


@torch.no_grad()
def mix_in_own_drafts(model: Wan, clips: Clips) -> None:
    noised = torch.lerp(clips.targets, torch.randn_like(clips.targets), 0.7)
    own = drafts(model, clips, noised, SIGMAS[-1].expand(noised.shape[:2]))
    for place, chunk in enumerate(clips.scored[:-1]):
        chosen = torch.rand(len(own)) < 0.5
        clips.history[chosen, chunk] = own[chosen, place]


def clip_loss(model: Wan, clips: Clips) -> Tensor:
    steps = torch.randint(4, clips.targets.shape[:2])
    if clips.first == "anywhere":  # then little can be learnt from pure noise
        steps[:, 0] += 2 * ((steps[:, 0] == 0) & (torch.rand(len(steps)) < 0.6))
    sigmas = SIGMAS[steps]
    noised = torch.lerp(clips.targets, torch.randn_like(clips.targets), sigmas[..., None, None])
    return ((drafts(model, clips, noised, sigmas) - clips.targets).square().mean((2, 3)) + 1e-3).sqrt().mean()


def save_model(model: Wan, folder: Path) -> None:
    write_json(folder / "config.json", asdict(model.config))
    write_tensors(folder / WEIGHT_FILES[0], {name: view.half() for name, view in checkpoint_views(model).items()})


def make_optimisers(model: Wan, probe: PlaceProbe) -> dict[torch.optim.Optimizer, float]:
    """Return the optimisers, each with its peak learning rate."""
    weights = dict(model.named_parameters())
    matrices = [weights.pop(name) for name in list(weights) if name.startswith("blocks") and name.endswith(".weight")]
    return {
        Muon(matrices, momentum=0.9, weight_decay=0.01): 0.015,
        torch.optim.Adam([*weights.values(), *probe.parameters()], betas=(0.9, 0.98), fused=True): 4e-3,
    }


def train(
    folder: Path, stage: int, seed: int, layers: int, length: float, bfloat16: bool, recipe: str = "hills"
) -> None:
    scenery, stages = RECIPES[recipe]
    torch.manual_seed(seed + stage - 1)
    rng = np.random.default_rng(seed + stage - 1)
    model = fresh_model(layers) if stage == 1 else load_model(folder).requires_grad_()
    probe = PlaceProbe(model)
    optimisers = make_optimisers(model, probe)
    began = time.perf_counter()
    for number, phase in enumerate(stages[stage], 1):
        steps = max(1, round(length * phase.steps))
        losses = []
        for step in range(1, steps + 1):
            clips = next_clips(rng, phase, scenery)
            with torch.autocast("cpu", enabled=bfloat16, cache_enabled=False):
                if rng.random() < phase.own_history and len(clips.scored) > 1:
                    mix_in_own_drafts(model, clips)
                loss = clip_loss(model, clips)
                losses.append(loss.item())
                if scenery is PHOTOGRAPHS:
                    loss = loss + 0.15 * probe.loss(clips)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            factor = min(1, step / 10) * float(np.interp(step, (1, steps + 1), phase.rates))
            for optimiser, rate in optimisers.items():
                optimiser.param_groups[0]["lr"] = factor * rate
                optimiser.step()
                optimiser.zero_grad()
            if step % 250 == 0 or step == steps:
                minutes = (time.perf_counter() - began) / 60
                progress = f"phase {stage}.{number}, {step}/{steps}"
                print(f"{progress}: loss {np.mean(losses[-250:]):.4f}, {minutes:.2f} min", flush=True)
                save_model(model, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipe", choices=RECIPES, default="hills", help="`demo` has hills, `demo-pan` photographs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stage", type=int, choices=(1, 2), help="run only this stage; stage 2 starts from FOLDER")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--start-from", type=Path, help="a deeper model, of which stage 2 keeps --layers layers")
    parser.add_argument("--length", type=float, default=1, help="scales every phase's steps")
    parser.add_argument("--bfloat16", action="store_true", help="faster on a CPU that has bfloat16 products")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention underflows, and denormal numbers are many times slower
    args.folder.mkdir(parents=True, exist_ok=True)
    stages = [args.stage] if args.stage else [1, 2]
    if args.start_from:
        if args.stage == 1:
            parser.error("--start-from takes the place of stage 1")
        save_model(with_fewer_layers(load_model(args.start_from), args.layers), args.folder)
        stages = [2]
    for stage in stages:
        train(args.folder, stage, args.seed, args.layers, args.length, args.bfloat16, args.recipe)
