"""Making a loaded Self-Forcing, LongLive or Causal-Forcing pipeline run on our engine."""

import functools
import inspect
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..engine import Schedule, Window, check_request, free_workspaces, resolve_kernels
from ..generation import as_method, collect, start_stream
from ..models import load_model
from ..models.wan.network import Wan
from ..ops.checks import FLOATS, check_dtype, check_shape
from ..refresh import KVRefresh
from ..verifiers import FixedBudget, TrainingFree, Verifier
from . import settings

TheirPipeline = TypeVar("TheirPipeline")


class _Default(int):
    """A number that the caller did not give."""


def accelerate(
    pipeline: TheirPipeline,
    mean_steps: float | None = _Default(2),
    *,
    verifier: Verifier | None = None,
    refresh: KVRefresh | None = None,
    precision: str = "native",
    attention: str = "auto",
) -> TheirPipeline:
    """Make the pipeline's own `inference` run on our engine, and return the pipeline.

    Call it once the weights and any LoRA are loaded. Their generator then rests in host memory.

    mean_steps:  a fixed budget for the chunks after the first. None runs every step, and gives their latents
    verifier:    decides by its own thresholds; or if `mean_steps` is given too, scores the tokens for that budget
    """
    theirs: Any = pipeline
    settings.check_pipeline(theirs)
    steps = len(theirs.denoising_step_list)
    if isinstance(mean_steps, _Default):
        mean_steps = None if verifier else min(mean_steps, steps)
    if mean_steps is not None:
        verifier = FixedBudget.for_mean_steps(verifier or TrainingFree(), mean_steps, steps)
    as_method(verifier, refresh=refresh)  # it raises before anything has changed

    ours = _Inference(theirs, _take_weights(theirs.generator, precision, attention), verifier, refresh, attention)
    original = type(theirs).inference.__get__(theirs)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def inference(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        for name, value in arguments.items():
            if name not in HONOURED and value != signature.parameters[name].default:
                raise ValueError(f"an accelerated pipeline cannot honour {name}={value!r}; leave it out")
        return ours(**{name: value for name, value in arguments.items() if name in HONOURED})

    theirs.inference = inference
    return pipeline


def _take_weights(generator: Any, precision: str, attention: str) -> Wan:
    """Theirs leave the device first, so that it never holds two copies."""
    network = generator.model
    like = network.patch_embedding.weight.new_empty(0)
    generator.cpu()
    try:
        model = load_model(network, None, like.device, like.dtype, num_heads=network.num_heads, precision=precision)
        assert isinstance(model, Wan)  # the network has Wan's patch embedding
        model.config = replace(model.config, text_len=network.text_len, eps=network.eps)
        resolve_kernels(model, attention=attention)
    except BaseException:
        generator.to(like.device)
        raise
    return model


@dataclass
class _Inference:
    """Their `inference`, whose latents are [B, F, C, H, W]. It reads the pipeline's settings anew in every call."""

    pipeline: Any
    model: Wan
    verifier: Verifier | None
    refresh: KVRefresh | None
    attention: str

    @torch.no_grad()
    def __call__(
        self,
        noise: Tensor,
        text_prompts: list[str] | None = None,
        text_prompts_list: list[list[str]] | None = None,
        switch_frame_indices: list[int] | None = None,
        initial_latent: Tensor | None = None,
        return_latents: bool = False,
        low_memory: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        pipeline = self.pipeline
        window = self._checked_window(noise, initial_latent)
        schedule = settings.schedule_of(pipeline)
        is_interactive = text_prompts_list is not None
        if text_prompts_list is None:
            prompts = {0: text_prompts}
        else:
            prompts = self._by_frame(text_prompts_list, switch_frame_indices or [], window, noise.shape[1])

        pipeline.generator.cpu()  # their script may have moved the whole pipeline since
        self.model.to(noise.device, noise.dtype)
        embeds = {frame: pipeline.text_encoder(text_prompts=texts)["prompt_embeds"] for frame, texts in prompts.items()}
        request = check_request(
            self.model,
            {frame: x.to(noise.device) for frame, x in embeds.items()},
            noise=_all_noise(noise, window.chunk, schedule),
            initial_latents=None if initial_latent is None else initial_latent.transpose(1, 2),
            window=window,
            schedule=schedule,
            keep_sink=getattr(pipeline, "global_sink", True),
            attention=self.attention,
        )
        request = replace(request, switches_all=True)
        result = collect(start_stream(self.model, request, as_method(self.verifier, refresh=self.refresh)), request)
        if low_memory:
            free_workspaces(self.model)

        latents = result.latents.transpose(1, 2).to(noise.dtype).contiguous()
        in_pieces = settings.is_endless(pipeline) and not is_interactive
        decode = pipeline.vae.decode_to_pixel_chunk if in_pieces else pipeline.vae.decode_to_pixel
        video = (decode(latents, use_cache=False) * 0.5 + 0.5).clamp(0, 1)
        if not return_latents:
            return video
        return video, latents.cpu() if low_memory and is_interactive else latents

    def _checked_window(self, noise: Tensor, initial_latent: Tensor | None) -> Window:
        sizes = {"C": self.model.config.out_dim}
        check_shape(sizes, "B F C H W", noise=noise)
        check_shape(sizes, "B given C H W", initial_latent=initial_latent)
        check_dtype(FLOATS, noise=noise)
        window = settings.window_of(self.pipeline, frame_tokens=max(sizes["H"] * sizes["W"] // 4, 1))
        is_independent = getattr(self.pipeline, "independent_first_frame", False) and window.chunk > 1
        if is_independent and initial_latent is None:
            raise ValueError("an accelerated pipeline honours independent_first_frame only with an initial_latent")
        if sizes["F"] % window.chunk:
            raise ValueError(f"noise must have whole chunks of {window.chunk} frames; got {sizes['F']}")
        return window

    def _by_frame(self, prompts: list[list[str]], frames: list[int], window: Window, length: int) -> dict[int, Any]:
        if len(frames) != len(prompts) - 1:
            counts = f"{len(frames)} for {len(prompts)}"
            raise ValueError(f"switch_frame_indices must be one fewer than text_prompts_list; got {counts}")
        starts = settings.switch_starts(frames, window.chunk)
        by_frame = {start: texts for start, texts in zip([0, *starts], prompts, strict=True) if start < length}
        if self.pipeline.local_attn_size == settings.GLOBAL and max(by_frame) > (window.size or length):
            raise ValueError(f"with local_attn_size=-1, switch_frame_indices must be at most {window.size}")
        return by_frame


HONOURED = inspect.signature(_Inference.__call__).parameters


def _all_noise(noise: Tensor, chunk: int, schedule: Schedule) -> Tensor:
    """[steps, B, C, F, H, W]. Later steps' noise comes from torch's own generator, in their order and layout."""
    steps = noise.new_zeros((schedule.steps, *noise.shape))
    steps[0] = noise
    for start in range(0, noise.shape[1], chunk):
        frames = noise[:, start : start + chunk]
        for step in range(1, len(schedule.for_chunk(start, given=0).timesteps)):
            drawn = torch.randn_like(frames.flatten(0, 1))
            steps[step, :, start : start + chunk] = drawn.unflatten(0, frames.shape[:2])
    return steps.transpose(2, 3)
