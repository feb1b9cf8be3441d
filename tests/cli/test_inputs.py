"""Inputs as users have them: clips, stills, intrinsics, classes of their own, and sizes past the limits."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from specforce.pipeline.units import WAN
from specforce.world.camera import INTRINSICS
from support import DEVICE, status

from specforce import Pipeline
from specforce.jobs.job import make_jobs
from specforce.jobs.prompt_files import read_prompts
from specforce.pipeline.media import read_video, video_writer
from specforce.world import Camera, Scene, poses_from_actions, random_actions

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


def greys(count):
    return (7 * torch.arange(count)).to(torch.uint8).view(-1, 1, 1, 1).repeat(1, 16, 16, 3)


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_a_clip_is_resampled_to_the_models_rate(demo, suffix):
    pytest.importorskip("av")
    with video_writer(clip := Path(f"clip{suffix}"), 24) as write:
        write(greys(36))
    with pytest.warns(UserWarning, match="from 24 FPS to the model's 8"):
        assert (read_video(clip, (16, 16), 8).int() - greys(36)[1::3]).abs().max() <= 2
        assert demo.request("red", 3, video=clip, size=(8, 8))[0].given == 12
    with warnings.catch_warnings(action="error"):
        assert len(read_video(clip, (16, 16), 24)) == 36


def test_a_clip_in_bt709_keeps_its_colours():
    av = pytest.importorskip("av")
    red, green, blue = np.array([200, 60, 40]) / 255
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    values = 16 + 219 * luma, 128 + 224 * (blue - luma) / 1.8556, 128 + 224 * (red - luma) / 1.5748
    planes = np.round(values).astype(np.uint8).repeat(16 * 16).reshape(3, 16, 16)
    with av.open("clip.mp4", "w") as file:
        track = file.add_stream("libx264", rate=8, options={"crf": "0"}, width=16, height=16, pix_fmt="yuv444p")
        track.codec_context.colorspace = 1
        file.mux([*track.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")), *track.encode()])
    assert (read_video("clip.mp4", (16, 16)) - torch.tensor([200, 60, 40])).abs().max() <= 2


@pytest.mark.parametrize("name", ["clip.webp", "clip.PNG", "clip.apng"])
@pytest.mark.parametrize("duration", [0, 125])
def test_animations_give_their_frames(name, duration):
    first, *rest = (Image.fromarray(frame.numpy()) for frame in greys(6))
    first.save(name, save_all=True, append_images=rest, duration=duration, lossless=True)
    assert torch.equal(read_video(name, (16, 16), 8), greys(6))


def test_intrinsics_of_another_picture_size():
    poses = poses_from_actions("yaw-left 12")
    full_hd = np.array(INTRINSICS) * (2 * [1920 / 832, 1080 / 480])
    expected = Camera(poses).rays(0, 4, (2, 4))
    torch.testing.assert_close(Camera(poses, full_hd, image_size=(1080, 1920)).rays(0, 4, (2, 4)), expected)
    unknown = Camera(poses, full_hd)
    with pytest.warns(UserWarning, match="1080x1920"):
        torch.testing.assert_close(unknown.for_picture(1080, 1920).rays(0, 4, (2, 4)), expected)
    with pytest.warns(UserWarning, match="suit one of 1079x1919"):
        Scene(torch.zeros(1, 20, 4, 2, 4), unknown.for_picture(720, 1280))
    assert Camera(poses).for_picture(1080, 1920).intrinsics == list(INTRINSICS)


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
    assert expected.given == 1 and torch.equal(expected.frames[0, :1], still)
    assert torch.equal(load_file("led.safetensors", DEVICE)["latents"], expected.latents)
    assert status(f"generate {SMALL} --video still.png --frames 7 -o led.gif") == 0
    assert len(read_video("led.gif", (16, 16))) == 7


def test_lengths_and_switches_follow_a_leading_frame():
    assert (WAN.latent_frames("85", 3, lead=1), WAN.switch_frame("13", 3, lead=1)) == (22, 4)
    assert list(make_jobs([["a", "b"]], 0, 13, 3, lead=1)[0].prompts) == [0, 7]


def test_eval_after_a_leading_frame(capsys):
    Image.new("RGB", (16, 16), "teal").save("still.png")
    options = "--frames 7 --videos 1 --verifier training-free:budget=2 --format gif --json"
    options += " --calibration-videos 1 --mean-steps 2"
    assert status(f"eval {SMALL} --image still.png --leading-frame {options}") == 0
    rows = json.loads(capsys.readouterr().out)["videos"][0]["rows"]
    assert [row["video_frames"] for row in rows.values()] == [6] * 9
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


def test_bench_takes_a_preset():
    Path("b.json").write_text("{}")
    assert status("bench --model demo --size 32x32 --frames 21 --repeats 1 --mean-steps 3 --no-ablation -o b.json") == 0
    report = json.loads(Path("b.json").read_text())
    assert (report["model"], report["window"]["size"]) == ("demo", 9)


def test_a_mistyped_keyword_is_named(demo):
    with pytest.raises(TypeError, match="no keyword 'frame'; did you mean 'frames'"):
        demo("red", frame=3)
    with pytest.raises(TypeError, match="no keyword 'wieghts'; did you mean 'weights'"):
        Pipeline.from_pretrained("demo", wieghts=None)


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


def test_a_damaged_archive_of_poses_is_named():
    np.savez("poses.npz", poses=poses_from_actions("left 12"))
    os.truncate("poses.npz", 60)
    with pytest.raises(ValueError, match=r"poses\.npz\) must be an array"):
        Camera("poses.npz")


def test_a_random_path_has_a_limit():
    with pytest.raises(ValueError, match="at most 1,000,000 frames"):
        random_actions(0, 999_999_999)


def test_prompts_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"one\ntwo\n")
    os.close(writer)
    assert read_prompts(Path(f"/dev/fd/{reader}")) == [["one"], ["two"]]
    os.close(reader)
