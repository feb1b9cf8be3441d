"""Suspending a stream and resuming it."""

import signal
from dataclasses import replace

import pytest
import torch
from own_model import AttentionOnly, Config
from safetensors import safe_open
from safetensors.torch import load_file
from support import DEVICE, TINY, assert_near, python, randn

from specforce import Engine, Schedule, Window, generate, stream
from specforce.models import Traits
from specforce.models.families import random_model
from specforce.utils.files import write_tensors
from specforce.verifiers import FixedBudget, TrainingFree

OPTIONS = {"size": (4, 6), "window": Window(2, 1, 5, relative=True), "verifier": FixedBudget(TrainingFree())}
OPTIONS["backend"] = "triton" if DEVICE == "cuda" else "torch"
RESUME = """
import sys, torch
from specforce import *
from specforce.models.wan.network import WanConfig
from specforce.models.families import random_model
from specforce.verifiers import *
torch.set_num_threads({threads})
engine = Engine(random_model({config!r}, device={device!r}), **{options!r})
id = engine.load(sys.argv[1])
torch.save([engine.step()[id].latents for _ in range(3)], sys.argv[2])
assert not engine.streams
"""


class Unpatched(AttentionOnly):
    traits = Traits(patch=1)

    def __init__(self):
        super().__init__(Config())
        self.embed, self.head = torch.nn.Linear(4, 64), torch.nn.Linear(64, 4)


@pytest.fixture
def saved(model, tmp_path):
    with Engine(model, **OPTIONS) as engine:
        id = engine.add(randn(1, 3, 10))
        engine.step()
        engine.save(id, tmp_path / "stream.safetensors")
    return tmp_path / "stream.safetensors"


@pytest.mark.thorough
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


@pytest.mark.parametrize(
    "options, message",
    [
        ({"verifier": FixedBudget(TrainingFree(), (0.5, 0.2, 0.1))}, "keep.0 is 0.4 there and 0.5 here"),
        ({"schedule": Schedule.shifted(shift=3)}, "schedule.timesteps.1 is 937.5 there"),
        ({"clean_pass": False}, "clean_pass is None there and False here"),
    ],
)
def test_other_settings_are_refused_unless_they_are_allowed(model, saved, options, message):
    engine = Engine(model, **OPTIONS | options)
    with pytest.raises(ValueError, match=message):
        engine.load(saved)
    id = engine.load(saved, other_settings=True)
    assert engine.step()[id].start == 2


def test_zeroed_bytes_are_noticed(model, saved):
    data = bytearray(saved.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    data[start + 100 : start + 200] = bytes(100)
    saved.write_bytes(data)
    with pytest.raises(ValueError, match="is damaged"):
        Engine(model, **OPTIONS).load(saved)


def test_a_file_keeps_its_permissions(model, saved):
    saved.chmod(0o600)
    engine = Engine(model, **OPTIONS)
    engine.save(engine.load(saved), saved)
    assert saved.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("change", ["load_state_dict", "to"])
def test_old_and_new_weights_never_mix(tmp_path, change):
    model, other = (random_model(TINY, seed, DEVICE) for seed in (0, 1))
    engine, prompt = Engine(model, **OPTIONS), randn(1, 3, 10)
    running = stream(model, prompt, **OPTIONS)
    started = engine.add(prompt)
    engine.step(), next(running)
    engine.save(started, tmp_path / "stream")
    waiting = engine.add(prompt)
    model.load_state_dict(other.state_dict(), assign=change == "to")

    assert_near(engine.step()[waiting].latents, generate(other, prompt, frames=2, **OPTIONS).latents, 2e-5)
    assert "weights changed" in str(engine.failures[started])
    with pytest.raises(RuntimeError, match="weights have changed"):
        next(running)
    with pytest.raises(ValueError, match="the model's weights"):
        engine.load(tmp_path / "stream")


def test_a_signal_waits_for_the_step_and_its_handler_can_save_every_chunk(model, tmp_path):
    class Signalling(TrainingFree):
        def score(self, draft):
            signal.raise_signal(signal.SIGUSR1)
            return super().score(draft)

    def save_and_stop(number, frame):
        engine.save(id, tmp_path / "stream")
        raise KeyboardInterrupt

    engine, prompt = Engine(model, **OPTIONS | {"verifier": FixedBudget(Signalling())}), randn(1, 3, 10)
    id = engine.add(prompt, frames=4)
    first = engine.step()[id]
    before = signal.signal(signal.SIGUSR1, save_and_stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    finally:
        signal.signal(signal.SIGUSR1, before)
    resumed = Engine(model, **OPTIONS)
    resumed.load(tmp_path / "stream", other_settings=True)
    (second,) = resumed.step().values()
    assert second.start == 2 and not resumed.streams
    assert_near(torch.cat([first.latents, second.latents], 2), generate(model, prompt, frames=4, **OPTIONS).latents)


def test_a_model_of_another_patch_resumes(tmp_path):
    engine = Engine(Unpatched().to(DEVICE), size=(3, 5), window=Window(1, 1, 3))
    id = engine.add(randn(1, 2, 8))
    engine.step()
    engine.save(id, tmp_path / "stream")
    again = engine.load(tmp_path / "stream")
    chunks = engine.step()
    assert_near(chunks[again].latents, chunks[id].latents, 2e-5)


@pytest.mark.parametrize(
    "tensors, metadata, message",
    [
        ({}, {"version": "3"}, "upgrade specforce"),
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
    write_tensors(damaged, load_file(saved) | tensors, safe_open(saved, "pt").metadata() | metadata)
    engine = Engine(model, **OPTIONS)
    with pytest.raises(ValueError, match=message):
        engine.load(damaged)
    assert not engine.streams
