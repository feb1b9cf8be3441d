"""A pipeline's engine: text in, and frames from a decoder state for each stream."""

import many_viewers
import pytest
import torch
from support import DEVICE

from specforce import Engine, Pipeline
from specforce.models.wan.tiny_decoder import random_decoder

OPTIONS = {"size": (4, 4), "verifier": None, "backend": "triton" if DEVICE == "cuda" else "torch"}


@pytest.mark.parametrize("decoder", ["wan", "tiny"])
def test_each_stream_has_the_frames_that_it_has_alone_across_a_suspension(hub, decoder):
    pipe = Pipeline.from_pretrained("longlive", device=DEVICE, dtype=torch.float32)
    if decoder == "tiny":
        pipe.codec = random_decoder(DEVICE)
    engine = pipe.engine(**OPTIONS)
    first = engine.add("a cat", seed=1, frames=6)
    steps = [engine.step()]
    engine.switch(first, "a dog")
    engine.save(first, "stream.safetensors")
    second = engine.add("a fox", seed=2, frames=3)
    resumed = engine.load("stream.safetensors")
    steps.append(engine.step())

    for ids, prompt, seed in (
        ([first, first], {0: "a cat", 3: "a dog"}, 1),
        ([first, resumed], {0: "a cat", 3: "a dog"}, 1),
        ([second], "a fox", 2),
    ):
        got = torch.cat([chunks[id].frames for chunks, id in zip(steps[-len(ids) :], ids, strict=True)], 1)
        want = pipe(prompt, seed=seed, frames=3 * len(ids), **OPTIONS).frames
        assert got.shape == want.shape and (got.int() - want.int()).abs().max() <= 1


def test_a_stream_whose_frames_fail_is_dropped_alone(demo, monkeypatch):
    class Counting:
        def decode(self, latents, state):
            pixels, _ = codec.decode(latents, None)
            return pixels * (torch.nan if state else 1), {"calls": 1}

    codec = demo.codec
    monkeypatch.setattr(demo, "codec", Counting())
    engine = demo.engine(**OPTIONS)
    old = engine.add("red")
    engine.step()
    new = engine.add("white")
    assert list(engine.step()) == [new]
    assert "Counting.decode must return finite pixels" in str(engine.failures[old])


def test_a_file_without_the_decoders_state_is_refused(demo, tmp_path):
    latents_only = Engine(demo.model, window=demo.window, **OPTIONS)
    id = latents_only.add(demo.encode_prompt("red"))
    latents_only.step()
    latents_only.save(id, tmp_path / "stream")
    with pytest.raises(ValueError, match="lacks the state of this pipeline's decoder, FoldedPixels"):
        demo.engine(**OPTIONS).load(tmp_path / "stream")


def test_a_text_that_stays_is_no_switch_however_the_encoder_rounds(demo, monkeypatch):
    encode = demo.text_encoder
    alone = demo("red", frames=6, **OPTIONS).latents
    monkeypatch.setattr(demo, "text_encoder", lambda texts: encode(texts) * (1 + 1e-6 * ("white" in texts)))
    beside = demo({0: ["red", "red"], 3: ["red", "white"]}, frames=6, **OPTIONS).latents
    assert (beside[:1] - alone).abs().max() < 1e-4


def test_the_example_serves_three_viewers_from_two_places(capsys):
    many_viewers.main()
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "step 4: viewer 1 gets 3 frames, from frame 9",
        "step 4: viewer 2 gets 3 frames, from frame 3",
    ]
