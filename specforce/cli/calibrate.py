"""Find the thresholds that give a wanted mean of steps, and save them for `generate --calibration`."""

import argparse

from ..evaluation import calibrate
from . import loading, options
from .options import flags, positive

EXAMPLE = "specforce calibrate --model longlive --prompts prompts.txt --mean-steps 2 -o calibration.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags(parser.add_mutually_exclusive_group(required=True))
    add("--mean-steps STEPS", float, "a token's, in the chunks after the first")
    add("--full PASSES", positive, "or the full passes of a whole video")
    add = flags(parser, calibrate)
    options.add_method(parser, "what to calibrate (default: training-free)")
    add("--ratio X", positive, "the training-free verifier's stability over its redundancy (default: the model's)")
    add("--videos N", options.count, "in each trial; half as many again check it")
    add("-o --output FILE", options.path, "the calibration")
    loading.add_arguments(parser, calibrate, decoder=True)


def run(args: argparse.Namespace) -> int:
    return loading.run_into_file(args, calibrate)
