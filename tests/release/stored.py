"""The commands and calls with which the releases wrote their files: `first/` at 55e4a36, `second/` at a17be05, and
`third/` at ae07aab.

The timings in those files are no results.
"""

import contextlib
import io
import json
import shlex
from pathlib import Path

import torch

import specforce
from specforce import methods, specdec
from specforce.cli import main
from specforce.verifiers import Learned

SMALL = "--device cpu --dtype float32 --size 16x16 --frames 6"
COMMANDS = {
    "generate": f"generate {SMALL} --prompts prompts.txt --format safetensors --redundancy 0.3 -o videos",
    "eval": f"eval {SMALL} --videos 2 --calibration-videos 1 --mean-steps 2.5 --format none -o eval",
    "calibrate": f"calibrate {SMALL} --videos 2 --mean-steps 2.5 -o calibration.json",
    "train": f"train-verifier {SMALL} --architecture mlp --videos 2 --updates 4 --batch 1 -o verifier.safetensors",
}
JOURNALS = {
    "generate": "videos/.journal",
    "eval": "eval/.journal",
    "calibrate": "calibration.json.work",
    "train": "verifier.safetensors.work",
}
FIRST = Path(__file__).with_name("first")
SECOND = Path(__file__).with_name("second")
THIRD = Path(__file__).with_name("third")


def run(command):
    """The command's JSON report."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*shlex.split(command), "--json"])
    assert status == 0, f"specforce {command} ended with status {status}"
    return json.loads(printed.getvalue())


def pattern(*shape):
    """Inputs that depend on no random number generator."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square().sin().float().view(shape)


def text_model():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=12, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    target = T5ForConditionalGeneration(config).eval()
    target.get_input_embeddings().weight.data.copy_(pattern(12, 8))
    target.get_output_embeddings().weight.data.copy_(pattern(12, 8))
    return target


class Noting(Learned):
    def score(self, draft):
        self.scores = super().score(draft).clone()
        return self.scores.clone()


def head_scores(path):
    """What a head makes of the demo model's last judged draft. No token is committed before it."""
    pipe = specforce.Pipeline.from_pretrained("demo", device="cpu", dtype=torch.float32)
    verifier = Noting(path, epsilon=-1e3)
    pipe("a red ball", frames=6, size=(8, 8), noise=pattern(4, 1, 12, 6, 8, 8), verifier=verifier)
    return verifier.scores


def demo_head_scores(folder):
    return head_scores(Path(specforce.__file__).parent / "pipeline/weights/demo/verifier.safetensors")


def verifier_scores(folder):
    return head_scores(folder / "verifier.safetensors")


def demo_predictor_latents(folder):
    pipe = specforce.Pipeline.from_pretrained("demo", device="cpu", dtype=torch.float32)
    method = methods.DisCa(folder / "predictor.safetensors")
    return pipe("a red ball", noise=pattern(4, 1, 12, 6, 8, 8), method=method).latents


def predictor_latents(folder):
    model = specforce.load_model(folder / "model", device="cpu", dtype=torch.float32)
    method = methods.ATC(folder / "predictor.safetensors")
    noise = pattern(4, 1, 2, 6, 4, 4)
    return specforce.generate(model, pattern(1, 3, 4), frames=6, size=(4, 4), noise=noise, method=method).latents


@torch.no_grad()
def drafter_logits(folder):
    from specforce.specdec.drafter import Source

    drafter = specdec.Drafter.load(folder / "drafter.safetensors", text_model())
    ids = torch.tensor([[3, 4, 5]])
    source = Source(ids, ids > 0, pattern(1, 3, 8))
    return drafter.logits(drafter(drafter.encode(source), source.mask, ids, torch.tensor([2])))


OUTPUTS = {output.__name__: output for output in (demo_head_scores, verifier_scores, predictor_latents, drafter_logits)}
