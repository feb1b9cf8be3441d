"""The preset hy-worldplay, on small random instances of the real encoders and VAE."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import DEVICE, assert_near, randn, status

from specforce import Pipeline, generate
from specforce.models.families import PRESETS
from specforce.models.hy_worldplay.encoders import covering
from specforce.models.hy_worldplay.scene import poses_from_string
from specforce.models.loading.hub import fetch_file
from specforce.pipeline.media import read_image, read_video
from specforce.utils.codec_output import to_frames
from specforce.world import PosedScene, PosePath, join_prompt

PRESET = PRESETS["hy-worldplay"]
COMMAND = f"generate --model hy-worldplay fox --image still.png --size 16x48 --device {DEVICE} --dtype float32"


@pytest.fixture
def still(hub):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (36, 64, 3), dtype=np.uint8))
    image.save("still.png")
    return image


@pytest.fixture
def pipe(hub):
    return Pipeline.from_pretrained("hy-worldplay", device=DEVICE, dtype=torch.float32)


@torch.no_grad()
def test_decoding_in_pieces_is_diffusers_whole_video(pipe):
    codec, latents = pipe.codec, randn(2, 4, 5, 1, 2)
    first, state = codec.decode(latents[:, :, :2], None)
    codec.decode(randn(2, 4, 1, 1, 2), state)  # a state is left as it was
    rest, _ = codec.decode(latents[:, :, 2:], state)
    whole = torch.cat([codec.vae.decode(video[None] / 1.03682).sample for video in latents])  # it takes no batch
    assert_near(torch.cat([first, rest], 2), whole.clamp(-1, 1), 1e-4)


@torch.no_grad()
def test_a_call_is_diffusers_encoders_then_the_engine_then_its_vae(pipe, still):
    prompt = 'a sign says "OPEN"'
    result = pipe(prompt, image="still.png", camera="w-3, right-4", size=(1, 3), verifier=None)

    theirs, vae = pipe._parts.loaded["image encoder"].theirs, pipe.codec.vae
    encoded = pipe.text_encoder.theirs.encode_prompt(prompt, DEVICE)
    assert encoded[1].sum() == len(prompt) and encoded[3].sum() == len('Text "OPEN". ') + 1
    cropped = still.resize((853, 480), Image.Resampling.LANCZOS).crop((2, 0, 850, 480))
    vision = theirs.encode_image(cropped, 1, DEVICE, torch.float32)
    cropped = still.resize((48, 27), Image.Resampling.LANCZOS).crop((0, 6, 48, 22))
    image = theirs._get_image_latents(vae, theirs.video_processor, cropped, 16, 48, DEVICE)
    scene = PosedScene(image, vision, PosePath("w-3, right-4"))
    latents = generate(pipe.model, join_prompt(*encoded), conditioning=scene).latents
    assert_near(result.latents, latents, 1e-4)
    frames = to_frames(vae.decode(latents / 1.03682).sample.clamp(-1, 1)).cpu()
    assert result.frames.shape == (1, 29, 16, 48, 3) and (result.frames.int() - frames).abs().max() <= 1


def test_the_command_writes_an_mp4_from_a_string_or_a_file(still, tmp_path):
    import av

    K = [[32000 / 33, 0, 960], [0, 32000 / 33, 540], [0, 0, 1]]
    entries = {str(i): {"extrinsic": pose.tolist(), "K": K} for i, pose in enumerate(poses_from_string("w-3,up-4"))}
    (tmp_path / "pose.json").write_text(json.dumps(entries))
    assert status(f"{COMMAND} --mean-steps 2 --actions w-3,up-4 -o string.mp4") == 0
    assert status(f"{COMMAND} --mean-steps 2 --poses pose.json -o file.safetensors") == 0
    assert status(f"{COMMAND} --mean-steps 2 --actions w-3,up-4 -o string.safetensors") == 0
    assert status(f"{COMMAND} --method reuse --frames 13 -o random.mp4") == 0
    videos = [read_video(name, (16, 48)) for name in ("string.mp4", "random.mp4")]
    assert [len(video) for video in videos] == [29, 13]
    torch.testing.assert_close(load_file("file.safetensors"), load_file("string.safetensors"))
    with av.open("string.mp4") as container:
        assert container.streams.video[0].average_rate == 24


@pytest.mark.parametrize(
    "options, message",
    [
        ("--actions w-3,jump-4", "got 'jump-4'"),
        ("--actions w-5", "such as 3 or 7"),
        ("--actions w-3 --frames 29", "ends after 13 frames"),
        ("--poses w-31", "goes in --actions"),
        ("--frames endless", "needs a length"),
        ("--method naive:steps=2,clean_pass=no", "takes no clean_pass=False"),
        ("--decoder tiny", "is for Wan's latents"),
    ],
)
def test_a_mistake_is_named(still, capsys, options, message):
    assert status(f"{COMMAND} {options}") not in (0, None)
    assert message in capsys.readouterr().err


def test_a_checkpoints_path_gets_the_presets_settings(hub):
    file = fetch_file(PRESET.repo, PRESET.file, "weights")
    assert Pipeline.from_pretrained(file).preset is PRESET
    with pytest.raises(ValueError, match="do not fit the preset self-forcing: they are a WorldPlay"):
        Pipeline.from_pretrained("self-forcing", weights=file)


def test_an_image_of_the_right_size_is_left_as_it_is(still):
    assert torch.equal(covering(read_image(still)[0], (36, 64)), read_image(still)[0])
