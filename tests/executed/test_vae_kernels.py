"""The kernels of Wan's decoder, compiled, and the decoder's graphs."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, randn

from specforce import Chunk, ops
from specforce.ops.winograd import TRANSFORMS
from specforce.pipeline import WanDecoder
from specforce.pipeline.decoding import decoded
from specforce.utils.codec_output import to_frames


def normed(x, gain):
    return F.silu(F.normalize(x, dim=4) * x.shape[4] ** 0.5 * gain.double())


def doubled(x):
    """The picture that the four parts of x's channels stand for."""
    B, T, H, W, C = x.shape
    large = x.new_empty((B, T, 2 * H - 2, 2 * W - 2, C // 4), dtype=torch.float64)
    for a, b in ((0, 0), (0, 1), (1, 0), (1, 1)):
        large[:, :, a::2, b::2] = x.chunk(4, 4)[2 * a + b][:, :, a : a + H - 1, b : b + W - 1]
    return large


@pytest.mark.parametrize("channels, upsampled", [(96, False), (192, True), (384, False)])
def test_between_two_convolutions(under_two_schedules, channels, upsampled):
    shape = 2, 2, 6, 10, channels
    x = randn(2, 2, 4, 6, 4 * channels) if upsampled else randn(*shape)
    x = (x + 3 + 100 * (torch.rand_like(x) < 0.01)).bfloat16()
    bias, gain, residual = randn(channels), randn(channels), randn(*shape, dtype=torch.bfloat16)

    def call():
        frames, total = x.new_zeros(2, 4, *shape[2:]), x.new_empty(shape)
        ops.norm_silu(x, bias, gain, frames[:, 2:], residual=residual, total=total, upsampled=upsampled)
        return frames, total

    frames, total = under_two_schedules(call)
    large = doubled(x) if upsampled else x.double()
    assert_near(total, large + bias + residual)
    assert_near(frames[:, 2:], normed(large + bias + residual, gain))
    assert not frames[:, :2].any()


@pytest.mark.parametrize("channels, frames", [(96, 4), (192, 4), (384, 2)])
def test_three_winograd_convolutions_in_a_row(under_two_schedules, channels, frames):
    """Compare 1x1 filters with direct sums in float64. The first input is upsampled, and the last is direct."""
    picture = 4, 6
    x = (randn(2, frames, 3, 4, 4 * channels) + 3).half()
    x[..., 5::96] *= 30
    bias, gain = randn(2, channels)
    residual = randn(2, frames, *picture, channels, dtype=torch.float16)
    histories = randn(3, 2, 2, *picture, channels, dtype=torch.float16)
    taps = randn(3, channels).double()
    filters = taps.new_tensor(TRANSFORMS[frames].filter) @ taps

    def call():
        after = histories.clone()
        planes = x.new_empty(2, frames + 2, *picture, channels)
        ops.causal_norm_silu(x.unbind(1), bias, gain, planes, history=after[0], upsampled=True, to_winograd=True)
        for number in (1, 2):
            products = [(plane * weight).half() for plane, weight in zip(planes.unbind(1), filters, strict=True)]
            options = {"history": after[number], "residual": residual, "to_winograd": number == 1}
            ops.causal_norm_silu(products, bias, gain, planes, from_winograd=True, **options)
        return planes, after

    planes, after = under_two_schedules(call)
    want = doubled(x) + bias
    for history, got_history in zip(histories, after, strict=True):
        all_frames = torch.cat([history, normed(want, gain)], 1)
        assert_near(got_history, all_frames[:, -2:], 2e-3)
        want = sum(all_frames[:, t : t + frames] * taps[t] for t in range(3)) + bias + residual
    assert_near(planes, all_frames, 2e-3)


def test_levels_and_offsets_past_two_billion():
    far = torch.empty((1 << 31) + 2048, dtype=torch.uint8, device="cuda")
    out = far.as_strided((2, 1, 5, 7, 3), ((1 << 31) + 1024, 0, 21, 3, 1))
    x, bias = randn(2, 1, 5, 7, 3), randn(3)
    ops.clamp_pixels(x, bias, out)
    assert torch.equal(out, (127.5 * ((x + bias).clamp(-1, 1) + 1)).round().byte())


@pytest.mark.thorough
def test_channels_at_offsets_past_two_billion():
    far = torch.empty((1 << 31) + 8192, dtype=torch.bfloat16, device="cuda")
    out = far.as_strided((1, 3, 2, 3, 96), (0, (1 << 30) + 1024, 288, 96, 1))
    x, bias, gain = randn(1, 3, 2, 3, 96, dtype=torch.bfloat16), randn(96), randn(96)
    assert_near(ops.norm_silu(x, bias, gain, out), normed(x.double() + bias, gain))


SMALL = {"base_dim": 8, "dim_mult": [1, 2], "num_res_blocks": 0, "temperal_downsample": [True]}


@pytest.mark.parametrize("dtype, tolerance", [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_a_later_frame_is_one_graph(monkeypatch, dtype, tolerance):
    latents = torch.randn(1, 16, 4, 3, 5)
    want, _ = WanDecoder.random("cpu", **SMALL).decode(latents)
    decoder = WanDecoder.random("cuda", dtype, **SMALL)
    settings, conv2d = [], F.conv2d
    monkeypatch.setattr(F, "conv2d", lambda *x, **y: settings.append(torch.backends.cudnn.benchmark) or conv2d(*x, **y))
    first, state = decoder.decode(latents[:, :, :2].cuda())
    assert set(settings) == {True} and not torch.backends.cudnn.benchmark

    monkeypatch.setattr(F, "conv3d", None)  # no Python of a layer runs from here on
    later, _ = decoder.decode(latents[:, :, 2:].cuda(), state)
    assert_near(torch.cat([first, later], 2).cpu(), want, tolerance)


def test_an_overflow_is_decoded_again_while_the_next_chunk_is_made():
    latents = torch.randn(1, 16, 5, 3, 5)
    latents[:, :, 3] *= 1e5
    want, _ = WanDecoder.random("cpu", **SMALL).decode(latents)
    chunks = (Chunk(latent, latent, start) for start, latent in enumerate(latents.cuda().split(1, 2)))
    decoder = WanDecoder.random("cuda", torch.float16, **SMALL)
    frames = torch.cat([chunk.frames for chunk in decoded(chunks, decoder, torch.device("cuda"))], 1)
    differences = (frames.int() - to_frames(want)).abs()
    assert differences[:, :5].max() <= 1 and differences.float().mean() < 0.5
