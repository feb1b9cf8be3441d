"""Train a predictor for the methods DisCa and ATC. Run it again to resume."""

import argparse

from ..learning import train_predictor
from ..methods.predictors import KINDS
from . import loading, options

EXAMPLE = "specforce train-predictor --kind atc-chunk --own-rounds 2 --batch 4 --rate 3e-3 -o atc.safetensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.flags(parser, train_predictor)
    add("--kind", KINDS, "the method and what its predictor sees")
    add("--own-rounds N", options.count, "then train as long again on its own rollouts, renewed N times")
    loading.add_training(parser, train_predictor)


def run(args: argparse.Namespace) -> int:
    return loading.run_into_file(args, train_predictor)
