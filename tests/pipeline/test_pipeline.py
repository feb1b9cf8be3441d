"""Text in and pixels out, on small random instances of the real classes."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from support import DEVICE, assert_near, status, thorough

from specforce import Pipeline, Window
from specforce.models.families import PRESETS
from specforce.models.lingbot.family import EncodedImage
from specforce.models.units import WAN
from specforce.pipeline.media import read_image, read_video
from specforce.pipeline.writing import video_writer
from specforce.utils.codec_output import to_frames, to_pixels

SMALL = {"size": (2, 4), "verifier": None}


def load(name="longlive", **options):
    return Pipeline.from_pretrained(name, device=DEVICE, dtype=torch.float32, **options)


def frames_in(path):
    import av

    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24").shape for frame in file.decode(video=0)]


def test_text_is_cleaned_and_zero_past_its_end(hub):
    pipe = load()
    both, alone = pipe.encode_prompt(["a  fox&amp;\n", "a much longer one"]), pipe.encode_prompt("a fox&")
    assert_near(both[:1, : alone.shape[1]], alone, 1e-5)
    assert alone[0].any(1).all() and not both[0, alone.shape[1] :].any()
    with pytest.warns(UserWarning, match="512 tokens"):
        assert pipe.encode_prompt("x" * 600).shape[1] == 512


@torch.no_grad()
def test_chunk_by_chunk_equals_the_vae_at_once(hub):
    pipe = load()
    result, codec = pipe(["a", "b"], frames=6, **SMALL), pipe.codec
    theirs = codec._encoder()
    whole = theirs.vae.decode(result.latents * theirs.std + theirs.mean).sample
    assert result.frames.shape == (2, 21, 16, 32, 3) and (result.frames.int() - to_frames(whole).cpu()).abs().max() <= 1
    _, state = codec.decode(result.latents[:, :, :3], None)
    for _ in range(2):  # a state can be used again, which lets SDVG throw a draft away
        assert_near(codec.decode(result.latents[:, :, 3:], state)[0], whole[:, :, 9:], 1e-4)

    with pytest.warns(UserWarning, match="first 3 frames are left out"):
        longer = pipe("c", video=torch.cat([result.frames[0, :3], result.frames[0]]), frames=9, **SMALL)
    encoded = theirs.vae.encode(to_pixels(result.frames[:1]).to(DEVICE)).latent_dist.mode()
    assert_near(longer.latents[:, :, :6], (encoded - theirs.mean) / theirs.std, 1e-4)
    assert longer.mean_steps == 4 and not longer.depths[:, :6].any()


@torch.no_grad()
def test_a_worlds_image_is_encoded_as_the_whole_clip_would_be(hub):
    codec, still = load("lingbot-world").codec, torch.rand(1, 3, 1, 20, 30, device=DEVICE) * 2 - 1
    clip = F.pad(F.interpolate(still[:, :, 0], (16, 16), mode="bicubic")[:, :, None], (0, 0, 0, 0, 0, 4 * 39))
    theirs = codec._encoder()
    image, whole = EncodedImage(still, (2, 2), codec), theirs.vae.encode(clip).latent_dist.mode()
    got = torch.cat([image(0, 4), image(4, 40)], 2)
    assert_near(got[:, 4:], (whole - theirs.mean) / theirs.std, 1e-4)
    assert got[:, :4, 0].eq(1).all() and not got[:, :4, 1:].any()
    image(5000, 5004)
    assert len(image.latents) < 40


def test_a_live_switch_equals_a_planned_one(demo):
    first, second = demo.prompts[:2]
    options = {"frames": 9, "size": (8, 8), "keep_sink": False, "window": Window(3, 3, 6, relative=True)}
    running = demo.stream(first, **options)
    chunks = [next(running), next(running)]
    with pytest.raises(ValueError, match="does not know 'dog'"):
        running.switch("a dog")
    running.switch(demo.prompts[2])
    running.switch(second)
    planned = demo({0: first, 6: second}, **options)
    assert torch.equal(torch.cat([chunk.frames for chunk in (*chunks, *running)], 1), planned.frames)
    assert not torch.equal(planned.frames, demo(first, **options).frames)


@pytest.mark.parametrize("name", [name for name, preset in PRESETS.items() if preset.repo])
def test_each_preset_makes_an_mp4(hub, capsys, name):
    Image.new("RGBA", (50, 30), "teal").save("scene.png")
    path = {"lingbot-world": "forward 20, yaw-left 20", "hy-worldplay": "w-3, left-4"}.get(name)
    world = ["--image", "scene.png", "--actions", path] if path else []
    assert status(f"generate --model {name} --size 32x48 --frames 1.5s -o Out.MP4 --json", "a prompt", *world) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert frames_in("Out.MP4") == [(32, 48, 3)] * report["video_frames"] and report["end_to_end_fps"] < report["fps"]
    assert "rounded to whole chunks" in printed.err and "not calibrated" not in printed.err
    assert sorted(os.listdir()) == ["Out.MP4", "scene.png"]


def test_continuing_and_switching_on_the_command_line(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (30, 20), "teal").save("still.png")
    assert status("generate --size 16x16 --frames 6 --image still.png --no-compare -o first.gif") == 0
    assert (
        status(
            "generate red white --switch-at 9 --new-sink --size 16x16 --frames 12 --dtype float32",
            "--video=first.gif",
            "-o",
            "more.safetensors",
        )
        == 0
    )
    given = read_video("first.gif", (16, 16))
    expected = demo({0: "red", 9: "white"}, video=given, frames=12, size=(8, 8), keep_sink=False)
    assert given[:3].flatten(0, 2).unique(dim=0).tolist() == [[0, 128, 128]] and len(given) == 6
    assert torch.equal(load_file("more.safetensors", DEVICE)["latents"], expected.latents)


def test_local_paths_and_what_is_missing(hub, monkeypatch, tmp_path):
    fetched = load()
    (models,), (base,) = hub.glob("*LongLive*/snapshots/*/models"), hub.glob("*Wan-AI*Diffusers/snapshots/*")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    local = load(weights=models / "longlive_base.pt", lora=models / "lora.pt", base=base)
    with pytest.raises(ValueError, match="published with a LoRA"):
        load(weights=models / "longlive_base.pt")
    bare = load(weights=models / "longlive_base.pt", lora="none")
    assert local("a", frames=6, size=(4, 4)).depths[:, 3:].double().mean() == 2.5  # the safe plan
    own = [pipe.model.blocks[0].qkv.weight for pipe in (fetched, local, bare)]
    assert torch.equal(own[0], own[1]) and not torch.equal(own[0], own[2])
    for call, message in ((load, "--weights"), (lambda: bare.codec, "--base")):
        with pytest.raises(OSError, match=f"cannot fetch .*{message}"):
            call()


@pytest.mark.parametrize("stop", [thorough(signal.SIGINT), thorough(signal.SIGTERM), signal.SIGKILL])
def test_a_signal_leaves_an_endless_video_playable_and_an_earlier_one_alone(tmp_path, monkeypatch, capsys, stop):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.mp4").write_text("earlier work")
    command = "generate --size 16x16 --no-compare -o out.mp4 --frames"
    with subprocess.Popen(
        [sys.executable, "-m", "specforce", *command.split(), "endless"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob("out.partial-*")):
            time.sleep(0.05)
        second_call = status(command, 3)
        process.send_signal(stop)
        assert process.wait() == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert second_call == 2 and "another call is writing out.mp4" in capsys.readouterr().err
    (partial,) = tmp_path.glob("out.partial-*.mp4")
    assert len(frames_in(partial)) >= 3 and (tmp_path / "out.mp4").read_text() == "earlier work"
    assert status(command, 3) == 0


@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
def test_files_keep_their_colours(tmp_path, suffix):
    if suffix == ".mp4":
        pytest.importorskip("av")
    frames = torch.randint(256, (5, 1, 1, 3), dtype=torch.uint8).repeat(1, 16, 32, 1)
    with video_writer(path := tmp_path / f"concat:a|b{suffix}", 8) as write:
        write(frames[:2])
        write(frames[2:])
    assert (read_video(path, (16, 32)).int() - frames).abs().max() <= 6
    assert read_image(Image.new("I;16", (4, 2), 0x4000)).unique().tolist() == [64]


def test_lengths():
    assert (WAN.latent_frames("81", 3), WAN.latent_frames("5.0625 S", 3), WAN.switch_frame("45", 3)) == (21, 21, 12)
    with pytest.warns(UserWarning, match="frame 57"):
        assert WAN.switch_frame("3s", 3) == 15
