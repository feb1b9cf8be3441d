"""Reading the sampler's settings from a `CausalInferencePipeline` of Self-Forcing, LongLive or Causal-Forcing."""

from typing import Any

from torch import Tensor

from ..engine import Schedule, Window

NEEDED = ("inference", "generator", "text_encoder", "vae", "scheduler", "denoising_step_list", "num_frame_per_block")
GLOBAL = -1  # their `local_attn_size` for a window that does not slide
GLOBAL_KEYS = 32760  # the most that such a window attends to


def check_pipeline(pipeline: Any) -> None:
    if missing := [name for name in (*NEEDED, "local_attn_size", "args") if not hasattr(pipeline, name)]:
        expected = "a CausalInferencePipeline of Self-Forcing, LongLive 1.0 or Causal-Forcing"
        raise TypeError(f"pipeline must be {expected}; got {type(pipeline).__name__}, which lacks {missing[0]}")


def is_endless(pipeline: Any) -> bool:
    """Whether it is LongLive with positions relative to the window."""
    return bool(getattr(getattr(pipeline.args, "model_kwargs", None), "use_infinite_attention", False))


def window_of(pipeline: Any, frame_tokens: int) -> Window:
    chunk = pipeline.num_frame_per_block
    sink = pipeline.generator.model.blocks[0].self_attn.sink_size
    size = pipeline.local_attn_size
    if size == GLOBAL:
        size = GLOBAL_KEYS // frame_tokens
    return Window(chunk, sink, size, relative=is_endless(pipeline))


def schedule_of(pipeline: Any) -> Schedule:
    first_timesteps = getattr(pipeline, "denoising_step_list_first_chunk", None)
    first = None if first_timesteps is None else Schedule(*_columns(pipeline.scheduler, first_timesteps))
    timesteps, sigmas, noise_sigmas = _columns(pipeline.scheduler, pipeline.denoising_step_list)
    return Schedule(timesteps, sigmas, noise_sigmas, first, pipeline.args.context_noise, first_after_given=True)


def _columns(scheduler: Any, timesteps: Tensor) -> tuple[list[float], list[float], list[float]]:
    """Their scheduler takes the sigma of the nearest timestep in its table."""
    nearest = (scheduler.timesteps.cpu() - timesteps.cpu()[:, None]).abs().argmin(1)
    sigmas = scheduler.sigmas.cpu()[nearest].tolist()
    return timesteps.tolist(), sigmas, sigmas


def switch_starts(frames: list[int], chunk: int) -> list[int]:
    """Where LongLive makes each switch: at the first chunk from its frame on, and at most one in a chunk."""
    starts = []
    earliest = 0
    for frame in frames:
        starts.append(max(-(-frame // chunk) * chunk, earliest))
        earliest = starts[-1] + chunk
    return starts
