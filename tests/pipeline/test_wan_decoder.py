"""Our decoder against diffusers' `AutoencoderKLWan` on the whole clip."""

import copy
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from support import DEVICE, TINY, assert_near, randn, thorough
from torch.utils.flop_counter import FlopCounterMode

from specforce import Chunk, Pipeline
from specforce.engine import Graphs
from specforce.models.families import random_model
from specforce.models.family import Preset
from specforce.models.wan import decoder_workspace
from specforce.models.wan.vae import WanVae
from specforce.models.wan.vae_weights import CONFIG, random_weights
from specforce.ops.testing.cases import relative_error
from specforce.pipeline import WanDecoder
from specforce.pipeline.decoding import decoded
from specforce.utils.codec_output import ChunkDecoding, DecodedSoFar, to_frames

SMALL = {"base_dim": 6, "num_res_blocks": 1}
ODD = {"base_dim": 4, "decoder_base_dim": 8, "dim_mult": [1, 2, 2], "temperal_downsample": [True, False]}
LONG = {"base_dim": 4, "num_res_blocks": 1, "temperal_downsample": [True] * 3}  # 8 frames have no Winograd form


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
        (LONG, (1, 16, 3, 1, 1), [1, 2], "torch"),
        (SMALL, (2, 16, 3, 1, 3), [3], "triton"),
        ({}, (1, 16, 2, 2, 3), [1, 1], "torch"),  # the real widths
        thorough({}, (1, 16, 3, 3, 5), [1, 2], "triton"),
    ],
)
@pytest.mark.parametrize("winograd", [True, False])
def test_float32(sizes, shape, lengths, backend, winograd):
    vae, latents = their_vae(sizes), randn(*shape)
    want = whole_clip(vae, latents)
    assert want.abs().lt(1).float().mean() > 0.5  # or the clamp would hide errors
    decoder = WanDecoder.from_diffusers(vae, backend=backend, winograd=winograd)
    assert (in_chunks(decoder, latents, lengths) - want).abs().max() < 1e-4


def test_winograd_saves_a_third_of_the_convolutions_flops():
    with torch.device("meta"):
        theirs = pytest.importorskip("diffusers").AutoencoderKLWan()
    meta = torch.device("meta")
    latent = torch.empty(1, 16, 1, 60, 104, device=meta)

    def flops(codec):
        _, state = codec.decode(torch.cat([latent, latent], 2), None)
        with FlopCounterMode(display=False) as counter:
            codec.decode(latent, state)
        return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]

    whole = flops(WanVae(theirs, meta, torch.float32))
    assert flops(WanDecoder.from_diffusers(theirs)) / whole < 0.65
    assert flops(WanDecoder.from_diffusers(theirs, winograd=False)) / whole > 0.9


def psnr(pixels, exact):
    return float(10 * torch.log10(4 / (pixels - exact).square().mean()))


@pytest.mark.parametrize("sizes", [{"base_dim": 16}, thorough({})])
def test_float16_is_within_65_db_of_float32(sizes):
    latents = randn(1, 16, 3, 2, 2)
    exact, _ = WanDecoder.random(DEVICE, winograd=False, **sizes).decode(latents)
    pixels, state = WanDecoder.random(DEVICE, torch.float16, **sizes).decode(latents)
    print(f"{psnr(pixels, exact):.1f} dB")
    assert psnr(pixels, exact) > 65 and state[0].dtype == torch.float16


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
    decoder, latents = WanDecoder.from_diffusers(vae, torch.float16), randn(1, 16, 2, 2, 2)
    first = ChunkDecoding(DecodedSoFar(), decoder, latents)
    assert (first.frames().int() - to_frames(whole_clip(vae, latents)).cpu()).abs().max() <= 1
    with pytest.raises(FloatingPointError, match="latents that were not finite either"):
        ChunkDecoding(first.progress(), decoder, latents * torch.nan).frames()
    assert decoder._in_bfloat16.cache_info().currsize == 0


def test_a_video_holds_one_state_at_a_time(vae, monkeypatch):
    decoder, latents = WanDecoder.from_diffusers(vae), randn(1, 16, 1, 2, 2)
    copies = []
    copy_state = decoder_workspace.DecoderWorkspace._copy_state

    def watched(workspace):
        assert all(earlier() is None for earlier in copies)
        state = copy_state(workspace)
        copies.append(weakref.ref(state[0]))
        return state

    monkeypatch.setattr(decoder_workspace.DecoderWorkspace, "_copy_state", watched)
    list(decoded((Chunk(latents, latents, start) for start in range(4)), decoder, torch.device(DEVICE)))
    assert len(copies) == 4


def test_another_video_may_come_between_a_launch_and_its_state(vae):
    decoder, (one, other) = WanDecoder.from_diffusers(vae), randn(2, 1, 16, 3, 2, 2)
    launched = decoder.launch_frames(one[:, :, :2], None)
    decoder.decode(other)
    assert_near(decoder.decode(one[:, :, 2:], launched.state())[0], whole_clip(vae, one)[:, :, 5:], 1e-4)


