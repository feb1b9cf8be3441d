"""SDVG: a small model drafts each chunk, and the large one makes it again if a reward rejects the draft."""

import random
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..engine import Generator, Request, Schedule, Video, resolve_kernels, traits_of, with_graphs
from ..ops.checks import check_type
from ..sampling.generate import as_method
from ..sampling.rollout import start_video
from ..sampling.sampler import Denoised, Method, Noise
from ..utils.checks import need
from ..utils.codec_output import DecodedSoFar
from ..verifiers.base import Verifier, check_threshold
from .catalogue import Entry, Target, Values, add_entry, find_function
from .step_pattern import State

RULES = {"worst": torch.min, "mean": torch.mean, "random": None}
SHARED_SIZES = ("in_dim", "out_dim", "text_dim", "text_len")


def _shared_traits(model: Generator) -> dict[str, Any]:
    sizes = {name: getattr(model.config, name) for name in SHARED_SIZES}
    return sizes | {"device": model.device, "traits": traits_of(model)}


@dataclass(frozen=True, eq=False)
class SDVG(Method):
    """Draft each chunk with a small model, and regenerate it with the target model if it scores below `threshold`.

    reward:    maps one video's frames, uint8 [T, H, W, 3], and its prompt to a score per frame. Outside a Pipeline
               there are no pixels or text, so it gets latents [C, F, H, W] and the prompt's embeddings
    rule:      the "worst" frame's score, the "mean", or a seeded "random" number in [0, 1) with no reward
    verifier, drafter_verifier:  Speculative Forcing within the target and the drafter

    The first chunk is always the target's. Depths count the target's steps. In a batch each video decides alone, but
    the target runs on all if one needs it.
    """

    drafter: Generator = field(repr=False)
    reward: Callable[[Tensor, Any], Any] | None
    threshold: float
    rule: str = "worst"
    _: KW_ONLY
    verifier: Verifier | None = None
    drafter_verifier: Verifier | None = None

    def __post_init__(self) -> None:
        check_type("drafter", self.drafter, Generator, "from specforce.load_model")
        check_threshold("threshold", self.threshold)
        if self.rule not in RULES:
            raise ValueError(f"rule must be one of {', '.join(RULES)}; got {self.rule!r}")
        if self.rule != "random" and not callable(self.reward):
            raise TypeError(f"reward must be a function of frames and prompt; got {self.reward!r}")

    def check(self, model: Generator, request: Request) -> None:
        """Raise if the drafter does not match the target, or cannot run this request."""
        drafter_traits = _shared_traits(self.drafter)
        for name, value in _shared_traits(model).items():
            if drafter_traits[name] != value:
                raise ValueError(f"the drafter must have the target's {name}, {value}; got {drafter_traits[name]}")
        if request.config.ranks > 1 or not request.config.clean_pass:
            raise ValueError("SDVG needs the clean pass and one rank; got clean_pass=False or a group")
        for policy in request.config.context:
            policy.check(self.drafter.config, request.layout.window, ranks=1)
        as_method(self.verifier).check(model, request)
        as_method(self.drafter_verifier).check(self.drafter, request)

    def begin(self, video: Video, request: Request) -> None:
        """Start the drafter's own video, which follows the target's."""
        kernels = resolve_kernels(self.drafter, request.config.backend, request.config.attention)
        layout = replace(request.layout, heads=self.drafter.config.num_heads, kernels=kernels, graphs=False)
        layout = with_graphs(self.drafter, layout, None if request.layout.graphs else False)
        drafter = start_video(self.drafter, replace(request, layout=layout))
        video.followers.append(drafter)
        video.memory[self] = State(request=request, drafter=drafter, decoded=DecodedSoFar(), draft=None)

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        """Draft a chunk, score it, and regenerate it with the target if it is rejected."""
        target = as_method(self.verifier)
        state = video.memory[self]
        if video.start == 0:
            return target.denoise(video, noise, schedule)
        draft = as_method(self.drafter_verifier).denoise(state.drafter, noise, schedule)
        kept = [score >= self.threshold for score in self._scores(video, draft.latents, state)]
        latents = draft.latents
        depths = torch.zeros_like(draft.depths)
        if not all(kept):
            regenerated = target.denoise(video, noise, schedule)
            keep = depths.new_tensor(kept).bool().view(-1, 1, 1, 1)
            latents = torch.where(keep[:, None], latents, regenerated.latents)
            depths = torch.where(keep, 0, regenerated.depths)
        return Denoised(latents, depths, cheap_passes=int(draft.depths.sum()) / draft.depths.numel())

    def _scores(self, video: Video, latents: Tensor, state: State) -> list[float]:
        request = state.request
        reduce = RULES[self.rule]
        if reduce is None or self.reward is None:
            return [random.Random(f"{seed} {video.start}").random() for seed in request.seeds]
        videos = latents if request.codec is None else self._decode(video, latents, state)
        prompts = request.texts.get(video.prompt) or video.prompt
        rewards = [self.reward(frames, prompt) for frames, prompt in zip(videos, prompts, strict=True)]
        return [float(reduce(torch.as_tensor(scores).float())) for scores in rewards]

    @staticmethod
    def _decode(video: Video, latents: Tensor, state: State) -> Tensor:
        """Decode the draft into frames. The decoder's state advances only over the chunks that were kept."""
        request = state.request
        codec = request.codec()
        while state.decoded.latent_frames < video.start:
            span = video.layout.chunk_frames(state.decoded.latent_frames)
            if span.stop == video.start:
                kept = torch.cat(list(video.history[-len(span) :]), 2)
            else:
                kept = request.initial[:, :, span.start : span.stop]
            if state.draft is not None and torch.equal(kept, state.draft):
                state.decoded = state.with_draft
            else:
                _, state.decoded = state.decoded.advance(codec, kept)
        frames, state.with_draft = state.decoded.frames(codec, latents)
        state.draft = latents
        return frames.wait()


