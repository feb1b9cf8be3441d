"""A new family is a class and an entry: with no other change it runs through `Pipeline`, `eval` and `bench`."""

import json
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from own_model import AttentionOnly, Config
from safetensors.torch import save_file
from support import DEVICE, assert_near, status

from specforce import Pipeline, Window, generate
from specforce.models import Family, Preset, add_family, families
from specforce.models.units import Units


class ThreeChannels:
    def decode(self, latents, state):
        return latents[:, :3].tanh(), None


class Toy(Family):
    network = AttentionOnly

    def __init__(self, folder):
        units = Units(pixels=1, stride=1, fps=8)
        self.default = Preset(folder=folder, window=Window(2, 2, 4), size=(12, 12), frames=6, units=units)
        self.presets = {"toy": self.default}

    def owns(self, config):
        return isinstance(config, Config)

    def read_config(self, weights, shapes, num_heads):
        return Config() if "gain" in shapes else None

    def checkpoint_views(self, model):
        return nullcontext(model.state_dict())

    def text_encoder(self, parts):
        return lambda prompts: torch.stack([torch.arange(16.0).view(2, 8).mul(len(text)).sin() for text in prompts])

    def codec(self, parts):
        return ThreeChannels()


@pytest.fixture
def network(tmp_path, monkeypatch):
    network = AttentionOnly(Config())
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "prompts.txt").write_text("one\nanother\n")
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(families.PRESETS):
        add_family(Toy(tmp_path))
        yield network.to(DEVICE)
        families.FAMILIES.pop()


@pytest.mark.quick
def test_in_a_pipeline(network):
    pipe = Pipeline.from_pretrained("toy", device=DEVICE, dtype=torch.float32)
    result = pipe("a prompt", verifier=None)
    alone = generate(network, pipe.encode_prompt("a prompt"), frames=6, size=(12, 12), window=Window(2, 2, 4))
    assert_near(result.latents, alone.latents)
    assert result.frames.shape == (1, 6, 12, 12, 3)


def test_in_eval(network, capsys):
    line = "eval --model toy --prompts prompts.txt --videos 2 --calibration-videos 1 --mean-steps 2 --format none"
    assert status(line, "--json") == 0
    assert json.loads(capsys.readouterr().out)["rows"]["training-free @2"]["error"]["mean"] > 0


def test_in_bench(network, capsys):
    assert status("bench --model toy --size 12x12 --frames 6 --repeats 1 --mean-steps 2 --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert all(check["ok"] for check in report["checks"]) and report["runs"][-1]["mean_steps"] < 4