@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
def test_a_video_that_overflows_float16_goes_on_in_bfloat16(vae, backend):
    latents = randn(1, 16, 4, 2, 2)
    latents[:, :, 2] *= 1e5
    want = whole_clip(vae, latents)
    decoder = WanDecoder.from_diffusers(vae, torch.float16, backend)
    usual, _ = decoder.decode(latents[:, :, :2])

    pixels = in_chunks(decoder, latents, 1)
    assert psnr(pixels, want) > 40 and torch.equal(pixels[:, :, :5], usual)
    chunks = (Chunk(latent, latent, start) for start, latent in enumerate(latents.split(1, 2)))
    frames = [chunk.frames for chunk in decoded(chunks, decoder, torch.device(DEVICE))]
    assert (torch.cat(frames, 1).int() - to_frames(pixels).cpu()).abs().max() <= 1
    assert torch.equal(decoder.decode(latents[:, :, :2])[0], usual)  # the next video is not affected


@pytest.mark.parametrize(
    "name",
    [
        "conv_in.weight",
        "mid_block.attentions.0.to_qkv.bias",
        "up_blocks.0.upsamplers.0.time_conv.weight",
        "up_blocks.1.resnets.0.conv_shortcut.weight",
        "up_blocks.2.resnets.0.conv1.weight",
        "up_blocks.3.resnets.1.norm2.gamma",
        "norm_out.gamma",
    ],
)
def test_an_overflow_in_any_kind_of_layer_gives_what_bfloat16_does(vae, name):
    vae, latents = copy.deepcopy(vae), randn(1, 16, 3, 2, 2)
    weight = vae.get_parameter(f"decoder.{name}")
    weight[: len(weight) // 3] *= 1e6  # in attention, the queries alone
    pixels, state = WanDecoder.from_diffusers(vae, torch.float16).decode(latents)
    assert state[0].dtype == torch.bfloat16
    assert torch.equal(pixels, WanDecoder.from_diffusers(vae, torch.bfloat16).decode(latents)[0])


@pytest.mark.parametrize("setting, deterministic, inside", [(False, False, True), (False, True, False), (True,) * 3])
def test_cudnn_benchmarks_unless_it_must_be_deterministic(monkeypatch, setting, deterministic, inside):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", setting)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    with pytest.raises(KeyError), decoder_workspace._cudnn_benchmark():
        assert torch.backends.cudnn.benchmark == inside
        raise KeyError
    assert torch.backends.cudnn.benchmark == setting


def test_one_graph_serves_every_frame_after_the_first(vae, taped):
    decoder, latents = WanDecoder.from_diffusers(vae), randn(1, 16, 5, 2, 2)
    workspace = decoder._workspace_for((1, 2, 2), is_new_video=True)
    workspace.graphs = workspace.graphs or Graphs(decoder.device, 4 * 16)
    for _ in range(2):
        assert_near(in_chunks(decoder, latents, [2, 3]), whole_clip(vae, latents), 1e-4)
    decoder.launch_frames(latents, None)
    assert len(taped) == 2
    if DEVICE == "cpu":
        assert not {"cat", "constant_pad_nd", "upsample_nearest2d"} & set(taped[1].names)
        assert taped[1].names.count("copy_") == 2  # the graph's outputs: the kernel moves the history


def test_a_state_that_was_edited_in_place_is_read(vae):
    latents = randn(1, 16, 2, 2, 2)
    decoder, other = (WanDecoder.from_diffusers(vae) for _ in range(2))
    _, state = decoder.decode(latents)
    for frames in state:
        frames.data.zero_()
    assert torch.equal(decoder.decode(latents, state)[0], other.decode(latents, state)[0])


def test_live_videos_of_three_sizes_displace_no_workspace(vae):
    decoder = WanDecoder.from_diffusers(vae)
    videos = [randn(1, 16, 3, 2, width) for width in (1, 2, 3)]
    states, pieces, kept = [None] * 3, [[], [], []], []
    for frame in range(3):
        for n, latents in enumerate(videos):
            pixels, states[n] = decoder.decode(latents[:, :, frame : frame + 1], states[n])
            pieces[n].append(pixels)
        kept.append(set(decoder._workspaces.values()))
    assert kept[0] == kept[2] and len(kept[0]) == 2
    for own, latents in zip(pieces, videos, strict=True):
        assert_near(torch.cat(own, 2), whole_clip(vae, latents), 1e-4)


def test_a_compiled_vae_loads_and_an_offloaded_one_is_refused(vae, tmp_path):
    latents = randn(1, 16, 1, 2, 2)
    compiled, on_disk, hooked = (copy.deepcopy(vae) for _ in range(3))
    compiled.decoder = torch.compile(compiled.decoder)
    assert_near(WanDecoder.from_diffusers(compiled).decode(latents)[0], whole_clip(vae, latents), 1e-4)
    on_disk.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    pytest.importorskip("accelerate").cpu_offload(hooked, torch.device(DEVICE))
    for offloaded in (on_disk, hooked):
        with pytest.raises(ValueError, match="offloaded"):
            WanDecoder.from_diffusers(offloaded)


def test_a_saved_stream_needs_the_same_vae(vae, tmp_path):
    model = random_model(replace(TINY, in_dim=16, out_dim=16), device=DEVICE)

    def engine(codec):
        pipe = Pipeline(model, Preset(size=(2, 2)), "small")
        pipe.codec = codec
        return pipe.engine()

    first = engine(WanDecoder.from_diffusers(vae))
    stream = first.add(randn(1, 3, 10))
    first.step()
    first.save(stream, file := tmp_path / "stream.safetensors")
    engine(WanVae(copy.deepcopy(vae), torch.device(DEVICE), torch.float32)).load(file)
    other = copy.deepcopy(vae)
    other.decoder.conv_out.weight.neg_()
    with pytest.raises(ValueError, match="a decoder with other weights"):
        engine(WanDecoder.from_diffusers(other)).load(file)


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
