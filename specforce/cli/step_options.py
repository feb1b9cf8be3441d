"""The flags that choose which tokens skip which steps, for `generate` and `profile`."""

import argparse

from ..methods.recipe import BEST_REFRESH, FIRST_LAYER
from ..pipeline.method_spec import DEFAULT_SPEC, NO_REFRESH, TRAINING_FREE, MethodSpec
from . import options
from .options import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what saves steps")
    add = flags(group)
    options.add_method(group, "by default a plan of 2.5 steps, or a demo's calibrated thresholds")
    add("--mean-steps STEPS", float, "denoising steps per token after the first chunk; it needs no calibration")
    add("--budget SHARES", options.numbers, "or the share of the tokens in each later step, such as 0.15,0.25,0.6")
    add("--redundancy X", float, "the training-free threshold of step 1 (default: the model's)")
    add("--stability X", float, "and that of later steps")
    about = f"keep committed tokens' keys fresh: maps from `specforce fit-refresh`, {FIRST_LAYER} or {NO_REFRESH}"
    add("--refresh FILE", str, f"{about}. Without FILE, the model's own maps if any", nargs="?", const=BEST_REFRESH)


def policy(args: argparse.Namespace) -> MethodSpec:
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
