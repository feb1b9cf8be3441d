"""Hooks, swapped modules and quantisers take effect on every linear layer."""

import copy

import pytest
import torch
from support import DEVICE, TINY, WORLD, assert_near, randn
from torch import nn

from specforce import Window, generate
from specforce.engine.arguments import check_request
from specforce.models.families import outline, random_model
from specforce.verifiers import FixedDepths
from specforce.world import Camera, Scene, poses_from_actions

LAYERS = [
    name
    for name, module in outline(WORLD, torch.float32).named_modules()
    if isinstance(module, nn.Linear) and "blocks.1" not in name
]


def sample(model, **options):
    torch.manual_seed(1)
    if model.config.camera:
        options["conditioning"] = Scene(randn(1, 5, 4, 4, 6), Camera(poses_from_actions("forward 12"), chunk=2))
    depths = FixedDepths(torch.randint(1, 5, (1, 4, 2, 3)))
    noise = randn(4, 1, 3, 4, 4, 6)
    return generate(model, randn(1, 3, 10), noise=noise, window=Window(2, 0, 4), verifier=depths, **options).latents


class Negated(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.inner = layer

    def forward(self, x):
        return -self.inner(x)


def hook_after(model, name):
    model.get_submodule(name).register_forward_hook(lambda layer, inputs, output: -output)


def swap(model, name):
    model.set_submodule(name, Negated(model.get_submodule(name)))


def patch_forward(model, name):
    layer = model.get_submodule(name)
    layer.forward = lambda x: -nn.Linear.forward(layer, x)


@pytest.mark.parametrize("name", LAYERS)
def test_a_change_to_any_layer_equals_that_change_to_its_weights(name):
    model = random_model(WORLD, device=DEVICE)
    negated = copy.deepcopy(model)
    for weight in negated.get_submodule(name).parameters():
        weight.neg_()
    expected = sample(negated)
    assert not torch.allclose(sample(model), expected, atol=1e-4)
    for change in (hook_after, swap, patch_forward):
        changed = copy.deepcopy(model)
        change(changed, name)
        assert_near(sample(changed), expected, 2e-5)


def test_a_hook_may_keep_what_it_is_shown():
    model, kept = random_model(TINY, device=DEVICE), []
    model.blocks[0].ffn_out.register_forward_pre_hook(lambda layer, inputs: kept.append((inputs[0], inputs[0].clone())))
    sample(model)
    assert kept and all(torch.equal(*pair) for pair in kept)


def test_a_hook_is_not_lost_in_a_graph(taped):
    model, calls = random_model(TINY, device=DEVICE), []
    plain = sample(model)
    captured = len(taped)
    hook = model.blocks[0].qkv.register_forward_hook(lambda layer, inputs, output: calls.append(1) or -output)
    hooked = sample(model)
    assert (len(calls), len(taped)) == (8, captured) and not torch.allclose(hooked, plain, atol=1e-3)
    assert_near(sample(model, graphs=True), hooked, 2e-5)  # asked for, it is captured anew
    hook.remove()
    assert check_request(model, randn(1, 3, 10)).layout.graphs
    assert_near(sample(model), plain, 2e-5)


def test_a_model_after_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model = random_model(TINY, device=DEVICE)
    rounded = copy.deepcopy(model)
    fingerprint, plain = model.fingerprint(), sample(model)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            rounded.get_submodule(name).weight.copy_(layer.weight.dequantize())
    assert not torch.allclose(sample(model), plain, atol=1e-3) and len(model.fingerprint()) == len(fingerprint)
    assert_near(sample(model), sample(rounded), 2e-5)
