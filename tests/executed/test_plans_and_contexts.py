"""A rising step plan under Forcing-KV, and `accelerate`, through compiled kernels and graphs."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import TINY, assert_near

from specforce import accelerate, generate, restore
from specforce.context import ForcingKV, ShortCleanPass
from specforce.models.families import random_model
from specforce.verifiers import FixedBudget, FixedDepths

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("attention, tolerance", [("auto", 2e-2), ("hopper", 2e-2), ("int8", 5e-2)])
def test_a_plan_under_context_policies(attention, tolerance):
    config = replace(TINY, dim=256, num_heads=2, num_layers=3)
    prompt, noise = torch.randn(1, 3, 10), torch.randn(4, 1, 3, 18, 6, 10)
    ranks = FixedDepths(torch.randint(1, 5, (1, 18, 3, 5)))  # scores that no rounding can change
    context = [ForcingKV(torch.tensor([[True, False]] * 3)), ShortCleanPass(2)]
    options = {"verifier": FixedBudget(ranks, (0, 0.3, 0.6)), "context": context}
    model = random_model(config)
    want = generate(model, prompt, noise=noise, **options)
    got = generate(model.to("cuda", torch.bfloat16), prompt.cuda(), noise=noise.cuda(), attention=attention, **options)
    assert torch.equal(got.depths.cpu(), want.depths)
    assert_near(got.latents.cpu(), want.latents, tolerance)


def test_a_generator_leaves_the_gpu_and_comes_back(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[1] / "integrations"), *sys.path])
    from test_generators import own_loop
    from their_network import Generator

    generator = Generator(random_model(TINY, device="cuda"), 3, 9)
    expected = own_loop(generator, 4)
    assert_near(own_loop(accelerate(generator), 4), expected, 1e-2)
    assert not generator.model.blocks[0].modulation.is_cuda
    assert torch.equal(own_loop(restore(generator), 4), expected)
