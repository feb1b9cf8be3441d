"""Inputs as users have them: clips, stills, intrinsics, classes of their own, and sizes past the limits."""

import json
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import DEVICE, status

from specforce.jobs.job import make_jobs
from specforce.models.units import WAN
from specforce.pipeline.media import read_video

SMALL = "--size 16x16 --dtype float32"
CALIBRATION = {"format": "specforce-calibration", "version": 1, "width": "96", "name": "oracle"}
MINE = """
from specforce.verifiers import FixedDepths

class Stop(FixedDepths):
    def __init__(self, after, twice=False):
        super().__init__(after * (1 + twice))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_leading_frame_on_the_command_line(demo, capsys):
    Image.new("RGB", (16, 16), "teal").save("still.png")
    command = f"generate {SMALL} --image still.png"
    assert status(f"{command} --frames 6 -o held.safetensors") == 0
    assert "held still for 3 frames" in capsys.readouterr().err
    assert status(f"{command} --leading-frame --frames 6") == 2
    assert "such as 4 or 7" in capsys.readouterr().err
    assert status(f"{command} red white --leading-frame --frames 7 --switch-at 4 -o led.safetensors") == 0
    assert not capsys.readouterr().err
    still = torch.tensor([0, 128, 128], dtype=torch.uint8).expand(1, 16, 16, 3)
    expected = demo({0: "red", 4: "white"}, video=still, frames=7, size=(8, 8))
    assert expected.prefix_frames == 1 and torch.equal(expected.frames[0, :1], still)
    assert torch.equal(load_file("led.safetensors", DEVICE)["latents"], expected.latents)
    assert status(f"generate {SMALL} --video still.png --frames 7 -o led.gif") == 0
    assert len(read_video("led.gif", (16, 16))) == 7


def test_lengths_and_switches_follow_a_leading_frame():
    assert (WAN.latent_frames("85", 3, lead=1), WAN.switch_frame("13", 3, lead=1)) == (22, 4)
    assert list(make_jobs([["a", "b"]], 0, 13, 3, lead=1)[0].prompts) == [0, 7]


@pytest.mark.thorough
def test_eval_after_a_leading_frame(capsys):
    Image.new("RGB", (16, 16), "teal").save("still.png")
    options = "--frames 7 --videos 1 --verifier training-free:budget=2 --format gif --json"
    options += " --calibration-videos 1 --mean-steps 0.5 --refresh no"
    assert status(f"eval {SMALL} --image still.png --leading-frame {options}") == 0
    report = json.loads(capsys.readouterr().out)
    rows = report["videos"][0]["rows"]
    assert report["missed"] == {"chunk-wise @0.5": 1}
    assert [row["video_frames"] for row in rows.values()] == [6] * 8
    assert rows["training-free:budget=2"]["steps"] == pytest.approx(2, abs=0.03)


def test_a_users_verifier_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_verifiers.py").write_text(MINE)
    command = f"generate {SMALL} --frames 3 -o out.safetensors --verifier my_verifiers:Stop"
    assert status(f"{command}:1,twice=yes") == 0
    assert "mean steps 2.00" in capsys.readouterr().out
    assert status(command) == status(f"{command}ped") == 2
    assert "needs after" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content, message",
    [
        ({"name": "my_verifiers:Stop", "options": {}}, "may not run code"),
        ({"name": "unknown", "options": {}}, "must be one of"),
        ({"options": {"epsilon": "high"}}, "epsilon=high"),
        ({"options": {"epsilon": float("nan")}}, "NaN"),
        ({"options": {}}, "must set epsilon"),
        ({"version": None}, "whole number as its version"),
        ({"format": "specforce-eval"}, "got specforce-eval"),
    ],
)
def test_a_calibration_that_is_not_valid(capsys, content, message):
    Path("c.json").write_text(json.dumps(CALIBRATION | content))
    assert status("generate --calibration c.json") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "c.json is not a valid calibration" in line and message in line and "specforce calibrate" in line


def test_bench_takes_a_preset(monkeypatch):
    Path("b.json").write_text("{}")
    assert status("bench --model demo --size 16x16 --frames 6 --repeats 1 --mean-steps 3 --no-ablation -o b.json") == 0
    report = json.loads(Path("b.json").read_text())
    assert (report["model"], report["window"]["size"]) == ("demo", 9) and report["end_to_end"]["runs"][0]["fps"] > 0


@pytest.mark.parametrize(
    "command, message",
    [
        ("eval --videos 9999999999", "at most 1,000,000"),
        ("train-verifier --batch 9999999999", "at most 1,000,000"),
        ("bench --layers 9999999999", "at most 1024"),
        ("eval --frames 999999999", "fewer --frames"),
        ("calibrate --mean-steps 2 --frames 999999999", "fewer --frames"),
        ("train-predictor --frames 999999999", "fewer --frames"),
        ("generate --prompts /dev/zero", "at most 64 MiB"),
        ("generate --calibration /dev/zero", "at most 16 MiB"),
    ],
)
def test_limits(capsys, command, message):
    assert status(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not os.listdir()


@pytest.mark.parametrize(
    "command",
    [
        "generate --refresh -o out.safetensors",
        "generate --verifier learned -o out.safetensors",
        "generate --calibration c.json -o out.safetensors",
        "calibrate --verifier learned --mean-steps 1 --videos 1",
        "bench --method learned --repeats 1 --no-ablation --mean-steps 2",
    ],
)
def test_what_was_made_for_other_weights_needs_the_flag(demo, capsys, monkeypatch, command):
    monkeypatch.setattr("specforce.engine.auxiliary.signs_digest", lambda model: "other")
    monkeypatch.setattr(type(demo.model), "fingerprint", lambda model: "other")
    Path("c.json").write_text(json.dumps(CALIBRATION | {"options": {"epsilon": 1}}))
    assert status(f"{command} --model demo {SMALL} --frames 6") == 2
    assert "--other-weights" in capsys.readouterr().err
    assert status(f"{command} --model demo {SMALL} --frames 6 --other-weights") == 0
