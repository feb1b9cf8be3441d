"""Making a Self-Forcing, LongLive or Causal-Forcing pipeline run on our engine. Their latents are [B, F, C, H, W]."""

import functools
import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..engine import EngineConfig, Request, Schedule, Window, check_request, free_workspaces, resolve_kernels
from ..methods.recipe import Recipe
from ..models import load_model
from ..models.precision import check_precision, with_precision
from ..models.wan.network import Wan
from ..ops.checks import FLOATS, check_dtype, check_shape
from ..sampling.generate import as_method, collect, start_stream, with_defaults
from ..sampling.sampler import Method
from ..sampling.warmup import warm_up_for
from ..utils.arithmetic import round_up
from ..utils.checks import check_keywords
from ..utils.description import weights_version
from ..verifiers import FixedBudget, SafePlan, TrainingFree
from . import direct_calls
from .direct_calls import GLOBAL, network_of

GLOBAL_KEYS = 32760  # the most that a window attends to if it does not slide


@torch.no_grad()
def _inference(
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
    is_endless = getattr(getattr(pipeline.args, "model_kwargs", None), "use_infinite_attention", False)
    return Window(pipeline.num_frame_per_block, sink, window_size(pipeline, frame_tokens), relative=bool(is_endless))


def window_size(holder: Any, frame_tokens: int) -> int:
    return GLOBAL_KEYS // frame_tokens if holder.local_attn_size == GLOBAL else holder.local_attn_size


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
        starts.append(max(round_up(frame, chunk), earliest))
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


Theirs = TypeVar("Theirs")
NEEDED = ("inference", "generator", "text_encoder", "vae", "scheduler", "denoising_step_list", "num_frame_per_block")
HONOURED = inspect.getfullargspec(inspect.unwrap(_inference)).kwonlyargs
USUAL_NOISE = (1, 21, 16, 60, 104)
MODULE_STATE = ("_forward_hooks", "_forward_pre_hooks", "scaling", "_active_adapter", "_disable_adapters")  # and PEFT's
NOT_GIVEN: Any = ...


def accelerate(
    pipeline: Theirs,
    mean_steps: float | None = NOT_GIVEN,
    *,
    recipe: str | os.PathLike[str] | None = None,
    other_weights: bool = False,
    precision: str | None = None,
    warm_up: bool | Sequence[int] = False,
    **options: Any,
) -> Theirs:
    """Make the pipeline's `inference`, and every call of its generator, run on our engine. Returns its argument.

    pipeline:    or a generator alone. A call of the generator computes every token against the whole window
    mean_steps:  a fixed budget for the chunks after the first. None runs every step, and gives their latents
    options:     `verifier`, which with `mean_steps` only ranks; `method`, `refresh`, `context`, `attention`, `graphs`
    warm_up:     compile, tune and capture now, for noise of this shape [B, F, C, H, W]. True is 21 frames of 480x832.
                 For a generator alone, F is the frames of one call
    """
    theirs: Any = pipeline
    is_alone = hasattr(getattr(theirs, "model", None), "patch_embedding") and not hasattr(theirs, "generator")
    check_keywords("accelerate", options, ("verifier", "method", "refresh", "context", "attention", "graphs"))
    options = {name: value for name, value in options.items() if value is not None}
    if is_alone:
        if recipe or mean_steps not in (NOT_GIVEN, None) or options.keys() - {"attention", "graphs"}:
            raise ValueError("a generator alone is exact: it takes only precision, attention, graphs and warm_up")
    elif missing := [name for name in (*NEEDED, "local_attn_size", "args") if not hasattr(theirs, name)]:
        expected = "a CausalInferencePipeline of Self-Forcing, LongLive 1.0 or Causal-Forcing, or its generator"
        raise TypeError(f"pipeline must be {expected}; got {type(theirs).__name__}, which lacks {missing[0]}")
    loaded = None if recipe is None else Recipe.load(recipe)
    check_precision(precision := precision or (loaded.precision if loaded else "native"))
    EngineConfig(graphs=options.get("graphs"), context=options.get("context", ()))

    ours = Accelerated(theirs, is_alone, mean_steps, precision, options, loaded, other_weights)
    if loaded is None:
        ours.chosen()  # it raises before anything has changed
    restore(theirs)
    if ours.network.patch_embedding.weight.is_cuda or not torch.cuda.is_available() or warm_up:
        ours.model()  # else their script has yet to move it, and their attention needs the card
    ours.network.forward = ours.forward
    if not is_alone:
        original = type(theirs).inference.__get__(theirs)
        theirs.inference = functools.update_wrapper(functools.partial(ours.inference), original)
    if warm_up:
        ours.warm_up(USUAL_NOISE if warm_up is True else warm_up)
    return pipeline


def restore(pipeline: Theirs) -> Theirs:
    """Undo `accelerate`, between two videos, and free what it allocated. Returns its argument."""
    network = network_of(getattr(pipeline, "generator", pipeline))
    ours = getattr(network.forward, "__self__", None)
    if isinstance(ours, Accelerated):
        del network.forward
        vars(ours.theirs).pop("inference", None)
        ours.give_back()
    return pipeline


@dataclass(eq=False)
class Accelerated:
    """Our copy of their weights, which is made again whenever those change. Their blocks rest in host memory."""

    theirs: Any
    is_alone: bool
    mean_steps: float | None
    precision: str
    options: dict[str, Any]
    recipe: Recipe | None
    other_weights: bool
    _from_recipe: dict[str, Any] = field(default_factory=dict)
    _model: Wan | None = None
    _made_from: object = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

    generator = property(lambda self: self.theirs if self.is_alone else self.theirs.generator)
    network = property(lambda self: network_of(self.generator))

    def chosen(self) -> tuple[Method, dict[str, Any]]:
        """The method, and the engine's keywords."""
        every_step = {"verifier": None} if self.mean_steps is None else {}
        options = with_defaults(self._from_recipe, every_step | self.options)
        verifier, method, refresh = (options.pop(name, None) for name in ("verifier", "method", "refresh"))
        if self.mean_steps not in (None, NOT_GIVEN):
            steps = len(self.theirs.denoising_step_list)
            verifier = FixedBudget.for_mean_steps(verifier or TrainingFree(), self.mean_steps, steps)
        elif self.mean_steps is NOT_GIVEN and not (verifier or method):
            verifier = SafePlan(TrainingFree())
        return as_method(verifier, method, refresh), options

    def inference(self, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(self.theirs.inference)
        arguments = signature.bind(*args, **kwargs).arguments
        for name, value in arguments.items():
            if name not in HONOURED and value != signature.parameters[name].default:
                raise ValueError(f"an accelerated pipeline cannot honour {name}={value!r}; leave it out")
        honoured = {name: value for name, value in arguments.items() if name in HONOURED}
        return _inference(self.theirs, self.model(), *self.chosen(), **honoured)

    @torch.compiler.disable
    def forward(self, x: Tensor, **arguments: Any) -> Tensor:
        cache = (arguments.get("kv_cache") or [{}])[0]
        goes_on = self._model and int(arguments.get("current_start") or 0) < int(cache.get(direct_calls.END, 0))
        return self._served(self._model if goes_on else self.model(), self._from_recipe | self.options, x, **arguments)

    def _served(self, model: Any, options: dict[str, Any], x: Tensor, **arguments: Any) -> Tensor:
        if direct_calls.KEEPS_NO_SINK in inspect.signature(self.network._forward_inference).parameters:
            arguments.setdefault(direct_calls.KEEPS_NO_SINK, False)
        kernels = {name: value for name, value in options.items() if name in ("attention", "graphs")}
        return direct_calls.forward(self.network, model, self._window(1).relative, kernels, x, **arguments)

    def model(self) -> Wan:
        if self._model is None or self._made_from != self._state():
            self.give_back()
            try:
                self._model = self._checked_copy()
            except BaseException:
                self.give_back()
                raise
            self._made_from = self._state()
        return self._model

    def give_back(self) -> None:
        if self._model is not None:
            free_workspaces(self._model)
        self._model = None
        self.network.blocks.to(self.network.patch_embedding.weight.device)

    @torch.no_grad()
    def warm_up(self, shape: Sequence[int]) -> None:
        model = self.model()
        batch, frames, _, height, width = shape
        if self.is_alone:
            window = self._window(height * width // 4)
            window = window if shape is USUAL_NOISE else replace(window, chunk=frames)
            direct_calls.short_video(self.generator, window, (height, width), batch)
            return
        method, options = self.chosen()
        noise = torch.zeros(tuple(shape), dtype=model.dtype, device=model.device)
        with torch.random.fork_rng([model.device] if noise.is_cuda else []):
            request = request_for(self.theirs, model, {0: noise.new_ones(1, 1, model.config.text_dim)}, noise, options)
        warm_up_for(model, request, method, tune=True)

    def _window(self, frame_tokens: int) -> Window:
        if not self.is_alone:
            return window_of(self.theirs, frame_tokens)
        attention = self.network.blocks[0].self_attn
        chunk = max(getattr(self.network, "num_frame_per_block", 1), attention.sink_size)
        return Window(chunk, attention.sink_size, window_size(attention, frame_tokens))

    def _state(self) -> object:
        """It changes with their weights, adapters and hooks. A write through `.data` shows only in the values."""
        values = [x.flatten()[-8:].tolist() for x in self.network.parameters() if type(x) is nn.Parameter]
        modules = [[vars(each).get(name) for name in MODULE_STATE] for each in self.generator.modules()]
        return weights_version(self.network), repr(values), repr(modules)

    @torch.no_grad()
    def _checked_copy(self) -> Wan:
        """Their blocks leave the device before ours arrive, so that it never holds both."""
        generator = self.generator
        network = self.network
        like = network.patch_embedding.weight
        trial = functools.partial(direct_calls.trial, generator, self._window(direct_calls.USUAL_TOKENS), self.is_alone)
        theirs = trial(type(network).forward.__get__(network), network.blocks[0].self_attn.o)
        network.blocks.cpu()
        with network.register_state_dict_post_hook(_unfuse):
            model = load_model(network, None, like.device, like.dtype, num_heads=network.num_heads)
        model.config = replace(model.config, text_len=network.text_len, eps=network.eps)
        served = functools.partial(self._served, model, {"graphs": False})
        direct_calls.check(generator, theirs, trial(served, model.blocks[0].out))
        free_workspaces(model)
        with_precision(model, self.precision)
        self._from_recipe = self.recipe.options(model, self.other_weights) if self.recipe else {}
        resolve_kernels(model, attention=self.chosen()[1].get("attention", "auto"))
        return model


def _unfuse(network: nn.Module, tensors: dict[str, Tensor], *others: object) -> None:
    """Krea's server computes with `to_qkv`, and leaves q, k and v in place unused."""
    for name in [name for name in tensors if name.endswith((".to_qkv.weight", ".to_qkv.bias"))]:
        for part, tensor in zip("qkv", tensors.pop(name).chunk(3), strict=True):
            tensors[name.replace("to_qkv", part)] = tensor
