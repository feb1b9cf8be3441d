"""`spec_verify`, and draft-then-verify decoding against transformers' greedy search."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from knowing import Knowing
from support import DEVICE, DTYPES, ints, strided

from specforce import ops, specdec
from specforce.ops.testing import references
from specforce.specdec import verifying
from specforce.specdec.drafter import Source
from specforce.specdec.training import glance
from specforce.specdec.verifying import DraftLength


@pytest.mark.parametrize("backend", ["torch", "triton"])
@settings(max_examples=25)
@given(
    st.integers(0, 3),
    st.integers(0, 5),
    st.sampled_from([1, 7, 2049, 40000]),
    st.integers(1, 4),
    st.sampled_from([0, 0.5, math.inf]),
    st.sampled_from(DTYPES),
)
def test_spec_verify_with_many_ties(backend, B, k, V, beta, tau, dtype):
    torch.manual_seed(B + k + V)
    logits = (torch.randn(B, k + 1, V) * 2).round().div(2).to(DEVICE, dtype)
    ranks = torch.randint(min(V, beta + 1), (B, k + 1, 1), device=DEVICE) * (
        torch.rand(B, k + 1, 1, device=DEVICE) < 0.5
    )
    draft = logits.argsort(dim=2, descending=True, stable=True).gather(2, ranks)[:, :k, 0]
    got = ops.spec_verify(strided(logits), strided(draft), beta, tau, backend=backend)
    assert all(map(torch.equal, got, references.spec_verify(logits, draft, beta, tau)))


def test_spec_verify_at_the_edges(backend):
    logits = torch.full((4, 3, 256000), -math.inf, device=DEVICE)
    logits[0, :, -1], logits[1, :, 9], logits[1, 1, 70000], logits[3, :, 5] = 0, 1, math.nan, 1
    kept, following = ops.spec_verify(logits, ints([[255999, 255999], [9, 9], [0, 3], [-1, 256000]]), backend=backend)
    assert (kept.tolist(), following.tolist()) == ([2, 1, 1, 0], [255999, 70000, 0, 5])
    for options, message in (
        ({"beta": 0}, "beta"),
        ({"tau": math.nan}, "tau"),
        ({"draft": ints([[1]] * 4)}, r"k\+1=2"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.spec_verify(**{"logits": logits, "draft": ints([[1, 1]] * 4), **options})


@pytest.fixture(params=["t5", "bart"])
def tiny(request):
    """Return a tiny target and its sources. T5 has relative positions, and BART a short table of absolute ones."""
    transformers = pytest.importorskip("transformers")
    special = {"vocab_size": 12, "d_model": 32, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
    if request.param == "t5":
        config = transformers.T5Config(d_kv=8, d_ff=32, num_layers=2, num_heads=2, initializer_factor=4.0, **special)
    else:
        sizes = {
            f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
        }
        config = transformers.BartConfig(
            max_position_embeddings=14, init_std=0.5, forced_eos_token_id=None, **sizes, **special
        )
    ids = torch.randint(3, 12, (8, 7)) * (torch.arange(7) < torch.randint(2, 8, (8, 1)))
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval().to(DEVICE), ids.to(DEVICE)


@pytest.mark.quick
def test_any_drafter_gives_the_greedy_output(tiny):
    target, ids = tiny
    common = target.generate(ids, attention_mask=ids > 0, max_new_tokens=14)[:, 3:].flatten().bincount().argsort()[-2]
    target.generation_config.eos_token_id = [1, int(common)]  # so that rows end at different times
    greedy = target.generate(ids, attention_mask=ids > 0, max_new_tokens=14)
    for drafter in (
        Knowing(greedy, 4, 0.3),
        Knowing(greedy, 20, 0.1),
        specdec.Drafter(target, 3, 1, 64).eval(),
        specdec.CopyDrafter(),
        Knowing(greedy, 3, 0),
    ):
        got = specdec.generate(target, drafter, ids, max_new_tokens=14)
        assert torch.equal(got.sequences, greedy)
    assert len(got.lengths.unique()) > 1 and torch.equal(got.rounds, (got.lengths + 3) // 4)


only_bart = pytest.mark.parametrize("tiny", ["bart"], indirect=True)  # the tiny T5 repeats one token


@pytest.fixture
def any_length(monkeypatch):
    """Choose draft lengths at random, in place of timings, which could lead to any length."""
    rng = random.Random(0)
    monkeypatch.setattr(DraftLength, "choose", lambda self, available: rng.randint(0, available))


@only_bart
@pytest.mark.parametrize(
    "setting",
    [
        {"no_repeat_ngram_size": 2, "min_length": 9, "forced_bos_token_id": 3, "forced_eos_token_id": 1},
        {"repetition_penalty": 3.0, "min_new_tokens": 4, "exponential_decay_length_penalty": (2, 1.5)},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 3},
        {"bad_words_ids": [[4], [5, 5]], "sequence_bias": [[[6, 7], 9.0], [[6], 2.0]], "suppress_tokens": [8, 9]},
        {"begin_suppress_tokens": list(range(10)), "forced_bos_token_id": 4, "remove_invalid_values": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_the_generation_config_is_applied(tiny, any_length, setting):
    target, ids = tiny
    plain = target.generate(ids, attention_mask=ids > 0, max_new_tokens=12)
    target.generation_config.update(**setting)
    greedy = target.generate(ids, attention_mask=ids > 0, max_new_tokens=12)
    assert not torch.equal(greedy, plain)
    for drafter in (specdec.CopyDrafter(), Knowing(greedy, 4, 0.1)):
        for adaptive in (False, True):
            got = specdec.generate(target, drafter, ids, max_new_tokens=12, beta=1, adaptive=adaptive)
            assert torch.equal(got.sequences, greedy)


@only_bart
def test_what_cannot_be_applied_is_refused(tiny):
    target, ids = tiny
    with pytest.raises(TypeError, match=r"such as CopyDrafter\(\)"):
        specdec.generate(target, specdec.CopyDrafter, ids)
    target.generation_config.guidance_scale = 2.0
    with pytest.raises(ValueError, match="cannot apply guidance_scale"):
        specdec.generate(target, specdec.CopyDrafter(), ids)


@only_bart
def test_a_lenient_output_does_not_depend_on_timings(tiny, any_length):
    """Check the rule itself: at each position, the copied token if it is near the best, or else the best."""
    target, ids = tiny
    drafter = specdec.CopyDrafter(k=3)
    got = specdec.generate(target, drafter, ids, max_new_tokens=12, beta=4, tau=5.0)
    assert not torch.equal(got.sequences, target.generate(ids, attention_mask=ids > 0, max_new_tokens=12))
    all_logits = target(ids, ids > 0, decoder_input_ids=got.sequences[:, :-1]).logits
    propose = drafter.start(Source(ids, ids > 0, None))
    rows = torch.arange(len(ids), device=DEVICE)
    for length, logits in enumerate(all_logits.unbind(1), 1):
        copied = propose(rows, got.sequences[:, :length], torch.full_like(rows, length))[:, :1]
        best = logits.topk(4)
        passes = ((best.indices == copied) & (best.values >= best.values[:, :1] - 5)).any(1)
        expected = torch.where(passes, copied[:, 0], best.indices[:, 0])
        assert ((got.sequences[:, length] == expected) | (got.lengths < length)).all()

    alone = specdec.generate(target, drafter, ids[:1], max_new_tokens=12, beta=4, tau=5.0).sequences[0]
    assert torch.equal(alone, got.sequences[0, : len(alone)])


@only_bart
@pytest.mark.parametrize("wrong, token_cost, passes", [(0, 0, range(3, 6)), (1, 0, [13]), (0, 99, range(7, 13))])
def test_drafts_go_to_the_target_only_while_they_pay(tiny, monkeypatch, wrong, token_cost, passes):
    target, ids = tiny
    target.generation_config.update(eos_token_id=None, suppress_tokens=[5])
    greedy = target.generate(ids[:1], attention_mask=ids[:1] > 0, max_new_tokens=13)
    widths = []
    target.register_forward_hook(lambda module, inputs, output: widths.append(output.logits.shape[1]))
    monkeypatch.setattr(verifying, "perf_counter", lambda: sum(1 + token_cost * (width - 1) for width in widths))
    got = specdec.generate(target, Knowing(greedy, 8, wrong), ids[:1], max_new_tokens=13, beta=1, adaptive=True)
    assert torch.equal(got.sequences, greedy)
    assert len(widths) in passes
    assert not wrong or max(widths) == 1


def test_training_teaches_the_drafter_and_its_file_keeps_that(tiny, tmp_path):
    target, ids = tiny
    own = target.config.model_type == "bart"
    drafter, options = specdec.Drafter(target, 4, 1, 64, own_encoder=own), {"max_new_tokens": 12, "beta": 1}
    before = specdec.generate(target, drafter.eval(), ids, **options)
    pairs = [
        (x[x > 0].tolist(), y[: n + 1].tolist()) for x, y, n in zip(ids, before.sequences, before.lengths, strict=True)
    ]
    specdec.train_drafter(drafter, target, pairs, updates=120, batch=16, rate=5e-3)
    drafter.save(tmp_path / "drafter")
    after = specdec.generate(target, specdec.Drafter.load(tmp_path / "drafter", target), ids, **options)
    assert torch.equal(after.sequences, before.sequences) and after.tokens_per_round > before.tokens_per_round + 1


def test_glancing_reveals_a_share_of_the_count_of_wrong_masks():
    inside = torch.arange(9) < torch.tensor([[9], [5], [1]])
    revealed = glance(torch.tensor([[1] * 7 + [0] * 2, [1] * 9, [1] * 9]).bool(), inside, 0.5)
    assert revealed.sum(1).tolist() == [3, 2, 0] and not (revealed & ~inside).any()


@pytest.mark.thorough
def test_the_real_t5_small():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
        target = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(DEVICE)
    except OSError:
        pytest.skip("needs google-t5/t5-small from Hugging Face")
    texts = [
        "The cache never moves.",
        "Most tokens settle long before the last step, so we stop computing them.",
        "Yes.",
    ]
    inputs = tokenizer(
        [f"translate English to German: {text}" for text in texts], padding=True, return_tensors="pt"
    ).to(DEVICE)
    greedy = target.generate(**inputs, max_new_tokens=20, do_sample=False)
    untrained = specdec.Drafter(target, 2, 1, 64, torch.arange(50)).eval()
    for drafter in (Knowing(greedy, 5, 0.3), untrained, specdec.CopyDrafter()):
        assert torch.equal(specdec.generate(target, drafter, **inputs, max_new_tokens=20, beta=1).sequences, greedy)
