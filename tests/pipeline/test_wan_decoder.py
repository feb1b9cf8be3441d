"""Our decoder against diffusers' `AutoencoderKLWan` on the whole clip."""

import copy
import sys

import pytest
import torch
from support import DEVICE, assert_near, randn, thorough

from specforce import Pipeline
from specforce.bench.cases import relative_error
from specforce.engine import Graphs
from specforce.models.wan.vae import WanVae
from specforce.models.wan.vae_weights import CONFIG, random_weights
from specforce.pipeline import WanDecoder
from specforce.utils.codec_output import to_frames

SMALL = {"base_dim": 6, "num_res_blocks": 1}
ODD = {"base_dim": 4, "decoder_base_dim": 8, "dim_mult": [1, 2, 2], "temperal_downsample": [True, False]}


def their_vae(sizes):
    vae = pytest.importorskip("diffusers").AutoencoderKLWan(**sizes).requires_grad_(False)
    assert not vae.load_state_dict(random_weights(CONFIG | sizes), strict=False).unexpected_keys
    return vae.to(DEVICE)


def whole_clip(vae, latents):
    std, mean = torch.tensor([vae.config.latents_std, vae.config.latents_mean], device=DEVICE).view(2, -1, 1, 1, 1)
    return vae.decode((latents * std + mean).to(vae.dtype)).sample


def in_chunks(decoder, latents, lengths):
    state, pieces = None, []
    for chunk in latents.split(lengths, 2):
        pixels, state = decoder.decode(chunk, state)
        pieces.append(pixels)
    return torch.cat(pieces, 2)


@pytest.fixture(scope="module")
def vae():
    return their_vae(SMALL)


@pytest.mark.parametrize(
    "sizes, shape, lengths, backend",
    [
        pytest.param(SMALL, (2, 16, 4, 3, 5), [1, 2, 1], "torch", marks=pytest.mark.quick),
        (ODD, (1, 16, 4, 2, 3), [3, 1], "torch"),
        (SMALL, (2, 16, 2, 1, 3), [2], "triton"),
        ({}, (1, 16, 2, 2, 3), [1, 1], "torch"),  # the real widths
        thorough({}, (1, 16, 3, 3, 5), [1, 2], "triton"),
    ],
)
def test_float32(sizes, shape, lengths, backend):
    vae, latents = their_vae(sizes), randn(*shape)
    want = whole_clip(vae, latents)
    assert want.abs().lt(1).float().mean() > 0.5  # or the clamp would hide errors
    assert (in_chunks(WanDecoder.from_diffusers(vae, backend=backend), latents, lengths) - want).abs().max() < 1e-4


@pytest.mark.parametrize("sizes", [SMALL, thorough({})])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_no_further_off_than_diffusers(sizes, dtype):
    vae, latents = their_vae(sizes), randn(1, 16, 2, 2, 3)
    exact = whole_clip(vae, latents).double()
    theirs = whole_clip(torch.nn.Module.to(copy.deepcopy(vae), dtype), latents)
    ours, _ = WanDecoder.from_diffusers(vae, dtype).decode(latents)
    assert relative_error(ours, exact) <= relative_error(theirs, exact)


def test_a_state_is_left_as_it_is_and_videos_take_turns(vae):
    decoder, (one, other) = WanDecoder.from_diffusers(vae), randn(2, 1, 16, 3, 2, 2)
    _, state = decoder.decode(one[:, :, :2])
    for between in (None, other, randn(2, 16, 1, 1, 2)):
        if between is not None:
            decoder.decode(between)
        assert_near(decoder.decode(one[:, :, 2:], state)[0], whole_clip(vae, one)[:, :, 5:], 1e-4)
    with pytest.raises(ValueError, match="another shape"):
        decoder.decode(randn(1, 16, 1, 2, 4), state)


def test_frames_are_the_rounded_pixels_and_tell_of_nan(vae):
    decoder, latents = WanDecoder.from_diffusers(vae), randn(1, 16, 2, 2, 2)
    frames, are_numbers, state = decoder.decode_frames(latents, None)
    assert are_numbers.all() and (frames.int() - to_frames(whole_clip(vae, latents))).abs().max() <= 1
    assert not decoder.decode_frames(latents * torch.nan, state)[1].all() and not state


def test_one_graph_serves_every_frame_after_the_first(vae, taped):
    decoder, latents = WanDecoder.from_diffusers(vae), randn(1, 16, 5, 2, 2)
    layers = decoder._layers_for(1, 2, 2)
    layers.graphs = layers.graphs or Graphs(decoder.device, 4 * 16 * 16)
    for _ in range(2):
        assert_near(in_chunks(decoder, latents, [2, 3]), whole_clip(vae, latents), 1e-4)
    assert len(taped) == 2
    if DEVICE == "cpu":
        assert not {"cat", "constant_pad_nd", "upsample_nearest2d"} & set(taped[1].names)


def test_it_loads_without_diffusers(vae, tmp_path, monkeypatch):
    vae.save_pretrained(tmp_path / "vae")
    latents = randn(1, 16, 1, 2, 2)
    want = whole_clip(vae, latents)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    decoders = [WanDecoder.load(path, DEVICE) for path in (tmp_path, tmp_path / "vae")]
    for decoder in (*decoders, WanDecoder.random(DEVICE, **SMALL)):
        assert_near(decoder.decode(latents)[0], want, 1e-4)


def test_the_pipeline_takes_it_unless_the_vae_is_of_another_kind(hub, tmp_path):
    assert isinstance(Pipeline.from_pretrained("self-forcing").codec, WanDecoder)
    residual = pytest.importorskip("diffusers").AutoencoderKLWan(base_dim=4, is_residual=True)
    residual.save_pretrained(tmp_path / "vae")
    assert isinstance(Pipeline.from_pretrained("self-forcing", base=tmp_path).codec, WanVae)
    with pytest.raises(ValueError, match="is_residual=True"):
        WanDecoder.from_diffusers(residual)
