"""The kernels of Wan's decoder, compiled, and the decoder's graphs."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, randn

from specforce import ops
from specforce.pipeline import WanDecoder


def normed(x, gain):
    return F.silu(F.normalize(x, dim=4) * x.shape[4] ** 0.5 * gain.double())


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
    large = x.double()
    if upsampled:
        parts = large.chunk(4, 4)
        large = large.new_empty(shape)
        for a, b in ((0, 0), (0, 1), (1, 0), (1, 1)):
            large[:, :, a::2, b::2] = parts[2 * a + b][:, :, a : a + 3, b : b + 5]
    assert_near(total, large + bias + residual)
    assert_near(frames[:, 2:], normed(large + bias + residual, gain))
    assert not frames[:, :2].any()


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


def test_a_later_frame_is_one_graph(monkeypatch):
    sizes = {"base_dim": 8, "dim_mult": [1, 2], "num_res_blocks": 0, "temperal_downsample": [True]}
    latents = torch.randn(1, 16, 4, 3, 5)
    want, _ = WanDecoder.random("cpu", **sizes).decode(latents)
    decoder = WanDecoder.random("cuda", torch.bfloat16, **sizes)
    first, state = decoder.decode(latents[:, :, :2].cuda())
    monkeypatch.setattr(F, "conv3d", None)  # no Python of a layer runs from here on
    later, _ = decoder.decode(latents[:, :, 2:].cuda(), state)
    assert_near(torch.cat([first, later], 2).cpu(), want, 3e-2)
