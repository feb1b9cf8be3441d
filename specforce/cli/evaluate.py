"""What verifiers and methods gain and lose, beside baselines of equal cost. Run it again to resume."""

import argparse

from ..evaluation.evaluating import LEVELS, NO_REFRESH, WRITTEN_FILES, evaluate
from ..pipeline.policies import BEST_REFRESH, FIRST_LAYER
from . import loading, options
from .options import count

EXAMPLE = "specforce eval --mean-steps 1.7,2.5 --method training-free --method teacache:schedule=Fxxx -o eval"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.flags(parser, evaluate)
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
    loading.add_arguments(parser, evaluate, decoder=True)


def run(args: argparse.Namespace) -> int:
    options.guard(args, *(file for pattern in WRITTEN_FILES for file in args.output.glob(pattern)))
    options.show(args, loading.call(args, evaluate), f"saved to {args.output}")
    return 0
