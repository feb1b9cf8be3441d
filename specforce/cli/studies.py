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
TRAINING = "training"  # a heading in `--help`


class Study:
    """A subcommand that loads a model and calls `function`.

    own_flags:  adds the flags that only this command has. Its docstring is the command's description
    most_used:  the flags that the help lists first, beside those that every study lists there
    """

    def __init__(
        self, function: Callable[..., Any], own_flags: Callable[..., None], most_used: str, usage: str, example: str
    ) -> None:
        self.function = function
        self.own_flags = own_flags
        self.compares = function in (calibrate, evaluate)
        self.__doc__ = own_flags.__doc__
        self.MOST_USED = ("--model", "--prompts", "--videos", "--output", *most_used.split())
        self.USAGE = f"{usage} [--model MODEL] [options]"
        self.EXAMPLE = example

    def add_arguments(self, parser: options.Parser) -> None:
        self.own_flags(parser)
        options.add_arguments(parser, self.function, decoder=self.compares)

    def run(self, args: argparse.Namespace) -> int:
        spec = options.read_recipe(args, getattr(args, "method", None))
        outputs = [args.output]
        if self.function is evaluate:
            outputs = [file for pattern in WRITTEN_FILES for file in args.output.glob(pattern)]
            args.methods = [spec, *(args.methods or ())] if spec else args.methods
            words = filter(MODEL_FLAGS.match, args.words)  # each flag has a value, in the same word or the next
            args.model_flags = [word if "=" in word else f"{word}={next(args.words)}" for word in words]
        elif self.function is fit_refresh and spec and "keep" in spec.options:
            args.keep = args.keep or (None if args.mean_steps else spec.options["keep"])
        elif spec and spec.recipe:
            warnings.warn(f"this command chooses its own steps, in place of the recipe's {spec.text()}", stacklevel=1)
        options.guard(args, *outputs)
        options.show(args, options.call(args, self.function, self.compares), f"saved to {args.output}")
        return 0


def _calibrate(parser: options.Parser) -> None:
    """Search for the best step plan and KV refresh, or for a method's thresholds, and save them for `--recipe`."""
    aim = flags(parser, options.MOST_USED, exclusive=True, required=True)
    aim("--mean-steps STEPS", float, f"aim for this many {options.MEAN_STEPS_HELP}")
    aim("--full PASSES", positive, "aim for this many full passes over a whole video")
    aim("--max-error ERROR", positive, "aim for the cheapest recipe whose error is at most this")

    add = flags(parser, "the search", calibrate)
    about = "an approximation to try too: a context policy, fp8 or int8. Repeat the flag for several"
    add("--consider OPTION", str, about, action="append")
    about = f"the KV refresh to try: a file of maps, {FIRST_LAYER} or {NO_REFRESH}"
    add("--refresh FILE", str, f"{about} (default: the model's own maps, or else {FIRST_LAYER})")
    options.add_method(add, "find this method's thresholds, in place of a step plan")
    add("--ratio X", positive, "the training-free verifier's ratio of stability to redundancy (default: the model's)")
    add("--videos N", count, "videos in each trial; further, held-out videos check the result")
    add("-o --output FILE", options.path, "the recipe file to write")


def _evaluate(parser: options.Parser) -> None:
    """Measure the speed and error of verifiers and methods, beside baselines of equal cost. Run it again to resume."""
    add = flags(parser, "the evaluation", evaluate)
    options.add_method(add, "a method to evaluate; repeat the flag for several", dest="methods", action="append")
    about = f"{options.MEAN_STEPS_HELP}. Each method that is given no threshold is calibrated to each value"
    add("--mean-steps LIST", options.numbers, f"{about} (default: {LEVELS[0]},{LEVELS[1]} for four steps)")
    add("--videos N", count, "videos to evaluate on, cycling through the prompts (default: one per prompt)")
    add("--calibration-videos N", count, "videos to calibrate thresholds on, which have seeds of their own")
    about = f"also evaluate each token-wise verifier with a KV refresh: fitted maps, {FIRST_LAYER} or {NO_REFRESH}"
    add("--refresh FILE", str, f"{about} (default: the model's own maps, if any)", nargs="?", const=BEST_REFRESH)
    about = "a quality metric: a function of (frames, prompt) that returns a value per frame. May be repeated"
    add("--quality MODULE:FUNCTION", str, about, action="append")
    add("--lpips", bool, "also measure LPIPS, which needs the lpips package and its download")

    add = flags(parser, options.OUTPUT, evaluate)
    add("--format", ("mp4", "gif", "none"), "the format of the saved videos (default: mp4 with PyAV, else gif)")
    add("--side-by-side N", int, "how many of each method's videos to also save beside the every-step video")
    add("-o --output FOLDER", options.path, "the folder for the report and the videos")


