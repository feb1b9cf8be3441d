"""`precision="fp8"` in whole rollouts."""

import copy
from dataclasses import replace

import pytest
import torch
from support import DEVICE, TINY, assert_near, randn, save_folder, thorough
from support.golden import golden_error
from support.tape import Tape

from specforce import Window, generate, load_model, open_video
from specforce.models.families import outline, random_model
from specforce.models.precision import with_precision
from specforce.models.wan.network import WanConfig
from specforce.ops.linear import Fp8Linear
from specforce.ops.testing.cases import relative_error
from specforce.verifiers import FixedDepths


@pytest.fixture
def fp8(model, tmp_path):
    return load_model(save_folder(model, tmp_path / "wan"), device=DEVICE, precision="fp8")


def sample(model, **options):
    torch.manual_seed(1)
    depths = FixedDepths(torch.randint(1, 5, (1, 4, 2, 3)))
    noise = randn(4, 1, 3, 4, 4, 6)
    return generate(model, randn(1, 3, 10), noise=noise, window=Window(2, 0, 4), verifier=depths, **options).latents


@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
def test_the_fused_path_equals_calling_each_layer(model, fp8, backend, taped):
    """A value that is within rounding of a tie may fall on either side, so the routes are close and not equal."""
    called = copy.deepcopy(fp8)
    for layer in called.modules():
        if isinstance(layer, Fp8Linear):
            layer.register_forward_hook(lambda layer, inputs, output: None)
    expected = sample(called, backend="torch")
    fp8_error = relative_error(expected, sample(model, backend="torch").double())
    assert 0.003 < fp8_error < 0.1
    taped.clear()
    assert_near(sample(fp8, backend=backend), expected, fp8_error / 2)
    assert taped or (DEVICE, backend) == ("cuda", "torch")


def test_a_token_does_not_depend_on_which_others_are_active(fp8):
    with open_video(fp8, randn(1, 3, 10), size=(4, 6)) as video:
        x = randn(*video.shape)
        _, dense = video.step(x, 900)
        some = torch.rand(1, 3, 2, 3, device=DEVICE) < 0.3
        assert_near(video.step(x, 900, some)[1], dense * some[..., None], 1e-4)


def test_a_layer_is_15_operators(seeded_and_poisoned):
    seeded_and_poisoned.undo()  # it fills each new buffer

    def launches(layers):
        model = with_precision(random_model(replace(TINY, num_layers=layers), device=DEVICE), "fp8")
        with open_video(model, randn(1, 3, 10), size=(4, 6), graphs=False) as video:
            video.step(randn(*video.shape), 1000)
            with Tape() as tape:
                video.step(randn(*video.shape), 1000)
        return sum(not operator.is_view and operator._opname != "new_empty" for operator, *_ in tape.calls)

    assert launches(3) - launches(2) == 15


def test_the_weights_of_the_1_3b_model_nearly_halve():
    def size(model):
        return sum(weight.nbytes for weight in model.parameters())

    native = size(outline(WanConfig(), torch.bfloat16))
    assert size(with_precision(outline(WanConfig(), torch.bfloat16), "fp8")) / native == pytest.approx(0.56, abs=0.01)


def test_casting_the_model_keeps_its_fp8_weights(model, fp8):
    expected = sample(fp8)
    layer = fp8.bfloat16().blocks[0].qkv
    assert [x.dtype for x in layer.parameters()] == [torch.float8_e4m3fn, torch.float32, torch.bfloat16]
    assert_near(sample(fp8), expected, 0.05)
    assert fp8.fingerprint() == model.fingerprint()


def test_another_precision_is_refused_before_loading():
    with pytest.raises(ValueError, match="precision must be native or fp8; got 'int4'"):
        load_model("nowhere", precision="int4")


def test_its_error_on_a_golden():
    assert 0.01 < golden_error("longlive-depths", precision="fp8") < 0.06
