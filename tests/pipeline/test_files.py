"""Clips, cameras and weights as users have them."""

import copy
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from specforce import Pipeline
from specforce.engine.auxiliary import check_identity, model_identity
from specforce.models.lingbot.camera import INTRINSICS
from specforce.pipeline import writing as mp4
from specforce.pipeline.media import read_video
from specforce.pipeline.writing import video_writer
from specforce.utils.description import signs_digest, weights_digest
from specforce.world import Camera, Scene, poses_from_actions, random_actions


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
        assert demo.request("red", 3, video=clip, size=(8, 8))[0].prefix_frames == 12
    with warnings.catch_warnings():
        warnings.simplefilter("error")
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
    torch.testing.assert_close(unknown.for_picture(1080, 1920).rays(0, 4, (2, 4)), expected)
    with pytest.raises(ValueError, match="suit one of 1079x1919"):
        Scene(torch.zeros(1, 20, 4, 2, 4), unknown.for_picture(720, 1280))
    assert Camera(poses).for_picture(1080, 1920).intrinsics == list(INTRINSICS)


def test_a_mistyped_keyword_is_named(demo):
    with pytest.raises(TypeError, match="no keyword 'frame'; did you mean 'frames'"):
        demo("red", frame=3)
    with pytest.raises(TypeError, match="no keyword 'wieghts'; did you mean 'weights'"):
        Pipeline.from_pretrained("demo", wieghts=None)


def test_a_damaged_archive_of_poses_is_named():
    np.savez("poses.npz", poses=poses_from_actions("left 12"))
    os.truncate("poses.npz", 60)
    with pytest.raises(ValueError, match=r"poses\.npz\) must be an array"):
        Camera("poses.npz")


def test_a_random_path_has_a_limit():
    with pytest.raises(ValueError, match="at most 1,000,000 frames"):
        random_actions(0, 999_999_999)


def test_digests_cover_every_weight(model):
    identity = model_identity(model, "tiny")
    before = weights_digest(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for dtype in (torch.bfloat16, torch.float16):
            check_identity("a head", identity, copy.deepcopy(model).to(dtype))
    other = copy.deepcopy(model)
    assert weights_digest(other) == before
    other.blocks[0].q_norm.mul_(1.001)
    assert weights_digest(other) != before and signs_digest(other) == identity["signs"]
    other.blocks[0].qkv.weight[0, 0] *= -1
    with pytest.raises(ValueError, match="whose weights differ"):
        check_identity("a head", identity, other)
    before = weights_digest(other)
    other.blocks[1].out.bias.data.add_(1)  # this leaves no version behind
    assert weights_digest(other) != before


def test_an_mp4_is_playable_after_every_write():
    av = pytest.importorskip("av")
    frames = torch.arange(0, 220, 20, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 16, 32, 3)
    with mp4.mp4_writer(Path("open.mp4"), 16) as write:
        for start, end in ((0, 1), (1, 6), (6, 11)):
            write(frames[start:end])
            assert (read_video("open.mp4", (16, 32)).int() - frames[:end]).abs().max() <= 3
            with av.open("open.mp4") as file:
                assert file.duration == end * 1_000_000 // 16
                assert [frame.time for frame in file.decode(video=0)] == [i / 16 for i in range(end)]


def test_fp8_keeps_a_models_identity_and_changes_its_bits():
    native, fp8 = (Pipeline.from_pretrained("demo", precision=name).model for name in ("native", "fp8"))
    assert signs_digest(fp8) == signs_digest(native)
    assert weights_digest(fp8) != weights_digest(native)