class ImageReward:
    """The reward model of the SDVG paper. It needs the image-reward package, which downloads the weights."""

    def __init__(self, name: str = "ImageReward-v1.0", device: torch.device | str = "cuda") -> None:
        self.model = need("ImageReward", "image-reward").load(name, device=device)

    def __call__(self, frames: Tensor, prompt: str) -> list[float]:
        from PIL import Image

        return [self.model.score(prompt, Image.fromarray(frame.numpy())) for frame in frames]


@lru_cache(1)  # calibration builds the method anew for each trial
def _image_reward(device: torch.device) -> ImageReward:
    return ImageReward(device=device)


def _arguments(options: Values, target: Target) -> Values:
    if "reward" not in options and options.get("rule") != "random":
        ENTRY.refuse_without("reward")
    for budget, role in (("budget", "verifier"), ("drafter_budget", "drafter_verifier")):
        if budget in options:
            options[role] = target.budgeted(target.preset.verifier, options.pop(budget))
    options["drafter"] = target.load_model(options["drafter"])
    reward = options.get("reward")
    if not reward:
        options["reward"] = None
    elif reward.lower() == "imagereward":
        options["reward"] = _image_reward(target.model.device)
    else:
        options["reward"] = find_function(reward)
    return options


ENTRY = Entry(
    "sdvg",
    SDVG,
    {"threshold": float, "drafter": str, "reward": str, "rule": str.lower, "budget": float, "drafter_budget": float},
    knobs=("threshold",),
    turn=lambda amount: {"threshold": 0.5 - amount / 2},  # a lower threshold keeps more drafts
    defaults=lambda target: {"drafter": target.preset.drafter, "reward": target.preset.quality},
    required=("drafter",),
    arguments=_arguments,
    code_options=("reward",),
)
add_entry(ENTRY)
