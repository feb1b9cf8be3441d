"""`accelerate`: the caller's sampling loop still runs, and specforce's engine serves the calls to its generator."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import torch

from ..engine import EngineConfig
from ..methods.recipe import Recipe
from ..models.precision import check_precision
from ..utils.checks import check_keywords
from .accelerated import Accelerated, InPlaceOfTheirs, Settings
from .their_cache import Placeholder, give_tensors_back
from .their_generator import SERVED, check_interface, is_generator, network_of, own_method, refusal

Theirs = TypeVar("Theirs")
KEYWORDS = ("verifier", "refresh", "context", "attention", "graphs")
WITHOUT_CACHE = "_forward_train"  # the network's method for calls that have no KV cache
USUAL_SIZE = (60, 104)  # latents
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
    """Run every call of a Self-Forcing or LongLive generator on specforce's engine, in any loop. Returns `pipeline`.

    pipeline:    anything with a `generator`, which then runs 2.5 steps of four; or a generator, which stays exact
    mean_steps:  mean denoising steps per token, not counting the first chunk. None gives the original's latents
    options:     `verifier`, which with `mean_steps` only ranks the tokens; `refresh`, `context`, `attention`, `graphs`
    warm_up:     compile, tune and capture now, for noise of this shape [B, F, C, H, W]. True is one video of 480x832.
                 For a generator alone, F is the frames of one call

    A second call replaces the settings for later videos. One that has no settings, or raises, changes nothing.
    """
    if "method" in options:
        cure = "load the weights with Pipeline.from_pretrained(weights=generator.model), which does"
        raise TypeError(f"accelerate serves your own loop, and so takes no method: {cure}")
    check_keywords("accelerate", options, KEYWORDS)
    generator = _generator_in(pipeline)
    holder = None if generator is pipeline else pipeline
    check_interface(generator)
    options = {name: value for name, value in options.items() if value is not None}
    if mean_steps is not NOT_GIVEN:
        options["mean_steps"] = mean_steps
    settings = _settings(options, recipe, precision, other_weights, holder)

    network = network_of(generator)
    ours = _ours_in(generator)
    if not isinstance(ours, Accelerated):
        ours = Accelerated(generator, holder, settings)
        _check_steps(ours, settings)
        if network.patch_embedding.weight.is_cuda or not torch.cuda.is_available():
            ours.prepare()  # otherwise the caller has yet to move the model to the GPU, which its attention needs
    elif options or recipe or precision:
        if ours.pipeline is not holder:
            first = "by itself" if ours.pipeline is None else "as part of a pipeline"
            raise ValueError(f"this generator is accelerated already, {first}: give the settings there, or restore it")
        _check_steps(ours, settings)
        ours.change_settings(settings)
    vars(network).update({SERVED: ours, WITHOUT_CACHE: _refuse_without_cache})
    if warm_up:
        _warm_up(ours, warm_up)
    return pipeline


def restore(pipeline: Theirs) -> Theirs:
    """Undo `accelerate`, and free what it allocated. Returns its argument. A video in progress cannot go on."""
    generator = _generator_in(pipeline)
    ours = _ours_in(generator)
    if isinstance(ours, Accelerated):
        ours.give_back()
        attributes = vars(ours.network)
        del attributes[SERVED], attributes[WITHOUT_CACHE]
        if Placeholder.alive:
            attributes[SERVED] = _Restored(generator)
    return pipeline


class _Restored(InPlaceOfTheirs):
    """Runs the network's original method after `restore`, while a cache with placeholders may still arrive."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.named(args, kwargs)
        if arguments.get("kv_cache") and arguments.get("crossattn_cache"):
            give_tensors_back(arguments["kv_cache"], arguments["crossattn_cache"])
        if not Placeholder.alive and vars(self.network).get(SERVED) is self:
            del vars(self.network)[SERVED]
        return own_method(self.network, SERVED)(*args, **kwargs)


def _generator_in(pipeline: Any) -> Any:
    generator = getattr(pipeline, "generator", pipeline)
    if not is_generator(generator):
        expected = "a pipeline of Self-Forcing, LongLive or Causal-Forcing, or its generator"
        raise TypeError(f"pipeline must be {expected}; got {type(pipeline).__name__}, which has no such generator")
    return generator


def _ours_in(generator: Any) -> InPlaceOfTheirs | None:
    found = vars(network_of(generator)).get(SERVED)
    if found is not None and not isinstance(found, InPlaceOfTheirs):
        raise refusal(generator, f"its {SERVED} has been replaced on the instance. Wrap its forward instead")
    return found


def _settings(
    options: dict[str, Any], recipe: Any, precision: str | None, other_weights: bool, holder: Any
) -> Settings:
    loaded = None if recipe is None else Recipe.load(recipe)
    precision = precision or (loaded.precision if loaded else "native")
    check_precision(precision)
    EngineConfig(graphs=options.get("graphs"), context=options.get("context", ()))
    return Settings(options, precision, loaded, other_weights, skips_by_default=holder is not None)


def _check_steps(ours: Accelerated, settings: Settings) -> None:
    """Raise now if the settings do not fit the pipeline's steps, and not at the first video."""
    expected = ours.expected_steps()
    if settings.recipe:  # the rest of a recipe can be checked only once the model is loaded
        if expected and not settings.options.keys() & {"verifier", "mean_steps"}:
            settings.recipe.check_steps(len(expected.timesteps))
        return
    verifier = settings.resolve(None)[0].verifier
    if verifier and expected:
        verifier.for_steps(len(expected.timesteps))


def _warm_up(ours: Accelerated, shape: bool | Sequence[int]) -> None:
    if isinstance(shape, bool):
        ours.warm_up(1, None, USUAL_SIZE)
        return
    if len(shape) != 5:
        raise ValueError(f"warm_up must be True, or the noise's shape [B, F, C, H, W]; got {list(shape)}")
    batch, frames, _, height, width = shape
    ours.warm_up(batch, frames if ours.pipeline is None else None, (height, width))


def _refuse_without_cache(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("an accelerated generator needs kv_cache and crossattn_cache; else call specforce.restore")
