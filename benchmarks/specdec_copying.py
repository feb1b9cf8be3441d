"""Time `CopyDrafter` against transformers' greedy search on bart-large-cnn: python benchmarks/specdec_copying.py

The model copies long spans of the articles, and only scraps of the notes. Both files were written for this benchmark.
In the worst case it is forbidden to repeat any two tokens of an article, so that nearly every draft is wrong.
The decoders take turns on each text, and times include the encoder. The result is CSV.
"""

import argparse
import csv
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from specforce import specdec
from specforce.evaluation.metrics import ratio_estimate

TARGET = "facebook/bart-large-cnn"
TEXTS = Path(__file__).parent / "texts"
CASES = {  # each case's file, and its encoder_no_repeat_ngram_size
    "articles": ("articles.txt", 0),
    "notes": ("notes.txt", 0),
    "articles, copying forbidden": ("articles.txt", 2),
}
LIMIT = 128
GREEDY = "greedy search"


class Run(NamedTuple):
    tokens: list[int]
    passes: int
    seconds: float


def decoders(target: Any) -> dict[str, Callable[..., Any]]:
    ours = partial(specdec.generate, target, beta=1)
    return {
        GREEDY: partial(target.generate, num_beams=1, do_sample=False, return_dict_in_generate=True),
        "adaptive": partial(ours, specdec.CopyDrafter()),
        "always 8 tokens": partial(ours, specdec.CopyDrafter(k=8), adaptive=False),
    }


def timed(decode: Callable[..., Any], inputs: Any, clock: Callable[[], float]) -> Run:
    began = clock()
    result = decode(**inputs, max_new_tokens=LIMIT)
    tokens = result.sequences[0, 1:].tolist()
    seconds = clock() - began
    return Run(tokens, int(result.rounds) if isinstance(result, specdec.Decoded) else len(tokens), seconds)


def figures(runs: list[Run], greedy: list[Run]) -> dict[str, Any]:
    pairs = list(zip(runs, greedy, strict=True))
    speed_up = ratio_estimate([run.seconds for run in greedy], [run.seconds for run in runs])
    tokens = sum(len(run.tokens) for run in runs)
    return {
        "runs": len(runs),
        "same_as_greedy": sum(run.tokens == other.tokens for run, other in pairs),
        "tokens": tokens,
        "tokens_a_pass": f"{tokens / sum(run.passes for run in runs):.2f}",
        "seconds": f"{sum(run.seconds for run in runs):.1f}",
        "speed_up": f"{speed_up['mean']:.3f}",
        "standard_error": f"{speed_up['error']:.3f}",
        "least_speed_up": f"{min(other.seconds / run.seconds for run, other in pairs):.3f}",
    }


def main(device: str, cpu_time: bool) -> None:
    clock = time.process_time if cpu_time else time.perf_counter
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    target = AutoModelForSeq2SeqLM.from_pretrained(TARGET, dtype=torch.float32).to(device)
    decode = decoders(target)
    names = list(decode)
    for name in names:
        decode[name](**tokenizer("A warm start.", return_tensors="pt").to(device), max_new_tokens=4)

    rows = []
    for case, (file, forbidden) in CASES.items():
        target.generation_config.encoder_no_repeat_ngram_size = forbidden
        runs: dict[str, list[Run]] = {name: [] for name in names}
        for text in (TEXTS / file).read_text("utf-8").strip().split("\n\n"):
            inputs = tokenizer(text, return_tensors="pt").to(device)
            for name in names:
                runs[name].append(timed(decode[name], inputs, clock))
            names.reverse()  # so that a drift in the machine's speed favours none
        rows += [{"texts": case, "decoder": name, **figures(runs[name], runs[GREEDY])} for name in decode]
    table = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    table.writeheader()
    table.writerows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="the device to run on (default: cpu)")
    parser.add_argument("--cpu-time", action="store_true", help="time by CPU seconds, for one thread on a busy machine")
    main(**vars(parser.parse_args()))
