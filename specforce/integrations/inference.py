"""The `inference` of a `CausalInferencePipeline`, on our engine. Their latents are [B, F, C, H, W]."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..engine import Request, Schedule, Window, check_request, free_workspaces
from ..generation import collect, start_stream
from ..method import Method
from ..models.wan.network import Wan
from ..ops.checks import FLOATS, check_dtype, check_shape

GLOBAL = -1  # their `local_attn_size` for a window that does not slide
GLOBAL_KEYS = 32760  # the most that such a window attends to


@torch.no_grad()
def inference(
    pipeline: Any,
    model: Wan,
    method: Method,
    options: dict[str, Any],
    *,
    noise: Tensor,
    text_prompts: list[str] | None = None,
    text_prompts_list: list[list[str]] | None = None,
    switch_frame_indices: list[int] | None = None,
    initial_latent: Tensor | None = None,
    return_latents: bool = False,
    low_memory: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The keywords are all of theirs that are honoured."""
    sizes = {"C": model.config.out_dim}
    check_shape(sizes, "B F C H W", noise=noise)
    check_shape(sizes, "B given C H W", initial_latent=initial_latent)
    check_dtype(FLOATS, noise=noise)
    window = window_of(pipeline, frame_tokens=max(sizes["H"] * sizes["W"] // 4, 1))
    if getattr(pipeline, "independent_first_frame", False) and window.chunk > 1 and initial_latent is None:
        raise ValueError("an accelerated pipeline honours independent_first_frame only with an initial_latent")
    if sizes["F"] % window.chunk:
        raise ValueError(f"noise must have whole chunks of {window.chunk} frames; got {sizes['F']}")

    is_interactive = text_prompts_list is not None
    prompts = _by_frame(text_prompts_list or [text_prompts], switch_frame_indices or [], window.chunk, sizes["F"])
    if pipeline.local_attn_size == GLOBAL and max(prompts) > (window.size or 0):
        raise ValueError(f"with local_attn_size=-1, switch_frame_indices must be at most {window.size}")
    model.to(noise.device, noise.dtype)
    embeds = {frame: pipeline.text_encoder(text_prompts=texts)["prompt_embeds"] for frame, texts in prompts.items()}
    given = None if initial_latent is None else initial_latent.transpose(1, 2)
    request = request_for(pipeline, model, embeds, noise, options | {"initial_latents": given})
    result = collect(start_stream(model, request, method), request)
    if low_memory:
        free_workspaces(model)

    latents = result.latents.transpose(1, 2).to(noise.dtype).contiguous()
    in_pieces = window.relative and not is_interactive
    decode = pipeline.vae.decode_to_pixel_chunk if in_pieces else pipeline.vae.decode_to_pixel
    video = (decode(latents, use_cache=False) * 0.5 + 0.5).clamp(0, 1)
    if not return_latents:
        return video
    return video, latents.cpu() if low_memory and is_interactive else latents


def request_for(pipeline: Any, model: Wan, embeds: dict[int, Tensor], noise: Tensor, options: Any) -> Request:
    """It reads the pipeline's settings anew."""
    window = window_of(pipeline, noise[0, 0, 0].numel() // 4)
    schedule = _schedule(pipeline)
    request = check_request(
        model,
        {frame: x.to(noise.device) for frame, x in embeds.items()},
        noise=_all_noise(noise, window.chunk, schedule),
        window=window,
        schedule=schedule,
        keep_sink=getattr(pipeline, "global_sink", True),
        **options,
    )
    return replace(request, switches_all=True)


def window_of(pipeline: Any, frame_tokens: int) -> Window:
    sink = pipeline.generator.model.blocks[0].self_attn.sink_size
    size = GLOBAL_KEYS // frame_tokens if pipeline.local_attn_size == GLOBAL else pipeline.local_attn_size
    is_endless = getattr(getattr(pipeline.args, "model_kwargs", None), "use_infinite_attention", False)
    return Window(pipeline.num_frame_per_block, sink, size, relative=bool(is_endless))


def _schedule(pipeline: Any) -> Schedule:
    first_timesteps = getattr(pipeline, "denoising_step_list_first_chunk", None)
    first = None if first_timesteps is None else Schedule(*_columns(pipeline.scheduler, first_timesteps))
    timesteps, sigmas, noise_sigmas = _columns(pipeline.scheduler, pipeline.denoising_step_list)
    return Schedule(timesteps, sigmas, noise_sigmas, first, pipeline.args.context_noise, first_after_given=True)


def _columns(scheduler: Any, timesteps: Tensor) -> tuple[list[float], list[float], list[float]]:
    """Their scheduler takes the sigma of the nearest timestep in its table."""
    nearest = (scheduler.timesteps.cpu() - timesteps.cpu()[:, None]).abs().argmin(1)
    sigmas = scheduler.sigmas.cpu()[nearest].tolist()
    return timesteps.tolist(), sigmas, sigmas


def _by_frame(prompts: list[Any], switches: list[int], chunk: int, length: int) -> dict[int, Any]:
    """LongLive makes each switch at the first chunk from its frame on, and at most one in a chunk."""
    if len(switches) != len(prompts) - 1:
        counts = f"{len(switches)} for {len(prompts)}"
        raise ValueError(f"switch_frame_indices must be one fewer than text_prompts_list; got {counts}")
    starts = [0]
    earliest = 0
    for frame in switches:
        starts.append(max(-(-frame // chunk) * chunk, earliest))
        earliest = starts[-1] + chunk
    return {start: texts for start, texts in zip(starts, prompts, strict=True) if start < length}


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
