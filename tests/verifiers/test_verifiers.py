"""The learned head, the oracle and the ablations."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from own_verifier import Still
from safetensors.torch import load_file, save_file
from support import DEVICE, TINY, assert_near, naive_sampler, randn, scipy_smooth
from support.tape import HOST_TRAFFIC, Tape

from specforce import Window, generate
from specforce.engine.auxiliary import model_identity, save_auxiliary
from specforce.models.families import random_model
from specforce.verifiers import (
    ChannelVariance,
    ChunkWise,
    Draft,
    FixedBudget,
    FixedDepths,
    Learned,
    Oracle,
    TemporalDifference,
    TrainingFree,
)
from specforce.verifiers.learned import FORMAT, Head


@pytest.fixture
def head_file(model, tmp_path):
    save_auxiliary(
        path := tmp_path / "head", FORMAT, Head(96), {**model_identity(model, "tiny"), "architecture": "conv"}
    )
    return path


def distance(a, b, scale):
    return F.avg_pool2d((a - b).square().mean(0), 2).sqrt() / scale.std()


def test_the_head_is_as_specified():
    assert round(sum(x.numel() for x in Head(1536).parameters()), -4) == 4_110_000
    head, hidden = Head(8).channels_last().requires_grad_(False), torch.randn(1, 3, 4, 5, 8)
    raw = head.out(F.gelu(head.second(F.gelu(head.first(head.norm(hidden).movedim(-1, 1))))))[0, 0]
    got = head(hidden)[0]
    for f, y, x in torch.cartesian_prod(*map(torch.arange, got.shape)).tolist():
        block = raw[f // 2 * 2 :][:2, y // 2 * 2 :][:, :2, x // 2 * 2 :][..., :2]
        assert got[f, y, x] == pytest.approx(float(block.mean()), abs=1e-6)
    assert head(hidden[:, :1, :1]).shape == (1, 1, 1, 5)
    mlp, other = Head(8, "mlp"), hidden.index_fill(3, torch.tensor(0), 1)
    assert torch.allclose(mlp(hidden)[..., 1:], mlp(other)[..., 1:], atol=1e-6)


def test_committed_tokens_keep_their_hidden_state(model, head_file, taped):
    seen, learned = [], Learned(head_file)
    score = learned.score

    def noting(draft):
        seen.append((draft.hidden.clone(), draft.active))
        score(draft)
        with Tape() as tape:
            scores = score(draft)
        assert not [call for call in tape.calls if call[0]._opname in HOST_TRAFFIC]
        return scores

    learned.score = noting
    generate(model, randn(2, 3, 10), frames=6, size=(4, 6), verifier=FixedBudget(learned, (0.5, 0.25, 0.1)))
    for (before, _), (after, active) in pairwise(seen):
        assert torch.equal((before != after).any(-1), active)
    assert len(seen) == 3


def test_a_head_belongs_to_its_model(head_file, tmp_path):
    options = {"frames": 3, "size": (2, 2), "verifier": Learned(head_file)}
    with pytest.raises(ValueError, match=r"made for tiny, of width 96; this model's width is 192"):
        generate(random_model(replace(TINY, dim=192), device=DEVICE), randn(1, 1, 10), **options)
    with pytest.raises(ValueError, match="weights differ"):
        generate(random_model(TINY, seed=5, device=DEVICE), randn(1, 1, 10), **options)
    options["verifier"] = Learned(head_file, other_weights=True)
    assert generate(random_model(TINY, seed=5, device=DEVICE), randn(1, 1, 10), **options).mean_steps == 4
    for metadata, message in (
        ({"format": FORMAT, "version": "2"}, "upgrade"),
        (None, "must have the format"),
        ({"format": FORMAT, "version": "1"}, "damaged"),
    ):
        save_file(load_file(head_file), tmp_path / "other", metadata)
        with pytest.raises(ValueError, match=message):
            Learned(tmp_path / "other")


def test_the_oracle_assembles_dense_drafts_and_they_become_history(demo):
    model, prompt, noise, window = demo.model, demo.encode_prompt("red"), randn(4, 1, 12, 9, 16, 16), Window()
    result = generate(model, prompt, noise=noise, verifier=Oracle(0.1))
    for start in (3, 6):
        own, history = slice(start, start + 3), result.latents[:, :, :start]
        uniform = (torch.full((1, 3, 8, 8), k) for k in range(1, 5))
        drafts = [
            naive_sampler.sample(model, prompt, noise[:, :, :, own], window, d, history)[0][0, :, own] for d in uniform
        ]
        active, scores, want = torch.ones(3, 8, 8, dtype=torch.bool, device=DEVICE), 0, drafts[0]
        for draft, following in pairwise(drafts):
            scores = distance(draft, drafts[-1], drafts[-1]).where(active, scores)
            active &= scipy_smooth(scores[None])[0] > 0.1
            want = following.where(active.repeat_interleave(2, 1).repeat_interleave(2, 2), want)
        assert_near(result.latents[0, :, own], want, 1e-4)
    assert len(result.depths[:, 3:].unique()) > 2


def test_the_ablations_signals(backend):
    latents, history = randn(2, 5, 3, 4, 6), randn(2, 5, 1, 4, 6)
    draft = Draft(1, 0, latents, None, history, torch.ones(2, 3, 2, 3, dtype=torch.bool, device=DEVICE), backend)
    x, earlier = latents[1].double(), torch.cat([history, latents], 2)[1, :, :3]
    assert_near(TemporalDifference().score(draft)[1], distance(x, earlier, x))
    assert_near(ChannelVariance().score(draft)[1], F.avg_pool2d((x - x.mean(0)).square().mean(0), 2) / x.var())
    assert not (TemporalDifference().score(draft._replace(history=None))[:, 0] < math.inf).any()


def test_a_chunk_stops_as_a_whole(model):
    result = generate(model, randn(3, 3, 10), frames=15, size=(4, 6), verifier=ChunkWise(TrainingFree(0.97, 0.8)))
    chunks = result.depths.view(3, 5, -1)
    assert torch.equal(chunks.amin(2), chunks.amax(2)) and len(chunks[:, 1:].unique()) > 1


def test_a_verifier_of_ones_own(demo):
    result = demo(demo.prompts[0], frames=6, verifier=Still())
    again = demo(demo.prompts[0], frames=6, verifier=FixedDepths(result.depths))
    assert 1 < result.depths[:, 3:].float().mean() < 3 and torch.equal(result.latents, again.latents)
