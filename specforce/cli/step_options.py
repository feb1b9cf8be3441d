"""The flags that choose which tokens skip which steps, for `generate` and `profile`."""

import argparse

from ..methods.recipe import BEST_REFRESH, FIRST_LAYER
from ..pipeline.method_spec import DEFAULT_SPEC, NO_REFRESH, TRAINING_FREE, MethodSpec
from . import options
from .options import flags


def add_arguments(parser: options.Parser) -> None:
    add = flags(parser, "skipping steps")
    about = "the verifier or method that saves steps (default: a plan of 2.5 steps, or a demo's calibrated thresholds)"
    options.add_method(add, about)
    add("--mean-steps STEPS", float, f"{options.MEAN_STEPS_HELP}. Needs no calibration")
    add("--budget SHARES", options.numbers, options.BUDGET_HELP)
    add("--redundancy X", float, "the training-free verifier's threshold after step 1 (default: the model's)")
    add("--stability X", float, "the training-free verifier's threshold after later steps (default: the model's)")
    about = f"keep committed tokens' keys fresh: maps from `specforce fit-refresh`, {FIRST_LAYER} or {NO_REFRESH}"
    add("--refresh FILE", str, f"{about}. Without FILE, the model's own maps if any", nargs="?", const=BEST_REFRESH)


def method_spec(args: argparse.Namespace) -> MethodSpec:
    """Return the method spec that the flags and the recipe name together."""
    has_budget = args.budget or args.mean_steps is not None
    thresholds = {name: value for name in TRAINING_FREE.entry.knobs if (value := getattr(args, name)) is not None}
    chosen = options.read_recipe(args, args.method) or (TRAINING_FREE if has_budget or thresholds else DEFAULT_SPEC)
    if args.refresh:
        chosen = chosen.with_refresh(args.refresh)
    for name, value in thresholds.items():
        if name not in chosen.entry.options:
            raise ValueError(f"--{name} needs the training-free verifier; got {chosen.name}")
        chosen = (chosen.without("keep") if chosen.recipe else chosen).updated(**{name: value})
    return chosen.with_budget(args.mean_steps, args.budget) if has_budget else chosen
