"""How often prompts are encoded, and where the text encoder rests."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, status

from specforce import Pipeline
from specforce.engine.arguments import blank_request
from specforce.jobs import runner
from specforce.jobs.runner import PromptCache
from specforce.models import offloading
from specforce.models.families import outline
from specforce.models.wan.network import WanConfig
from specforce.pipeline import pipeline

SMALL = {"frames": 3, "size": (2, 2), "verifier": None}


class Traveller:
    """A text encoder's network that only claims to move, and notes where to."""

    def __init__(self, network):
        self.network = network.to(DEVICE)
        self.moves = []

    def parameters(self):
        return [SimpleNamespace(is_cuda=self.moves[-1:] == ["card"])]

    def to(self, device):
        place = "host" if isinstance(device, str) else "card"
        if self.moves[-1:] != [place]:
            self.moves.append(place)
        return self.network


def travelling(monkeypatch, free, **options):
    monkeypatch.setattr(offloading, "free_bytes", lambda device: free)
    pipe = Pipeline.from_pretrained("longlive", device=DEVICE, **options)
    pipe.text_encoder.model = Traveller(pipe.text_encoder.model)
    return pipe, pipe.text_encoder.model.moves


@pytest.mark.parametrize(
    ("free", "keep", "expected"),
    [(1e12, False, ["card"]), (0, False, ["card", "host"] * 2), (0, True, ["card"])],
)
def test_the_encoder_makes_one_trip_a_video_and_none_when_there_is_room(hub, monkeypatch, free, keep, expected):
    pipe, moves = travelling(monkeypatch, free, keep_text_encoder=keep)
    for _ in range(2):
        pipe.request({0: "a", 3: "b", 6: "c"}, None, **SMALL | {"frames": 9})
    assert moves == expected


def test_the_encoder_gives_way_to_a_larger_video(hub, monkeypatch):
    pipe, moves = travelling(monkeypatch, 40e9)
    embeds = pipe.encode_prompt("a")
    pipe.request(embeds, None, **SMALL)
    assert moves == ["card"]
    pipe.request(embeds, 21, seed=range(16), verifier=None)
    assert moves == ["card", "host"]


def test_at_full_size_the_encoder_stays_on_a_large_card_and_leaves_a_small_one():
    model = outline(WanConfig(), torch.bfloat16)
    needed = offloading.video_bytes(model, blank_request(model, 1).layout)
    weights = 11.4e9 + 2.8e9
    assert 24e9 < weights + needed < 32e9


def test_idle_caches_give_way_to_the_encoder(monkeypatch):
    pipe = Pipeline.from_pretrained("demo", device=DEVICE)
    freed = []
    monkeypatch.setattr(pipeline, "free_workspaces", freed.append)

    def encode(prompts):
        if not freed:
            raise torch.OutOfMemoryError
        return torch.ones(1, 2, 9)

    pipe.text_encoder = encode
    assert pipe.encode_prompt("red").shape == (1, 2, 9)
    assert freed == [pipe.model]


def test_a_prompts_embeddings_do_not_depend_on_its_group(hub):
    pipe = Pipeline.from_pretrained("longlive", device=DEVICE)
    assert torch.equal(pipe.encode_each(["a much longer one", "a fox"])[1], pipe.encode_prompt("a fox"))


def test_the_cache_encodes_ahead_and_stays_bounded(monkeypatch):
    monkeypatch.setattr(runner, "GROUP", 3)
    monkeypatch.setattr(runner, "MAX_BYTES", 4 * 8)
    groups = []

    def encode(prompts):
        groups.append("".join(prompts))
        return [torch.tensor([ord(prompt)]) for prompt in prompts]

    cache = PromptCache(encode)
    cache.expect("abacdefg")
    for prompts in ("a", "ba", "c", "d", "e", "f", "g", "a", "uvwxyz"):
        assert "".join(chr(x) for x in cache.get(prompts)) == prompts
    assert groups == ["abc", "def", "g", "abc", "uvwxyz"]


@pytest.mark.parametrize(
    "command",
    [
        "generate --format safetensors --mean-steps 2",
        "calibrate --mean-steps 2 --videos 2",
        "eval --mean-steps 4 --method none --calibration-videos 1 --format none",
        "train-verifier --videos 2 --updates 1 --batch 1",
    ],
)
def test_a_command_encodes_its_prompts_once_and_together(hub, monkeypatch, command):
    groups = []
    encode_each = Pipeline.encode_each

    def watched(pipe, prompts):
        if texts := [prompt for prompt in prompts if isinstance(prompt, str)]:
            groups.append(sorted(texts))
        return encode_each(pipe, prompts)

    monkeypatch.setattr(Pipeline, "encode_each", watched)
    Path("prompts.txt").write_text("a\nb\nc\n")
    assert status(f"{command} --model longlive --prompts prompts.txt --size 16x16 --frames 21") == 0
    assert groups == [["a", "b", "c"]]
