"""How often prompts are encoded, and where the text encoder rests."""

from contextlib import nullcontext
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

SMALL = {"frames": 3, "size": (2, 2), "verifier": None}


def on_a_gpu(monkeypatch, stays=False):
    """Return a 100-byte encoder that only claims to move, its moves, and the GPU's free bytes, for a test to set."""
    moves = []
    gpu = SimpleNamespace(free=0)
    model = torch.nn.Linear(5, 5, bias=False)
    monkeypatch.setattr(model, "to", lambda device: moves.append(str(device)))
    monkeypatch.setattr(offloading, "free_bytes", lambda device: gpu.free)
    monkeypatch.setattr(offloading, "block_by_block", lambda *_: nullcontext(moves.append("blocks")))
    return offloading.OffloadedEncoder(model, torch.device("cuda"), stays), moves, gpu


def run(encoder):
    with encoder.running():
        pass


@pytest.mark.parametrize(
    ("free", "stays", "expected"), [(150, False, "cuda"), (149, False, "blocks"), (0, True, "cuda")]
)
def test_the_encoder_moves_in_only_if_the_video_fits_beside_it(monkeypatch, free, stays, expected):
    encoder, moves, gpu = on_a_gpu(monkeypatch, stays)
    gpu.free = free
    encoder.leave_room(50)
    run(encoder)
    encoder.leave_room(50)
    assert moves == [expected]


def test_the_encoder_gives_way_to_a_larger_video_but_not_to_the_one_that_runs(monkeypatch):
    encoder, moves, gpu = on_a_gpu(monkeypatch)
    gpu.free = 160
    encoder.leave_room(50)
    run(encoder)
    gpu.free = 10  # the video now holds its room
    encoder.leave_room(50)
    run(encoder)
    assert moves == ["cuda"]
    encoder.leave_room(61)
    assert moves == ["cuda", "cpu"]


@pytest.mark.parametrize(("free", "expected"), [(5e9, ["cuda", "cpu"]), (1e9, ["blocks"] * 3)])
def test_several_prompts_share_one_trip_if_the_encoder_fits(monkeypatch, free, expected):
    encoder, moves, gpu = on_a_gpu(monkeypatch)
    gpu.free = free
    encoder.leave_room(9e9)
    with encoder.visit():
        for _ in range(3):
            run(encoder)
    assert moves == expected


def test_a_pipeline_asks_for_room_for_each_video(hub, monkeypatch):
    rooms = []
    monkeypatch.setattr(offloading.OffloadedEncoder, "leave_room", lambda self, size: rooms.append(size))
    pipe = Pipeline.from_pretrained("longlive", device=DEVICE)
    pipe.request("a", None, **SMALL)
    pipe.request("a", None, **SMALL, seed=range(16))
    assert rooms[-1] == pytest.approx(16 * rooms[-2], rel=0.01)


def test_at_full_size_the_encoder_stays_on_a_large_gpu_and_leaves_a_small_one():
    model = outline(WanConfig(), torch.bfloat16)
    needed = offloading.video_bytes(model, blank_request(model, 1).layout)
    weights = 11.4e9 + 2.8e9
    assert 24e9 < weights + needed < 32e9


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
