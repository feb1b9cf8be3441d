"""The release's saved streams, refresh maps and tuning record give what they gave it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from stored import FIRST, SECOND, pattern

from specforce import Engine, KVRefresh, Pipeline, Schedule, Window, load_model
from specforce.models.wan.tiny_decoder import random_decoder
from specforce.ops import tuning
from specforce.verifiers import FixedBudget, TrainingFree

RELEASED = load_file(SECOND / "outputs.safetensors")

pytestmark = pytest.mark.filterwarnings("error::UserWarning:specforce")


def the_rest(engine, name):
    id = engine.load(SECOND / f"{name}.safetensors")
    chunks = []
    while engine.streams:
        chunks.append(engine.step()[id])
    return chunks


def assert_same_frames(chunks, name):
    frames = torch.cat([chunk.frames for chunk in chunks], 1)
    torch.testing.assert_close(frames, RELEASED[name], atol=1, rtol=0)


@pytest.mark.parametrize("attention", ["auto", "int8"])
def test_a_stream_resumes(attention):
    options = {"window": Window(2, 1, 5, relative=True), "verifier": FixedBudget(TrainingFree())}
    engine = Engine(load_model(FIRST / "model"), size=(4, 4), attention=attention, **options)
    latents = torch.cat([chunk.latents for chunk in the_rest(engine, f"stream-{attention}")], 2)
    tolerance = 1e-4 if attention == "auto" else 2e-2
    torch.testing.assert_close(latents, RELEASED[f"stream-{attention}"], atol=tolerance, rtol=0)


def test_a_stream_of_the_demo_resumes():
    pipe = Pipeline.from_pretrained("demo")
    engine = pipe.engine(size=(4, 4), refresh=KVRefresh(), verifier=pipe.verifier)
    assert_same_frames(the_rest(engine, "stream-demo"), "stream-demo")


@pytest.mark.parametrize("name", ["stream-wan-1", "stream-wan", "stream-tiny"])
def test_a_decoder_resumes(name):
    """After one latent frame, which leaves Wan's VAE a state of another form, and after two."""
    pipe = Pipeline.from_pretrained(SECOND / "model", window=Window(1, 1, 3), schedule=Schedule.shifted())
    if name == "stream-tiny":
        pipe.codec = random_decoder()
    else:
        pytest.importorskip("diffusers")
    assert_same_frames(the_rest(pipe.engine(size=(2, 2), verifier=None), name), name)


def test_refresh_maps_give_what_they_gave():
    pipe = Pipeline.from_pretrained("demo")
    options = {"verifier": FixedBudget(pipe.verifier), "refresh": KVRefresh(SECOND / "refresh.safetensors")}
    latents = pipe("a red ball", noise=pattern(4, 1, 12, 6, 8, 8), **options).latents
    torch.testing.assert_close(latents, RELEASED["refreshed"], atol=1e-3, rtol=0)


def test_a_tuning_record_is_applied(monkeypatch):
    record = json.loads((SECOND / "tuning-a-card.json").read_text())
    monkeypatch.setenv("SPECFORCE_CACHE", str(SECOND))
    monkeypatch.setattr(tuning, "describe_card", lambda device: ("a card", 8))
    monkeypatch.setattr(tuning, "machine", lambda card, sms: record["machine"])
    applied = tuning.tuning_for.__wrapped__(torch.device("cpu"))
    assert applied.hopper_min_rows == {(torch.bfloat16, 128): 256}
    assert applied.few_row_tiles._asdict() == record["choices"]["few_row_tiles"]
    assert applied.attention_table[128, 1, 128, 240].backend == "cudnn"
