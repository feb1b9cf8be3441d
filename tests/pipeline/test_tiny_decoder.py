"""The tiny decoder against the original's output, and the files that it comes in."""

import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import DEVICE, ROOT

from specforce.models.wan.tiny_decoder import random_decoder, random_weights
from specforce.pipeline import TinyDecoder

GOLDEN = ROOT / "tests/golden/tiny-decoder/case.safetensors"
BAR = 2e-5  # on frames in [0, 1]


@pytest.fixture(scope="module")
def weights():
    return random_weights()


@pytest.fixture(scope="module")
def file(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "taew2_1.safetensors"
    save_file(weights | {"encoder.0.weight": torch.zeros(64, 3, 3, 3)}, path)
    return path


@pytest.fixture(scope="module")
def decoder(file):
    return TinyDecoder.load(file, DEVICE)


@pytest.fixture(scope="module")
def golden(weights):
    case = load_file(GOLDEN)
    sums = torch.stack([weights[name].double().abs().sum() for name in sorted(weights)])
    torch.testing.assert_close(sums, case["weight_checksums"], rtol=1e-6, atol=0)
    return case


def in_chunks(decoder, latents, lengths):
    state, pieces = None, []
    for chunk in latents.to(DEVICE).split(lengths, 2):
        pixels, state = decoder.decode(chunk, state)
        pieces.append(pixels)
    return (torch.cat(pieces, 2).float().cpu() + 1) / 2


def sample(decoder, scale=1, shift=0):
    latents = torch.randn(1, 16, 2, 2, 2, generator=torch.Generator().manual_seed(1))
    return in_chunks(decoder, latents * scale + shift, 2)


def chunkings(frames):
    cuts = st.sets(st.integers(1, frames - 1))
    return cuts.map(lambda cuts: torch.tensor([0, *sorted(cuts), frames]).diff().tolist())


@settings(max_examples=8)
@given(lengths=chunkings(7), batch=st.integers(1, 3), place=st.integers(0, 2))
def test_any_chunking_and_place_in_a_batch_gives_the_originals_frames(decoder, golden, lengths, batch, place):
    latents = torch.randn(batch, 16, 7, 4, 6)
    latents[place % batch] = golden["latents"][0]
    frames = in_chunks(decoder, latents, lengths)
    assert frames.shape == (batch, 3, 25, 32, 48)
    assert (frames[place % batch] - golden["frames"][0]).abs().max() <= BAR


@pytest.mark.gpu
def test_half_precision_is_as_near_as_the_originals(golden):
    frames = in_chunks(random_decoder(DEVICE, torch.float16), golden["latents"], 3)
    assert (frames - golden["frames"]).abs().max() <= 4e-3


def test_a_state_can_be_used_again_and_holds_only_its_own_frames(decoder):
    latents = torch.randn(2, 16, 4, 2, 2, device=DEVICE)
    _, state = decoder.decode(latents[:, :, :2], None)
    whole = decoder.decode(latents, None)[0]
    for _ in range(2):
        assert (decoder.decode(latents[:, :, 2:], state)[0] - whole[:, :, 5:]).abs().max() <= BAR
    assert [x.untyped_storage().nbytes() for x in state] == [x.nbytes for x in state]
    assert [len(x) for x in state] == [2] * 9
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in state)
    with pytest.raises(ValueError, match="video of batch 2"):
        decoder.decode(latents[:1], state)
    with pytest.raises(ValueError, match="latents"):
        decoder.decode(latents[:, :12], None)


def test_a_pth_file_with_spare_rows_is_the_same_decoder(decoder, weights, tmp_path):
    longer = torch.cat([torch.ones(256, 256, 1, 1), weights["decoder.7.conv.weight"]])
    torch.save(weights | {"decoder.7.conv.weight": longer}, tmp_path / "taew2_1.pth")
    assert torch.equal(sample(TinyDecoder.load(tmp_path / "taew2_1.pth", DEVICE)), sample(decoder))


def test_the_light_variant_is_known_by_name_and_takes_the_vaes_scale(decoder, file, tmp_path):
    config = pytest.importorskip("diffusers").AutoencoderKLWan(base_dim=4, num_res_blocks=1).config
    std, mean = torch.tensor([config.latents_std, config.latents_mean]).view(2, 16, 1, 1, 1)
    os.link(file, blob := tmp_path / "0123abcd")
    (cached := tmp_path / "LightTAEW2_1.SafeTensors").symlink_to(blob.name)
    (alias := tmp_path / "decoder.safetensors").symlink_to(cached)
    (tmp_path / "lighttaew2_1").mkdir()
    os.link(file, in_folder := tmp_path / "lighttaew2_1" / "model.safetensors")
    with pytest.raises(ValueError, match="do not tell taew2_1 from lighttaew2_1"):
        TinyDecoder.load(shutil.copy(file, tmp_path / "model.safetensors"))
    for path, light in ((in_folder, None), (cached, None), (alias, None), (file, True)):
        assert (sample(TinyDecoder.load(path, DEVICE, light=light)) - sample(decoder, std, mean)).abs().max() <= BAR
    assert torch.equal(sample(TinyDecoder.load(cached, DEVICE, light=False)), sample(decoder))


@pytest.mark.parametrize("name", ["taehv", "TAECVX", "taew2_2", "lighttaew2_2", "taehv1_5"])
def test_a_file_named_for_another_vae_is_refused(file, tmp_path, name):
    os.link(file, path := tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match="another VAE"):
        TinyDecoder.load(path)


def test_other_files_are_refused(weights, tmp_path):
    save_file(weights | {"decoder.1.weight": torch.zeros(256, 48, 3, 3)}, tmp_path / "wide.safetensors")
    torch.save({"decoder.1.bias": os.getcwd}, tmp_path / "code.pth")
    (tmp_path / "short.safetensors").write_bytes(b"\x10")
    for name, message in {
        "wide.safetensors": r"not taew2_1.*decoder.1.weight is \[256, 48",
        "code.pth": "could run code",
        "short.safetensors": "not a whole safetensors file",
        "absent.pth": "is not a file",
    }.items():
        with pytest.raises((ValueError, OSError), match=message):
            TinyDecoder.load(tmp_path / name)