def _train_verifier(parser: options.Parser) -> None:
    """Train the learned verifier on a frozen generator's rollouts. Run it again to resume."""
    add = flags(parser, TRAINING, train_verifier)
    add("--architecture", ARCHITECTURES, "the verifier head's architecture; mlp is the per-token ablation")
    add("--epsilon X", positive, "the commit threshold in the training rollouts")
    add("--on-policy", bool, "train for a second round of equal length, adding the head's own sparse rollouts")
    _training(add)


def _train_predictor(parser: options.Parser) -> None:
    """Train a predictor for the methods DisCa and ATC. Run it again to resume."""
    add = flags(parser, TRAINING, train_predictor)
    add("--kind", KINDS, "the method that the predictor is for and, for ATC, how much of the previous chunk it sees")
    add("--own-rounds N", count, "train as long again on the predictor's own rollouts, regenerated N times")
    _training(add)


def _fit_refresh(parser: options.Parser) -> None:
    """Fit the maps that keep committed tokens' keys and values fresh, for `--refresh`. Run it again to resume."""
    budget = flags(parser, options.MOST_USED, fit_refresh, exclusive=True)
    budget("--mean-steps STEPS", positive, f"{options.MEAN_STEPS_HELP}, in the rollouts that the maps are fitted on")
    budget("--budget SHARES", options.numbers, f"fit on rollouts under {options.BUDGET_HELP}", dest="keep")
    add = flags(parser, TRAINING, fit_refresh)
    add("--rank N", count, "the rank of the maps (default: a sixth of the model's width, between 32 and 256)")
    _training(add, by_updates=False)


def _training(add: Callable[..., None], by_updates: bool = True) -> None:
    if by_updates:
        add("--updates N", count, "optimiser steps")
        add("--batch N", count, "samples in each optimiser step")
        add("--rate X", positive, "the learning rate")
    add("--videos N", count, "rollouts to learn from")
    add("-o --output FILE", options.ending(".safetensors"), "the .safetensors file to write the weights to")


REAL = "--model longlive --prompts prompts.txt"
STUDIES = {
    "calibrate": Study(
        calibrate,
        _calibrate,
        most_used="--consider",
        usage="(--mean-steps STEPS | --full PASSES | --max-error ERROR)",
        example=f"specforce calibrate {REAL} --mean-steps 2 -o recipe.json",
    ),
    "train-verifier": Study(
        train_verifier,
        _train_verifier,
        most_used="--updates",
        usage="[-o FILE]",
        example=f"specforce train-verifier {REAL} -o head.safetensors",
    ),
    "train-predictor": Study(
        train_predictor,
        _train_predictor,
        most_used="--kind --updates",
        usage="[--kind KIND]",
        example="specforce train-predictor --kind atc-chunk --batch 4",
    ),
    "fit-refresh": Study(
        fit_refresh,
        _fit_refresh,
        most_used="",
        usage="[-o FILE]",
        example=f"specforce fit-refresh {REAL} -o refresh.safetensors",
    ),
    "eval": Study(
        evaluate,
        _evaluate,
        most_used="--method --mean-steps",
        usage="[--method SPEC] [--mean-steps LIST]",
        example="specforce eval --mean-steps 1.7,2.5 --method training-free --method teacache",
    ),
}
