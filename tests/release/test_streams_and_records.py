"""The releases' saved streams, refresh maps, head files and tuning records give what they gave then."""

import json

import pytest
import torch
from safetensors.torch import load_file
from stored import FIRST, SECOND, THIRD, pattern

from specforce import Engine, KVRefresh, Pipeline, Schedule, Window, load_model
from specforce.context import ForcingKV
from specforce.models.wan.tiny_decoder import random_decoder
from specforce.ops import tuning
from specforce.verifiers import FixedBudget, TrainingFree

pytestmark = pytest.mark.filterwarnings("error::UserWarning:specforce")


@pytest.fixture(params=[SECOND, THIRD], ids=lambda folder: folder.name)
def files(request):
    return request.param


def released(files, name):
    return load_file(files / "outputs.safetensors")[name]


def the_rest(engine, files, name):
    id = engine.load(files / f"{name}.safetensors")
    chunks = []
    while engine.streams:
        chunks.append(engine.step()[id])
    return chunks


def assert_same_frames(engine, files, name):
    frames = torch.cat([chunk.frames for chunk in the_rest(engine, files, name)], 1)
    torch.testing.assert_close(frames, released(files, name), atol=1, rtol=0)


@pytest.mark.parametrize("attention", ["auto", "int8"])
def test_a_stream_resumes(files, attention):
    options = {"window": Window(2, 1, 5, relative=True), "verifier": FixedBudget(TrainingFree())}
    engine = Engine(load_model(FIRST / "model"), size=(4, 4), attention=attention, **options)
    latents = torch.cat([chunk.latents for chunk in the_rest(engine, files, f"stream-{attention}")], 2)
    tolerance = 1e-4 if attention == "auto" else 2e-2
    torch.testing.assert_close(latents, released(files, f"stream-{attention}"), atol=tolerance, rtol=0)


def test_a_stream_of_the_demo_resumes(files):
    pipe = Pipeline.from_pretrained("demo")
    engine = pipe.engine(size=(4, 4), refresh=KVRefresh(), verifier=pipe.verifier)
    assert_same_frames(engine, files, "stream-demo")


@pytest.mark.parametrize("name", ["stream-wan-1", "stream-wan", "stream-tiny"])
def test_a_decoder_resumes(files, name):
    """Streams resume after one latent frame, which leaves Wan's VAE a state of another form, and after two."""
    pipe = Pipeline.from_pretrained(SECOND / "model", window=Window(1, 1, 3), schedule=Schedule.shifted())
    if name == "stream-tiny":
        pipe.codec = random_decoder()
    else:
        pytest.importorskip("diffusers")
    assert_same_frames(pipe.engine(size=(2, 2), verifier=None), files, name)


def test_a_decoder_in_bfloat16_resumes():
    pytest.importorskip("diffusers")
    options = {"window": Window(1, 1, 3), "schedule": Schedule.shifted(), "dtype": torch.bfloat16}
    pipe = Pipeline.from_pretrained(SECOND / "model", **options)
    chunks = the_rest(pipe.engine(size=(2, 2), verifier=None), THIRD, "stream-wan-bfloat16")
    frames = torch.cat([chunk.frames for chunk in chunks], 1).float()
    # In bfloat16, the release's own frames are 4.6 levels from float32's on average.
    assert (frames - released(THIRD, "stream-wan-bfloat16")).abs().mean() < 4.6


def test_a_head_file_gives_what_it_gave():
    options = {"window": Window(2, 1, 7), "context": ForcingKV(THIRD / "heads.json"), "verifier": None}
    latents = Pipeline.from_pretrained("demo")("a red ball", noise=pattern(4, 1, 12, 12, 8, 8), **options).latents
    torch.testing.assert_close(latents, released(THIRD, "heads"), atol=1e-3, rtol=0)


def test_refresh_maps_give_what_they_gave(files):
    pipe = Pipeline.from_pretrained("demo")
    options = {"verifier": FixedBudget(pipe.verifier), "refresh": KVRefresh(files / "refresh.safetensors")}
    latents = pipe("a red ball", noise=pattern(4, 1, 12, 6, 8, 8), **options).latents
    torch.testing.assert_close(latents, released(files, "refreshed"), atol=1e-3, rtol=0)


def test_a_tuning_record_is_applied(files, monkeypatch):
    record = json.loads((files / "tuning-a-card.json").read_text())
    monkeypatch.setenv("SPECFORCE_CACHE", str(files))
    monkeypatch.setattr(tuning, "describe_gpu", lambda device: ("a card", 8))
    monkeypatch.setattr(tuning, "machine", lambda gpu, sms: record["machine"])
    applied = tuning.tuning_for.__wrapped__(torch.device("cpu"))
    assert applied.hopper_min_rows[torch.bfloat16, 128] == 256
    assert applied.few_row_tiles._asdict() == record["choices"]["few_row_tiles"]
    assert applied.attention_table[128, 1, 128, 240].backend == "cudnn"


def test_a_record_of_earlier_kernels_is_ignored_and_kept(files, monkeypatch):
    path = files / "tuning-a-card.json"
    record = json.loads(path.read_text())
    monkeypatch.setenv("SPECFORCE_CACHE", str(files))
    today = record["machine"] | {"kernels": tuning.kernel_source_hash()}
    monkeypatch.setattr(tuning, "machine", lambda gpu, sms: today)
    with pytest.warns(UserWarning, match="is ignored, as kernels was unknown and is now"):
        assert tuning.read_record("a card", 8) == []

    rewritten = tuning.with_measurement(path, {"machine": today, "shape": record["shape"]})
    assert rewritten["earlier"][-1]["results"] == record["results"]
