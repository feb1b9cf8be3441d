"""The commands that study a model on many videos. Each calls its function, and resumes when it is run again."""

import argparse
import re
import warnings
from collections.abc import Callable
from typing import Any

from ..evaluation import calibrate
from ..evaluation.evaluating import LEVELS, WRITTEN_FILES, evaluate
from ..learning import fit_refresh, train_predictor, train_verifier
from ..methods.predictors import KINDS
from ..methods.recipe import BEST_REFRESH, FIRST_LAYER
from ..pipeline.method_spec import NO_REFRESH
from ..verifiers.learned import ARCHITECTURES
from . import options
from .options import count, flags, positive

MODEL_FLAGS = re.compile(r"--(model|weights|lora|base|entry|num-heads|(first-)?timesteps|shift|window|dtype)")


class Study:
    def __init__(self, function: Callable[..., Any], own_flags: Callable[..., None], example: str) -> None:
        self.function = function
        self.own_flags = own_flags
        self.compares = function in (calibrate, evaluate)
        self.__doc__ = own_flags.__doc__
        self.EXAMPLE = example

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        self.own_flags(parser, flags(parser, self.function))
        options.add_arguments(parser, self.function, decoder=self.compares)

    def run(self, args: argparse.Namespace) -> int:
        policy = options.read_recipe(args, getattr(args, "method", None))
        outputs = [args.output]
        if self.function is evaluate:
            outputs = [file for pattern in WRITTEN_FILES for file in args.output.glob(pattern)]
            args.methods = [policy, *(args.methods or ())] if policy else args.methods
            words = filter(MODEL_FLAGS.match, args.words)  # each has a value, in the same word or the next
            args.model_flags = [word if "=" in word else f"{word}={next(args.words)}" for word in words]
        elif self.function is fit_refresh and policy and "keep" in policy.options:
            args.keep = args.keep or (None if args.mean_steps else policy.options["keep"])
        elif policy and policy.recipe:
            warnings.warn(f"this command chooses its own steps, in place of the recipe's {policy.text()}", stacklevel=1)
        options.guard(args, *outputs)
        options.show(args, options.call(args, self.function, self.compares), f"saved to {args.output}")
        return 0


def _calibrate(parser: argparse.ArgumentParser, add: Callable[..., None]) -> None:
    """Search for the best plan and refresh, or for a method's thresholds, and save them for `--recipe`."""
    wanted = flags(parser.add_mutually_exclusive_group(required=True))
    wanted("--mean-steps STEPS", float, "a token's, in the chunks after the first")
    wanted("--full PASSES", positive, "or the full passes of a whole video")
    wanted("--max-error ERROR", positive, "or the cheapest recipe whose error is at most this")
    add("--consider OPTION", str, "also try a context policy, fp8 or int8; repeat it for more", action="append")
    add(
        "--refresh FILE",
        str,
        f"maps to try, {FIRST_LAYER} or {NO_REFRESH} (default: the model's own, or its first layer)",
    )
    options.add_method(parser, "find its thresholds, in place of a plan")
    add("--ratio X", positive, "the training-free verifier's stability over its redundancy (default: the model's)")
    add("--videos N", count, "in each trial; further ones check the result")
    add("-o --output FILE", options.path, "the recipe")


def _evaluate(parser: argparse.ArgumentParser, add: Callable[..., None]) -> None:
    """What verifiers and methods gain and lose, beside baselines of equal cost. Run it again to resume."""
    options.add_method(parser, "a row; repeat it for more", dest="methods", action="append")
    about = f"each row without a threshold is calibrated to each (default: {LEVELS[0]},{LEVELS[1]} for four steps)"
    add("--mean-steps LIST", options.numbers, about)
    add("--videos N", count, "going round the prompts (default: one a prompt)")
    add("--calibration-videos N", count, "with seeds of their own")
    about = f"a second row for each token-wise verifier, with fitted maps, {FIRST_LAYER} or {NO_REFRESH}"
    add("--refresh FILE", str, f"{about} (default: the model's own maps, if any)", nargs="?", const=BEST_REFRESH)
    add("--quality MODULE:FUNCTION", str, "from frames and prompt to a value a frame; repeat it", action="append")
    add("--lpips", bool, "add LPIPS, which needs the lpips package and its download")
    add("--format", ("mp4", "gif", "none"), "of the videos (default: mp4 with PyAV, else gif)")
    add("--side-by-side N", int, "how many videos of each row are shown so too")
    add("-o --output FOLDER", options.path, "for the report and the videos")


def _train_verifier(parser: argparse.ArgumentParser, add: Callable[..., None]) -> None:
    """Train the learned verifier on a frozen generator's rollouts. Run it again to resume."""
    add("--architecture", ARCHITECTURES, "mlp is the per-token ablation")
    add("--epsilon X", positive, "the rollouts' threshold")
    add("--on-policy", bool, "then train as long again, with the head's own sparse rollouts added")
    _training(add)


def _train_predictor(parser: argparse.ArgumentParser, add: Callable[..., None]) -> None:
    """Train a predictor for the methods DisCa and ATC. Run it again to resume."""
    add("--kind", KINDS, "the method and what its predictor sees")
    add("--own-rounds N", count, "then train as long again on its own rollouts, renewed N times")
    _training(add)


def _fit_refresh(parser: argparse.ArgumentParser, add: Callable[..., None]) -> None:
    """Fit the maps that keep committed tokens' keys and values fresh, for `--refresh`. Run it again to resume."""
    budget = flags(parser.add_mutually_exclusive_group(), fit_refresh)
    budget("--mean-steps STEPS", positive, "of the rollouts")
    budget("--budget SHARES", options.numbers, "or their plan, such as 0.15,0.25,0.6", dest="keep")
    add("--rank N", count, "at most 256 (default: a sixth of the width, and at least 32)")
    _training(add, by_updates=False)


def _training(add: Callable[..., None], by_updates: bool = True) -> None:
    if by_updates:
        add("--updates N", count, "of the weights")
        add("--batch N", count, "samples in each")
        add("--rate X", positive, "the learning rate")
    add("--videos N", count, "rollouts to learn from")
    add("-o --output FILE", options.ending(".safetensors"), "for the weights")


REAL = "--model longlive --prompts prompts.txt"
STUDIES = {
    "calibrate": Study(calibrate, _calibrate, f"specforce calibrate {REAL} --mean-steps 2 -o recipe.json"),
    "train-verifier": Study(train_verifier, _train_verifier, f"specforce train-verifier {REAL} -o head.safetensors"),
    "train-predictor": Study(train_predictor, _train_predictor, "specforce train-predictor --kind atc-chunk --batch 4"),
    "fit-refresh": Study(fit_refresh, _fit_refresh, f"specforce fit-refresh {REAL} -o refresh.safetensors"),
    "eval": Study(evaluate, _evaluate, "specforce eval --mean-steps 1.7,2.5 --method training-free --method teacache"),
}
