"""Fit the maps that keep committed tokens' keys and values fresh, for `--refresh`. Run it again to resume."""

import argparse

from ..learning import fit_refresh
from . import loading, options

EXAMPLE = "specforce fit-refresh --model longlive --prompts prompts.txt -o refresh.safetensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.flags(parser, fit_refresh)
    add("--mean-steps STEPS", options.positive, "of the rollouts")
    add("--rank N", options.count, "at most 256 (default: a sixth of the width, and at least 32)")
    loading.add_training(parser, fit_refresh)


def run(args: argparse.Namespace) -> int:
    return loading.run_into_file(args, fit_refresh)
