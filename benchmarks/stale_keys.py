"""How much of the error do stale keys cause, and how much does a refresh remove? python benchmarks/stale_keys.py MODEL

Each row denoises the third chunk of a dense rollout, with its history and its noise. Every row commits the same tokens:
those that the default verifier chose without a refresh. The result is CSV.
"""

import argparse
import csv
import sys
from collections import defaultdict

from specforce import KVRefresh, Pipeline, Schedule
from specforce.engine.video import Video
from specforce.evaluation.metrics import chunk_error, estimate, ratio_estimate
from specforce.sampling.oracle import with_fresh_keys
from specforce.sampling.sampler import Denoised, Method, Noise
from specforce.sampling.speculative import SpeculativeForcing
from specforce.verifiers import FixedDepths

CHUNKS = 3


class SameDepths(Method):
    """The dense sampler. On the last chunk it also records the error of each way to treat committed tokens' keys."""

    def __init__(self, pipe: Pipeline) -> None:
        self.verifier = pipe.verifier
        self.refreshes = {"stale": None, "first layer": KVRefresh(), "fitted maps": KVRefresh(pipe.refresh_maps)}
        self.errors: dict[str, list[float]] = defaultdict(list)
        self.steps: list[float] = []

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        dense = SpeculativeForcing(None).denoise(video, noise, schedule)
        if video.start < (CHUNKS - 1) * video.window.chunk:
            return dense
        depths = SpeculativeForcing(self.verifier).denoise(video, noise, schedule).depths
        self.steps.append(float(depths.double().mean()))
        replay = FixedDepths(depths.repeat(1, CHUNKS, 1, 1))
        for name, refresh in self.refreshes.items():
            latents = SpeculativeForcing(replay, refresh).denoise(video, noise, schedule).latents
            self.errors[name].append(chunk_error(latents, dense.latents))
        fresh = with_fresh_keys(video, noise, schedule, replay)
        self.errors["all recomputed"].append(chunk_error(fresh.latents, dense.latents))
        return dense


def main(model: str, videos: int) -> None:
    pipe = Pipeline.from_pretrained(model)
    probe = SameDepths(pipe)
    for number in range(videos):
        prompt = pipe.prompts[number % len(pipe.prompts)]
        pipe(prompt, frames=CHUNKS * pipe.window.chunk, seed=1000 + number, method=probe)

    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["keys", "mean_steps", "error", "standard_error", "over_stale", "over_stale_standard_error"])
    for name, errors in probe.errors.items():
        error = estimate(errors)
        ratio = ratio_estimate(errors, probe.errors["stale"])
        figures = estimate(probe.steps)["mean"], error["mean"], error["error"], ratio["mean"], ratio["error"]
        table.writerow([name, *(f"{figure:.3f}" for figure in figures)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("demo", "demo-pan"))
    parser.add_argument("--videos", type=int, default=24)
    main(**vars(parser.parse_args()))
