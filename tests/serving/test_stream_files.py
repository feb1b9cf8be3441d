"""Suspending a stream and resuming it."""

from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import DEVICE, TINY, assert_near, python, randn

from specforce import Engine, Window, generate
from specforce.models.families import random_model
from specforce.verifiers import FixedBudget, TrainingFree

OPTIONS = {"size": (4, 6), "window": Window(2, 1, 5, relative=True), "verifier": FixedBudget(TrainingFree())}
OPTIONS["backend"] = "triton" if DEVICE == "cuda" else "torch"
RESUME = """
import sys, torch
from specforce import *
from specforce.models.wan.config import WanConfig
from specforce.models.families import random_model
from specforce.verifiers import *
torch.set_num_threads({threads})
engine = Engine(random_model({config!r}, device={device!r}), **{options!r})
id = engine.load(sys.argv[1])
torch.save([engine.step()[id].latents for _ in range(3)], sys.argv[2])
assert not engine.streams
"""


@pytest.fixture
def saved(model, tmp_path):
    with Engine(model, **OPTIONS) as engine:
        id = engine.add(randn(1, 3, 10))
        engine.step()
        engine.save(id, tmp_path / "stream.safetensors")
    return tmp_path / "stream.safetensors"


def test_another_process_goes_on_bit_for_bit(model, tmp_path):
    engine = Engine(model, **OPTIONS)
    id = engine.add({0: randn(1, 3, 10), 12: randn(1, 2, 10)}, seed=1 << 70, frames=14)
    for _ in range(4):
        engine.step()
    engine.switch(id, randn(1, 4, 10))
    engine.save(id, tmp_path / "stream")
    want = [engine.step()[id].latents for _ in range(3)]

    script = RESUME.format(threads=torch.get_num_threads(), config=TINY, device=DEVICE, options=OPTIONS)
    done = python("-W", "error::UserWarning", "-c", script, tmp_path / "stream", tmp_path / "got")
    assert done.returncode == 0, done.stderr
    assert torch.equal(torch.cat(torch.load(tmp_path / "got")), torch.cat(want))


@pytest.mark.parametrize("keep_sink", [True, False])
def test_a_stream_suspended_at_every_chunk_equals_one_that_never_was(model, tmp_path, keep_sink):
    prompts, chunks = {0: randn(1, 3, 10), 8: randn(1, 2, 10)}, []
    engine = Engine(model, keep_sink=keep_sink, **OPTIONS)
    id = engine.add(prompts, frames=14)
    while engine.streams:
        engine.save(id, tmp_path / "stream")
        engine.remove(id)
        id = engine.load(tmp_path / "stream")
        chunks.append(engine.step()[id].latents)
    assert_near(torch.cat(chunks, 2), generate(model, prompts, frames=14, keep_sink=keep_sink, **OPTIONS).latents, 2e-5)


def test_the_file_stops_growing_once_the_window_is_full(model, tmp_path):
    engine, sizes = Engine(model, **OPTIONS), []
    id = engine.add(randn(1, 1, 10))
    for number in range(8):
        engine.save(id, tmp_path / "stream")
        sizes.append((tmp_path / "stream").stat().st_size)
        engine.switch(id, randn(1, 2 + number, 10))
        engine.step()
    assert sizes[0] < sizes[1] < sizes[2] < sizes[3] and len(set(sizes[3:])) == 1


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda: random_model(TINY, seed=1, device=DEVICE), {}, "the model's weights"),
        (lambda: random_model(replace(TINY, num_layers=1), device=DEVICE), {}, "num_layers is 2 there and 1 here"),
        (lambda: random_model(TINY, device=DEVICE, dtype=torch.bfloat16), {}, "dtype is torch.float32 there"),
        (None, {"size": (6, 4)}, r"the size is \(4, 6\) there and \(6, 4\) here"),
        (None, {"window": Window(2, 1, 5)}, "the window is .*relative=True.* there"),
        (None, {"attention": "int8", "backend": "torch"}, "the cache is float"),
        (None, {"max_frames": 2}, "at frame 2, and this engine's max_frames is 2"),
    ],
)
def test_another_model_or_shape_is_refused_by_name(model, saved, make, options, message):
    engine = Engine(make() if make else model, **OPTIONS | options)
    with pytest.raises(ValueError, match=message):
        engine.load(saved)
    assert not engine.streams


def test_other_settings_are_named_in_a_warning(model, saved):
    engine = Engine(model, **OPTIONS | {"verifier": FixedBudget(TrainingFree(), (0.5, 0.2, 0.1))})
    with pytest.warns(UserWarning, match=r"keep.0 is 0.4 there and 0.5 here"):
        id = engine.load(saved)
    assert engine.step()[id].start == 2


@pytest.mark.parametrize(
    "tensors, metadata, message",
    [
        ({}, {"version": "2"}, "upgrade specforce"),
        ({}, {"format": "specforce-latents"}, "must have the format specforce-stream"),
        ({}, {"identity": "[1"}, "damaged metadata"),
        ({"position": torch.tensor([3, 0])}, {}, "no stream is at frame 3"),
        ({"position": torch.tensor([2, -1])}, {}, "its sink at frame -1"),
        ({"position": torch.tensor([4, 0])}, {}, "cache.keys|history"),
        ({"history": torch.zeros(1, 3, 2, 4, 6).half()}, {}, "history must be torch.float32"),
        ({"prompt.0": torch.zeros(1, 3, 9)}, {}, "text_dim"),
    ],
)
def test_a_damaged_file_is_refused(model, saved, tensors, metadata, message):
    damaged = saved.with_name("damaged")
    save_file(load_file(saved) | tensors, damaged, safe_open(saved, "pt").metadata() | metadata)
    engine = Engine(model, **OPTIONS)
    with pytest.raises(ValueError, match=message):
        engine.load(damaged)
    assert not engine.streams
