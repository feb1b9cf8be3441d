"""Train a drafter for t5-small's English to German on WordNet's example sentences, and time it on some held out.

python training/train_specdec.py /usr/share/wordnet FOLDER      # the data is Debian's wordnet-base
Each stage's result stays in FOLDER, and a second call goes on from there.
"""

import argparse
import copy
import json
import random
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from specforce import specdec
from specforce.evaluation.metrics import ratio_estimate
from specforce.jobs.environment import device_name, versions
from specforce.utils.files import write_json
from specforce.utils.progress import tracked

TARGET = "google-t5/t5-small"
TASK = "translate English to German: "
HELD_OUT = 200
LIMIT = 48


def as_sentence(example: str) -> str:
    stop = "" if example[-1] in "!?" else "."
    return example[0].upper() + example[1:] + stop


def read_sentences(wordnet: Path) -> list[str]:
    text = "".join((wordnet / f"data.{kind}").read_text() for kind in ("adj", "adv", "noun", "verb"))
    examples = {example.strip().rstrip(".") for example in re.findall(r'"([^"\n]+)"', text)}
    kept = sorted({as_sentence(example) for example in examples if 4 <= len(example.split()) <= 20})
    random.Random(0).shuffle(kept)
    return kept


def translate(target: Any, tokenizer: Any, sentences: list[str]) -> list[tuple[list[int], list[int]]]:
    """Return pairs of a source and the target's greedy output, made in bfloat16 for speed.

    Unfinished ones are dropped.
    """
    quick = copy.deepcopy(target).bfloat16()
    pairs = []
    sources = sorted(tokenizer([TASK + sentence for sentence in sentences]).input_ids, key=len)
    starts = range(0, len(sources), 256)
    for start in tracked(starts, len(starts), "translating", "batch"):
        batch = tokenizer.pad({"input_ids": sources[start : start + 256]}, return_tensors="pt")
        outputs = specdec.generate(quick, NoDrafter(), **batch, max_new_tokens=LIMIT)
        for source, output, length in zip(sources[start:], outputs.sequences.tolist(), outputs.lengths, strict=False):
            if length < LIMIT:
                pairs.append((source, output[: 1 + length]))
    return pairs


class NoDrafter:
    """A drafter that proposes nothing: greedy decoding in the same loop, which drops finished batch entries."""

    def start(self, source: object) -> Any:
        return lambda rows, prefix, lengths: prefix[:, :0]


def measure(target: Any, tokenizer: Any, drafter: specdec.Drafter, sentences: list[str]) -> dict[str, Any]:
    """Time each decoder in turn, one sentence at a time."""
    decoders = {"greedy, in our loop": (NoDrafter(), 1), "beta 1": (drafter, 1), "beta 3, tau 1": (drafter, 3)}
    greedy = []
    rows = {name: [] for name in decoders}
    for sentence in tracked([sentences[0], *sentences], len(sentences) + 1, "timing", "sentence"):
        inputs = tokenizer(TASK + sentence, return_tensors="pt")
        began = time.perf_counter()
        expected = target.generate(**inputs, max_new_tokens=LIMIT, do_sample=False, num_beams=1)
        greedy.append(time.perf_counter() - began)
        for name, (proposer, beta) in decoders.items():
            began = time.perf_counter()
            got = specdec.generate(target, proposer, **inputs, max_new_tokens=LIMIT, beta=beta)
            seconds = time.perf_counter() - began
            same = torch.equal(got.sequences, expected)
            rows[name].append((seconds, int(got.lengths), int(got.rounds), same))
    report = {}
    for name, row in rows.items():
        seconds, tokens, rounds, same = zip(*row[1:], strict=True)  # the first warmed up
        report[name] = {
            "tokens_a_sentence": statistics.fmean(tokens),
            "tokens_a_round": ratio_estimate(tokens, rounds),
            "speed_up": ratio_estimate(greedy[1:], seconds),
            "same_as_greedy": statistics.fmean(same),
        }
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--updates", type=int, default=3000)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    target = AutoModelForSeq2SeqLM.from_pretrained(TARGET)
    sentences = read_sentences(args.wordnet)
    data = args.folder / "pairs.json"
    weights = args.folder / "drafter.safetensors"

    began = time.perf_counter()
    if not data.exists():
        write_json(data, translate(target, tokenizer, sentences[HELD_OUT:]))
    pairs = json.loads(data.read_text())
    print(f"{len(pairs)} pairs after {(time.perf_counter() - began) / 60:.1f} min", flush=True)
    if not weights.exists():
        torch.manual_seed(0)
        counts = torch.tensor([token for _, output in pairs for token in output]).bincount()
        drafter = specdec.Drafter(target, k=6, width=256, vocabulary=(counts > 1).nonzero()[:, 0])
        losses = specdec.train_drafter(drafter, target, pairs, updates=args.updates, rate=2e-3, bfloat16=True)
        drafter.save(weights)
        minutes = (time.perf_counter() - began) / 60
        print(f"loss {statistics.fmean(losses[-100:]):.3f} after {minutes:.1f} min", flush=True)
    figures = measure(target, tokenizer, specdec.Drafter.load(weights, target), sentences[:HELD_OUT])
    report = {
        "version": 1,
        "device": device_name(target.device),
        "versions": versions(),
        "pairs": len(pairs),
        "decoders": figures,
    }
    write_json(args.folder / "specdec.json", report)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
