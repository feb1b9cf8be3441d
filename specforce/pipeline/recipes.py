"""Turning a recipe into keywords of `generate`. As in the commands, `MethodSpec` parses the recipe's options."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from ..context import parse
from ..engine import Generator, Schedule
from ..methods.catalogue import Target
from ..methods.recipe import Recipe
from ..models.families import FAMILIES, PRESETS
from ..models.family import Preset
from ..utils.files import content_digest, open_tensors
from ..verifiers import SafePlan, Verifier
from .method_spec import MethodSpec

HEAD = "verifier.safetensors"
REFRESH_MAPS = "refresh.safetensors"


def recipe_keywords(recipe: Recipe, target: Target, other_weights: bool = False) -> dict[str, Any]:
    """Return the recipe's settings as keywords of `generate`. Its `precision` belongs to loading the model."""
    recipe.check(target.model, other_weights, target.later_steps)
    spec = replace(MethodSpec.of(recipe), recipe=None)  # or `keywords` would hash the model's weights again
    try:
        keywords = spec.keywords(target, other_weights)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the options in {recipe.path} cannot be applied: {error}") from None
    if not spec.clean_pass:
        keywords["clean_pass"] = False
    return keywords | {"context": [parse(text) for text in recipe.context], "attention": recipe.attention}


def keywords_for_model(
    recipe: Recipe, model: Generator, schedule: Schedule | None, other_weights: bool = False
) -> dict[str, Any]:
    """Return `recipe_keywords` for a model without a pipeline. The recipe tells which preset's defaults apply.

    schedule:  None if it is not known yet, as in a loop that the caller owns
    """
    preset = _preset_of(recipe, model)
    target = target_for(model, preset, schedule or preset.schedule)
    if schedule is None:
        target = replace(target, steps=recipe.steps or target.steps, later_steps=None)
    return recipe_keywords(recipe, target, other_weights)


def target_for(model: Generator, preset: Preset, schedule: Schedule) -> Target:
    def load_beside(name: str) -> Generator:
        return _load(name, content_digest(name), model.device, model.dtype)

    return Target(
        model=model,
        steps=schedule.steps,
        later_steps=schedule.later_steps,
        preset=preset,
        verifier=default_verifier(preset),
        head=shipped(preset, HEAD),
        refresh_maps=shipped(preset, REFRESH_MAPS),
        load_model=load_beside,
    )


def default_verifier(preset: Preset) -> Verifier:
    return preset.verifier if preset.calibrated else SafePlan(preset.verifier)


def shipped(preset: Preset, name: str) -> Path | None:
    """Return the file of this name that comes with the preset inside this package, if there is one."""
    return preset.folder / name if preset.folder and (preset.folder / name).is_file() else None


def _preset_of(recipe: Recipe, model: Generator) -> Preset:
    """Return the recipe's preset.

    A demo is found by its weights, so its maps do not depend on how its name was typed.
    """
    for preset in PRESETS.values():
        maps = shipped(preset, REFRESH_MAPS)
        if maps and open_tensors(maps).metadata()["fingerprint"] == recipe.identity.get("fingerprint"):
            return preset
    unnamed = next((family.default for family in FAMILIES if family.owns(model.config)), Preset())
    return PRESETS.get(str(recipe.identity.get("model")).lower(), unnamed)


@lru_cache(1)  # calibration builds a method anew for each trial
def _load(name: str, digest: str, device: torch.device, dtype: torch.dtype) -> Generator:
    from .pipeline import Pipeline  # imported here to avoid a cycle

    unused = Preset()  # the model runs on its caller's window and schedule
    pipe = Pipeline.from_pretrained(name, device=device, dtype=dtype, window=unused.window, schedule=unused.schedule)
    return pipe.model
