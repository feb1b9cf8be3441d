"""The engine needs no more of a model than the `Generator` protocol."""

import pytest
import torch
import torch.nn.functional as F
from own_model import AttentionOnly, Config
from support import DEVICE, assert_near, randn

from specforce import Schedule, Window, generate, methods
from specforce.engine.segments import to_latents, to_tokens, token_positions
from specforce.models import Traits
from specforce.ops.kv_cache import rope_angles, rotate
from specforce.verifiers import FixedDepths


@pytest.fixture
def other():
    return AttentionOnly(Config()).to(DEVICE)


@torch.no_grad()
def first_flow(model, x, prompt, **rope):
    """Compute the same network's flow on a first chunk at timestep 1000, without the engine."""
    scale, shift = model.modulation(torch.tensor([1000.0], device=DEVICE))[0]
    angles = rope_angles(token_positions(torch.arange(3, device=DEVICE), (2, 3)), 32, **rope)

    def heads(x):
        return F.rms_norm(x, (64,), eps=1e-6).unflatten(2, (2, 32))

    def attend(q, k, v):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2)

    x = model.embed(x)
    for qkv, text in zip(model.qkv, model.text_keys_and_values(F.pad(prompt, (0, 0, 0, 11))), strict=True):
        q, k, v = qkv(F.layer_norm(x, (64,), scale, shift, 1e-6)).chunk(3, 2)
        attended = attend(rotate(heads(q), *angles), rotate(heads(k), *angles), v.unflatten(2, (2, 32)))
        x = x + attended + attend(heads(attended), *text)
    return model.head(x)


def test_another_models_pass_is_the_plain_network(other):
    prompt, noise = randn(1, 5, 8), randn(1, 1, 4, 3, 4, 6)
    x = to_tokens(noise[0])
    result = generate(other, prompt, noise=noise, schedule=Schedule.shifted([1]))
    assert_near(result.latents, to_latents(x - first_flow(other, x, prompt), (2, 3)), 2e-5)


class SingleLatents(AttentionOnly):
    traits = Traits(patch=1, rope_base=256, rope_split=(4, 14, 14), euler=True)

    def __init__(self):
        super().__init__(Config(in_dim=1, out_dim=1))  # its layers take four values
        self.config = Config()


def test_a_models_traits_set_the_patch_the_angles_and_the_sampler():
    model, prompt, noise = SingleLatents().to(DEVICE), randn(1, 5, 8), randn(1, 1, 4, 3, 2, 3)
    x = to_tokens(noise[0], 1)
    for stride in (0.25, 0.75):
        x = x - stride * first_flow(model, x, prompt, base=256, split=(4, 14, 14))
    schedule = Schedule((1000, 1000), (1, 0.75), (1, 0.75))
    assert_near(generate(model, prompt, noise=noise, schedule=schedule).latents, to_latents(x, (2, 3), 1), 2e-5)


def test_merging_batches_and_graphs_change_nothing(other, taped):
    prompt, noise, depths = randn(2, 5, 8), randn(4, 2, 4, 9, 4, 6), torch.randint(1, 5, (2, 9, 2, 3))
    window = Window(3, 0, 6)
    both = generate(other, prompt, noise=noise, window=window, verifier=FixedDepths(depths), graphs=True)
    alone = generate(
        other, prompt[1:], noise=noise[:, 1:], window=window, verifier=FixedDepths(depths[1:]), merge=False
    )
    assert taped
    assert_near(both.latents[1:], alone.latents, 2e-5)


def test_what_cannot_run_is_refused_by_name(other):
    options = {"size": (4, 6), "frames": 6}
    assert generate(other, randn(1, 5, 8), method=methods.NaiveSteps(2), **options).mean_steps == 3
    with pytest.raises(ValueError, match="Reuse works on the parts of a Wan model; got AttentionOnly"):
        generate(other, randn(1, 5, 8), method=methods.Reuse(), **options)
    with pytest.raises(TypeError, match=r"model must be .* got Linear"):
        generate(torch.nn.Linear(2, 2), randn(1, 5, 8), **options)
