"""Making a loaded Self-Forcing, LongLive or Causal-Forcing pipeline, or its generator alone, run on our engine."""

import functools
import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..engine import EngineConfig, Window, free_workspaces, resolve_kernels
from ..generation import as_method, with_defaults
from ..method import Method
from ..models import load_model
from ..models.shared import check_precision, with_precision
from ..models.wan.network import Wan
from ..recipe import Recipe
from ..refresh import KVRefresh
from ..utils.description import weights_version
from ..verifiers import FixedBudget, SafePlan, TrainingFree, Verifier
from ..warmup import warm_up_for
from . import agreement, direct_calls
from .direct_calls import network_of
from .inference import GLOBAL, GLOBAL_KEYS, inference, request_for, window_of

Theirs = TypeVar("Theirs")
NEEDED = ("inference", "generator", "text_encoder", "vae", "scheduler", "denoising_step_list", "num_frame_per_block")
HONOURED = inspect.getfullargspec(inspect.unwrap(inference)).kwonlyargs
USUAL_NOISE = (1, 21, 16, 60, 104)
MODULE_STATE = ("_forward_hooks", "_forward_pre_hooks", "scaling", "_active_adapter", "_disable_adapters")  # and PEFT's
NOT_GIVEN: Any = ...


def accelerate(
    pipeline: Theirs,
    mean_steps: float | None = NOT_GIVEN,
    *,
    verifier: Verifier | None = None,
    method: Method | None = None,
    refresh: KVRefresh | None = None,
    recipe: str | os.PathLike[str] | None = None,
    other_weights: bool = False,
    precision: str | None = None,
    attention: str | None = None,
    context: Any = None,
    graphs: bool | None = None,
    warm_up: bool | Sequence[int] = False,
) -> Theirs:
    """Make the pipeline's `inference`, and every call of its generator, run on our engine. Returns its argument.

    pipeline:    or a generator alone. A call of the generator computes every token against the whole window
    mean_steps:  a fixed budget for the chunks after the first. None runs every step, and gives their latents
    verifier:    decides by its own thresholds; or if `mean_steps` is given too, scores the tokens for that budget
    warm_up:     compile, tune and capture now, for noise of this shape [B, F, C, H, W]. True is 21 frames of 480x832.
                 For a generator alone, F is the frames of one call
    """
    theirs: Any = pipeline
    is_alone = hasattr(getattr(theirs, "model", None), "patch_embedding") and not hasattr(theirs, "generator")
    options = {"verifier": verifier, "method": method, "refresh": refresh, "context": context, "attention": attention}
    options = {name: value for name, value in (options | {"graphs": graphs}).items() if value is not None}
    if is_alone:
        if recipe or mean_steps not in (NOT_GIVEN, None) or options.keys() - {"attention", "graphs"}:
            raise ValueError("a generator alone is exact: it takes only precision, attention, graphs and warm_up")
    elif missing := [name for name in (*NEEDED, "local_attn_size", "args") if not hasattr(theirs, name)]:
        expected = "a CausalInferencePipeline of Self-Forcing, LongLive 1.0 or Causal-Forcing, or its generator"
        raise TypeError(f"pipeline must be {expected}; got {type(theirs).__name__}, which lacks {missing[0]}")
    loaded = None if recipe is None else Recipe.load(recipe)
    check_precision(precision := precision or (loaded.precision if loaded else "native"))
    EngineConfig(graphs=graphs, context=context or ())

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

    @property
    def generator(self) -> Any:
        return self.theirs if self.is_alone else self.theirs.generator

    @property
    def network(self) -> Any:
        return network_of(self.generator)

    def chosen(self) -> tuple[Method, dict[str, Any]]:
        """The method, and the engine's keywords."""
        every_step = {"verifier": None} if self.mean_steps is None else {}
        options = with_defaults(self._from_recipe, every_step | self.options)
        verifier, method, refresh = (options.pop(name, None) for name in ("verifier", "method", "refresh"))
        if self.mean_steps not in (None, NOT_GIVEN):
            steps = len(self.theirs.denoising_step_list)
            verifier = FixedBudget.for_mean_steps(verifier or TrainingFree(), self.mean_steps, steps)  # type: ignore[arg-type]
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
        return inference(self.theirs, self.model(), *self.chosen(), **honoured)

    @torch.compiler.disable
    def forward(self, x: Tensor, **arguments: Any) -> Tensor:
        cache = (arguments.get("kv_cache") or [{}])[0]
        goes_on = self._model and int(arguments.get("current_start") or 0) < int(cache.get(direct_calls.END, 0))
        return self._served(self._model if goes_on else self.model(), self._from_recipe | self.options, x, **arguments)

    def _served(self, model: Any, options: dict[str, Any], x: Tensor, **arguments: Any) -> Tensor:
        if direct_calls.KEEPS_NO_SINK in inspect.signature(self.network._forward_inference).parameters:
            arguments.setdefault(direct_calls.KEEPS_NO_SINK, False)
        kernels = {name: options[name] for name in ("attention", "graphs") if name in options}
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
            agreement.short_video(self.generator, window, (height, width), batch)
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
        size = GLOBAL_KEYS // frame_tokens if attention.local_attn_size == GLOBAL else attention.local_attn_size
        return Window(
            max(getattr(self.network, "num_frame_per_block", 1), attention.sink_size), attention.sink_size, size
        )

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
        trial = functools.partial(agreement.trial, generator, self._window(agreement.USUAL_TOKENS), self.is_alone)
        theirs = trial(type(network).forward.__get__(network), network.blocks[0].self_attn.o)
        network.blocks.cpu()
        with network.register_state_dict_post_hook(_unfuse):
            model = load_model(network, None, like.device, like.dtype, num_heads=network.num_heads)
        model.config = replace(model.config, text_len=network.text_len, eps=network.eps)
        served = functools.partial(self._served, model, {"graphs": False})
        agreement.check(generator, theirs, trial(served, model.blocks[0].out))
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
