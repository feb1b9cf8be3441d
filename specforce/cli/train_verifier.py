"""Train the learned verifier on a frozen generator's rollouts. Run it again to resume."""

import argparse

from ..learning import train_verifier
from ..verifiers.learned import ARCHITECTURES
from . import loading, options

EXAMPLE = "specforce train-verifier --model longlive --prompts prompts.txt -o verifier.safetensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.flags(parser, train_verifier)
    add("--architecture", ARCHITECTURES, "mlp is the per-token ablation")
    add("--epsilon X", options.positive, "the rollouts' threshold")
    add("--on-policy", bool, "then train as long again, with the head's own sparse rollouts added")
    loading.add_training(parser, train_verifier)


def run(args: argparse.Namespace) -> int:
    return loading.run_into_file(args, train_verifier)
