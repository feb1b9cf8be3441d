"""Context policies against a dense float64 sampler with a mask."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, TINY, assert_near, naive_sampler, randn, thorough
from support.tape import Tape

from specforce import Engine, Window, generate, open_video
from specforce.context import (
    ForcingKV,
    Recent,
    ShortCleanPass,
    classify_heads,
    heads,
    mean_frames,
    parse,
    read_heads,
    write_heads,
)
from specforce.models import family_of
from specforce.models.families import random_model, shapes
from specforce.verifiers import FixedBudget, TrainingFree

HEADS = torch.tensor([[True, False, True], [False, True, False], [True, False, False]])
WINDOW = Window(3, 3, 12)


@pytest.fixture(scope="module")
def model():
    return random_model(replace(TINY, num_layers=3), device=DEVICE)


class Masked(naive_sampler.Network):
    """`rule(network, layer)` gives bool [heads, frames, tokens] for the frames in `seen`."""

    rule = None

    def flow(self, latents, timestep, prompt, cache, own, seen, *rest):
        self.start, self.frames, self.is_clean = own[0], torch.tensor(list(seen)), timestep == 0
        self.is_rewrite = len(own) > 3
        return super().flow(latents, timestep, prompt, cache, own, seen, *rest)

    def attend(self, name, q, k, v):
        if "cross" in name or self.is_rewrite:
            return super().attend(name, q, k, v)
        self.keys = k.flatten(1, 2)
        mask = self.rule(int(name.split(".")[1])).expand(3, *self.keys.shape[:2]).flatten(1)[:, None]
        q, k, v = (x.flatten(0, 2).transpose(0, 1) for x in (q, k, v))
        return self.linear(f"{name}.o", F.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).flatten(1))


def short_clean(self, layer):
    return ((self.frames >= self.start - 2) | (not self.is_clean))[:, None]


def recent(self, layer):
    return ((self.frames < 1) | (self.frames >= self.start - 4) | ~HEADS[layer][:, None])[..., None]


def forcing_kv(self, layer):
    mask = ((self.frames == 0) | (self.frames >= self.start - 1))[None, :, None].repeat(3, 1, 12)
    if layer == 1 and self.start >= 12:
        self.places = [self.frames.tolist().index(f) for f in range(self.start - 4, self.start)]
        keys = self.keys[self.places][:, :, ~HEADS[1]].flatten(2)
        self.least = F.cosine_similarity(keys[:-1], keys[1:], 2).view(18, 2).mean(1).argsort()[:6].tolist()
    if layer and self.start >= 12:
        for strip in self.least:
            mask[~HEADS[layer], self.places[strip // 6], 2 * (strip % 6) : 2 * (strip % 6) + 2] = True
    return mask


def both(self, layer):
    return short_clean(self, layer) & recent(self, layer)


@pytest.mark.parametrize(
    "context, rule, options",
    [
        pytest.param(ShortCleanPass(2), short_clean, {}, marks=pytest.mark.quick),
        (Recent(1, 4, HEADS), recent, {"merge": False, "window": Window(3, 3, 12, relative=True)}),
        pytest.param(ForcingKV(HEADS), forcing_kv, {}, marks=pytest.mark.quick),
        (ForcingKV(HEADS), forcing_kv, {"window": Window(3, 1, 8), "switch": 15}),
        ([ShortCleanPass(2), Recent(1, 4, HEADS)], both, {"window": Window(3, 0, None), "switch": 9}),
    ],
)
def test_a_policy_is_a_mask_on_dense_attention(model, monkeypatch, context, rule, options):
    monkeypatch.setattr(naive_sampler, "Network", type("Network", (Masked,), {"rule": rule}))
    options = {"window": WINDOW} | options
    prompts = {frame: randn(2, 3, 10) for frame in (0, options.pop("switch", 0))}
    noise = randn(4, 2, 3, 21, 6, 8)
    budget = FixedBudget(TrainingFree(), (0.5, 0.3, 0))
    result = generate(model, prompts, noise=noise, context=context, verifier=budget, **options)
    expected, _ = naive_sampler.sample(model, prompts, noise, options["window"], result.depths)
    assert_near(result.latents, expected, 1e-4)
    assert (
        result.latents - generate(model, prompts, noise=noise, verifier=budget, **options).latents
    ).abs().max() > 1e-2


@pytest.mark.parametrize("attention", ["torch", thorough("triton"), "int8"])
def test_recent_frames_are_a_shorter_window(attention):
    model = random_model(replace(TINY, dim=128, num_heads=1), device=DEVICE)
    options = {"prompt_embeds": randn(1, 3, 10), "frames": 15, "size": (4, 6), "attention": attention}
    options["verifier"] = FixedBudget(TrainingFree(), (0, 0, 0.5))
    short = generate(model, window=Window(3, 3, 9), **options)
    ranged = generate(model, window=WINDOW, context=Recent(3, 3), **options)
    assert_near(ranged.latents, short.latents, 1e-2 if attention == "int8" else 1e-5)


def test_streams_at_different_positions_each_have_their_own_ranges(model):
    prompts = randn(2, 1, 3, 10)
    options = {"context": [ForcingKV(HEADS), ShortCleanPass()], "size": (6, 8), "window": WINDOW}
    with Engine(model, max_streams=2, **options) as engine:
        engine.add(prompts[0], 0)
        for number in range(7):
            if number == 2:
                engine.add(prompts[1], 1)
            chunks = engine.step()
    for id, chunk in chunks.items():
        alone = generate(model, prompts[id], seed=id, frames=21 - 6 * id, **options)
        assert_near(chunk.latents, alone.latents[:, :, -3:], 1e-4)


@pytest.mark.parametrize("prefix_frames", [0, 15])
def test_strips_are_chosen_once_a_chunk(model, monkeypatch, prefix_frames):
    """A chunk of prefix frames has no step, so its clean pass chooses."""
    starts = []
    choose = ForcingKV.choose
    monkeypatch.setattr(ForcingKV, "choose", lambda *args: starts.append(int(args[1].ages[0, 0])) or choose(*args))
    initial = randn(1, 3, prefix_frames, 6, 8)
    generate(model, randn(1, 3, 10), frames=21, initial_latents=initial, context=ForcingKV(HEADS), graphs=False)
    assert starts == list(range(0, 21, 3))


def test_streams_that_take_turns_keep_their_own_strips(model):
    """A newcomer's first chunk runs between another stream's steps and its clean pass."""
    prompt = randn(1, 3, 10)
    options = {"context": ForcingKV(HEADS), "size": (6, 8), "window": WINDOW, "verifier": None}
    with Engine(model, max_streams=2, **options) as engine:
        engine.add(prompt, 0)
        for number in range(7):
            if number == 5:
                engine.add(prompt, 1)
            chunks = engine.step()
    assert_near(chunks[0].latents, generate(model, prompt, frames=21, **options).latents[:, :, -3:], 1e-4)


def test_a_pass_lists_the_blocks_of_all_layers_at_once(model):
    with open_video(model, randn(1, 3, 10), size=(4, 4), context=ForcingKV(), backend="triton", graphs=False) as video:
        launches = []
        for _ in range(2):
            with Tape() as tape:
                video.step(randn(*video.shape), 1000)
            launches.append(tape.names.count("list_key_blocks"))
    assert launches == [2, 1]  # a chunk's first pass lists them again, once it has chosen the strips


@pytest.mark.thorough
def test_one_graph_serves_every_chunk(model, taped):
    options = {"prompt_embeds": randn(1, 3, 10), "frames": 21, "size": (6, 8), "context": ForcingKV(HEADS)}
    options |= {"verifier": FixedBudget(TrainingFree(), (0, 0, 0)), "backend": "triton"}
    assert_near(generate(model, graphs=True, **options).latents, generate(model, graphs=False, **options).latents, 1e-5)


def test_the_frames_that_a_head_reads_are_counted():
    config = shapes()["1.3b"]
    assert mean_frames([ForcingKV()], config, WINDOW, 30, clean=False) == pytest.approx(5 + 29 / 30)
    assert mean_frames([ShortCleanPass()], config, WINDOW, 30, clean=True) == 6
    assert mean_frames([ShortCleanPass()], config, WINDOW, 30, clean=False) == 12


def test_a_head_is_static_if_recent_frames_have_its_attention(model, monkeypatch):
    shares = {}

    def measure(self, layer):
        return torch.ones(1, 1, 1, dtype=torch.bool)

    class Measuring(Masked):
        rule = measure

        def attend(self, name, q, k, v):
            if "self" in name and not self.is_clean and self.start >= 9:
                weights = torch.einsum("abchd,fyxhd->habcfyx", q, k[3:]).div(32**0.5).flatten(4).softmax(4)
                shares.setdefault(name, []).append(weights[..., -4 * 6 :].sum(4).flatten(1).mean(1))
            return super().attend(name, q, k, v)

    monkeypatch.setattr(naive_sampler, "Network", Measuring)
    prompt, noise = randn(1, 3, 10), randn(4, 1, 3, 12, 4, 6)
    naive_sampler.sample(model, prompt, noise, WINDOW)
    expected = torch.stack([torch.stack(each).mean(0) for each in shares.values()])
    middle = float(expected.flatten().sort()[0][4:6].mean())
    monkeypatch.setattr("specforce.context.heads.STATIC_SHARE", middle)
    assert torch.equal(classify_heads(model, prompt, noise=noise, window=WINDOW), expected >= middle)


def test_head_files(tmp_path):
    layers = [{"layer_idx": 1, "static_head": [1], "dynamic_head": [0, 2]}]
    (file := tmp_path / "theirs.json").write_text(json.dumps({"num_layers": 2, "num_heads": 3, "layers": layers}))
    assert read_heads(file).tolist() == [[False] * 3, [False, True, False]]
    file.write_text(json.dumps([layers[0] | {"layer_idx": 0}]))
    assert read_heads(file).tolist() == [[False, True, False]]
    write_heads(file, HEADS)
    assert parse(f"forcing-kv:{file}") == ForcingKV(HEADS)
    file.write_text(json.dumps({"num_layers": 2, "num_heads": 4, "layers": layers}))
    with pytest.raises(ValueError, match="must name each head once"):
        read_heads(file)


def test_policies_as_text():
    assert [parse(text) for text in ("short-clean:2", "recent:3,3")] == [ShortCleanPass(2), Recent(3, 3)]
    for text in ("recent:3", "short-clean:-1", "dummy"):
        with pytest.raises(ValueError, match="a context must be"):
            parse(text)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"context": Recent(4, 3)}, "reads a sink of 4"),
        ({"context": ForcingKV(), "window": Window(3, 3, 9)}, "at least 10 frames .*; got 9. Try --window 3,3,10"),
        ({"context": ForcingKV(HEADS[:2])}, r"heads must be \[3, 3\]"),
        ({"context": Recent(3, 3), "attention": "cudnn"}, "cudnn"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(model, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        generate(model, randn(1, 3, 10), frames=3, size=(4, 4), **options)


def test_a_retrieved_memory_takes_no_policy():
    model = random_model(shapes()["small-worldplay"], device=DEVICE)
    scene = family_of(model).random_scene(model, 4, (4, 4), 4)
    with pytest.raises(ValueError, match="takes no context"):
        generate(model, randn(1, 3, model.config.text_dim), conditioning=scene, context=ShortCleanPass())


def test_forcing_kv_keeps_the_first_frame_in_a_window_without_a_sink(model):
    prompt = randn(1, 3, 10)
    asked, meant = (
        generate(model, prompt, frames=12, size=(4, 6), window=Window(2, sink, 6), context=ForcingKV()).latents
        for sink in (0, 1)
    )
    assert torch.equal(asked, meant)


def test_a_layer_may_be_listed_only_once(tmp_path):
    layers = [{"layer_idx": 0, "static_head": [n], "dynamic_head": [1 - n]} for n in (0, 1)]
    (file := tmp_path / "heads.json").write_text(json.dumps(layers))
    with pytest.raises(ValueError, match="lists a layer twice"):
        read_heads(file)


@pytest.mark.parametrize("size", [9, None])
def test_the_first_frame_never_counts_against_a_head(model, monkeypatch, size):
    counted = []
    log_mass = heads._log_mass
    monkeypatch.setattr(heads, "_log_mass", lambda *x: counted.append((x[0].ages[0], x[1])) or log_mass(*x))
    classify_heads(model, randn(1, 3, 10), frames=15, size=(2, 2), window=Window(3, 0, size))
    ages, frames = counted[-1]
    assert ages[0] == 12 and frames.tolist() == [False] + [True] * (len(frames) - 1)


def test_strips_are_read_straight_after_a_switch_that_moves_the_sink(model, monkeypatch):
    chosen = []
    choose = ForcingKV.choose
    monkeypatch.setattr(ForcingKV, "choose", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    options = {"window": Window(3, 1, 9), "keep_sink": False, "context": ForcingKV(), "graphs": False}
    generate(model, {0: randn(1, 3, 10), 15: randn(1, 3, 10)}, frames=21, size=(6, 8), **options)
    assert [int(strips.sum()) for strips in chosen] == [0, 0, 0, 0, 6, 6, 6]
