"""`accelerate` where the caller owns the loop, its refusal of forks, and its copy of the weights."""

import copy
import gc
import inspect
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, TINY, assert_near, checkpoint_of, randn
from their_network import Attention, Generator, SelfForcingNetwork, new_caches
from their_pipelines import Pipeline

from specforce import accelerate, restore
from specforce.models.families import random_model


def caches(generator):
    return new_caches(generator, batch=2, frames=9, frame_tokens=6)


def call_once(generator, state, start, timestep=500, x=None, **others):
    x = randn(2, 3, 3, 4, 6) if x is None else x
    prompt = {"prompt_embeds": torch.ones(2, 4, 10, device=DEVICE, dtype=x.dtype)}
    return generator(x, prompt, torch.full((2, 3), timestep), current_start=6 * start, **state, **others)[1]


def empty(state):
    for cache in state["kv_cache"]:
        cache["global_end_index"] = torch.tensor([0])
        cache["local_end_index"] = torch.tensor([0])


def own_loop(generator, chunks=5, switches=(), new_sink=False, state=None):
    """Every draft of a loop like that of their servers."""
    torch.manual_seed(1)
    state, prompt, drafts, video = state or caches(generator), randn(2, 4, 10), [], []

    def call(x, timestep, start, **others):
        times = torch.full(x.shape[:2], timestep)
        drafts.append(generator(x, {"prompt_embeds": prompt}, times, current_start=6 * start, **state, **others)[1])
        return drafts[-1]

    for start in range(0, 3 * chunks, 3):
        if start in switches:
            prompt = randn(2, 4, 10)
            state["crossattn_cache"] = caches(generator)["crossattn_cache"]
            call(torch.cat(video[-3:], 1), 0, max(start - 9, 0), sink_recache_after_switch=new_sink)
        video.append(call(call(randn(2, 3, 3, 4, 6), 1000, start), 625, start))
        call(video[-1], 0, start)
    return torch.cat(drafts, 1)


@pytest.mark.quick
@pytest.mark.parametrize("new_sink", [False, True])
def test_a_callers_loop_gets_what_it_got_before(model, new_sink):
    generator = Generator(model, 3, 9)
    expected = own_loop(generator, 7, (6, 15), new_sink)
    state = caches(generator)
    assert_near(own_loop(accelerate(generator), 7, (6, 15), new_sink, state), expected, 1e-5)
    assert [int(cache["global_end_index"]) for cache in state["kv_cache"]] == [21 * 6] * 2
    assert torch.equal(own_loop(restore(generator), 7, (6, 15), new_sink), expected)


def test_an_emptied_cache_starts_a_video_under_the_prompt_that_it_holds(model):
    generator = accelerate(Generator(model, 3, 9), warm_up=(2, 3, 3, 4, 6))
    state = caches(generator)
    first = own_loop(generator, state=state)
    state["kv_cache"][0]["global_end_index"] = 0
    assert torch.equal(own_loop(generator, state=state), first)
    with pytest.raises(ValueError, match="frames from 15 on"):
        own_loop(generator, state=state)


@pytest.mark.thorough
def test_replayed_graphs_give_the_same(model, taped):
    generator = Generator(model, 3, 9)
    expected = own_loop(generator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specforce.engine.kernels.pick_backend", lambda *_: "triton")
        assert_near(own_loop(accelerate(generator, graphs=True)), expected, 1e-4)


def test_fused_projections_are_the_ones_that_count(model):
    generator = Generator(model, 0, 9)
    for block in generator.model.blocks:
        block.self_attn.to_qkv = torch.nn.Linear(96, 3 * 96, device=DEVICE).requires_grad_(False)
    expected = own_loop(generator)
    assert_near(own_loop(accelerate(generator)), expected, 1e-5)


class AveragedSink(Attention):
    def evict(self, cache, sink, count):
        cache["v"][:, :sink].lerp_(cache["v"][:, sink : sink + count], 0.001)
        super().evict(cache, sink, count)


class OtherPositions(Attention):
    def evict(self, cache, sink, count):
        cache["k"][:, :sink, :, :2] *= -1  # one pair of channels, which only the growth of the error shows in 16 bits
        super().evict(cache, sink, count)


class OtherScale(Attention):
    def attend(self, q, k, v):
        return super().attend(2 * q, k, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "attention, message",
    [(AveragedSink, "sink changes"), (OtherPositions, "differs .* in chunk 4"), (OtherScale, "differs .* in chunk 1")],
)
def test_a_fork_is_refused_by_name_and_left_as_it_was(model, attention, message, dtype):
    accelerate(Generator(model, 3, 9).to(dtype))
    fork = Generator(model, 3, 9, attention).to(dtype)
    with pytest.raises(ValueError, match=f"their_network.Network: its .*{message}"):
        accelerate(fork)
    assert "_forward_inference" not in vars(fork.model)


def test_a_hook_is_refused_whenever_it_is_added(model):
    generator = accelerate(Generator(model, 3, 9))
    generator.model.blocks[1].ffn.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"blocks.1.ffn has a hook"):
        own_loop(generator)


@pytest.mark.parametrize("load", ["state dict", "data", "some rows", "numpy", "adapter"])
def test_later_weights_are_used_and_a_copy_has_its_own(model, load):
    original = accelerate(Generator(model, 3, 9))
    before = own_loop(original, 2)
    generator = copy.deepcopy(original)
    assert torch.equal(own_loop(generator, 2), before)
    if load == "state dict":
        generator.model.load_state_dict(checkpoint_of(random_model(TINY, 5)))
    elif load == "data":
        generator.model.blocks[0].ffn[0].weight.data *= 2
    elif load == "some rows":
        generator.model.blocks[0].self_attn.o.weight.data[:48] = 0
    elif load == "numpy":
        generator.model.blocks[0].self_attn.o.weight.numpy()[5:50] = 0
    else:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["q", "v"], init_lora_weights=False)
        generator.model = peft.get_peft_model(generator.model, config).requires_grad_(False)
    after = own_loop(generator, 2)
    assert_near(after, own_loop(restore(generator), 2), 1e-5)
    assert (after - before).abs().max() > 1e-2
    assert torch.equal(own_loop(original, 2), before)


def test_a_pipeline_follows_its_weights_and_is_restored(model):
    prompts, noise = {"a": randn(4, 10)}, randn(1, 3, 3, 4, 6)
    other = random_model(replace(TINY), 5, DEVICE)
    pipeline = accelerate(Pipeline(model, prompts), warm_up=noise.shape)
    twin = copy.deepcopy(pipeline)
    twin.generator.model.load_state_dict(checkpoint_of(other))
    videos = []
    for each in (twin, accelerate(Pipeline(other, prompts)), pipeline):
        torch.manual_seed(0)
        videos.append(each.inference(noise, ["a"]))
    assert torch.equal(videos[0], videos[1]) and not torch.equal(videos[0], videos[2])
    torch.manual_seed(0)
    assert_near(restore(twin).inference(noise, ["a"]), videos[0], 1e-5)
    assert twin.caches["kv_cache"][0]["k"].any()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"kv_cache_attention_bias": 0.3}, "cannot honour kv_cache_attention_bias"),
        ({"kv_cache": None}, "needs kv_cache"),
        ({"timestep": torch.zeros(2, 2)}, r"timestep must be a number, \[F=3\]"),
        ({"conditional_dict": {"prompt_embeds": torch.zeros(4, 4, 10)}}, "one prompt per video; got 4 for 2"),
        ({"current_start": 1}, "whole frames"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused(model, arguments, message):
    generator = accelerate(Generator(model, 3, 9))
    usual = {"conditional_dict": {"prompt_embeds": randn(2, 4, 10)}, "timestep": torch.zeros(2, 3), "current_start": 0}
    with pytest.raises(ValueError, match=message):
        generator(randn(2, 3, 3, 4, 6), **usual | caches(generator) | arguments)


def test_each_frame_may_have_its_own_timestep(model):
    generator, results = Generator(model, 3, 9), []
    x, prompt = randn(2, 3, 3, 4, 6), {"prompt_embeds": randn(2, 4, 10)}
    for _ in range(2):
        timesteps = torch.tensor([[0, 900, 900], [300, 600, 900]])
        results.append(generator(x, prompt, timesteps, current_start=0, **caches(generator))[0])
        accelerate(generator)
    assert_near(results[1], results[0], 1e-5)


FOUR = [1000, 900, 700, 400, 0]
DENSE, PLANNED = [18] * 5, [18, 4, 4, 9, 18]


@pytest.mark.parametrize(
    "chunks, rows",
    [
        ([FOUR, FOUR, FOUR], PLANNED),
        ([[0], FOUR], DENSE),  # prefix frames tell no schedule
        ([FOUR, [0], FOUR], PLANNED),
        ([FOUR, [950, *FOUR[1:]]], PLANNED),
        ([FOUR, [1000, 900, 800, 400, 0]], [18, 4, 18, 18, 18]),
        ([FOUR, [1000, 900, 700, 400, 200, 0]], [18, 4, 4, 9, 18, 18]),
        ([FOUR, [1000, 900, 0]], [18, 4, 18]),
        ([[*FOUR, 0], FOUR], PLANNED),  # the second clean pass is no step
        ([[*FOUR[:4], 100]] * 2, PLANNED),  # nor is a clean pass at a noise level
        ([[1000, 1000, 500, 500, 0]] * 2, DENSE),
        ([[1000, 0], [1000, 500, 0], [1000, 500, 0]], [18, 18, 18]),  # a first chunk may have fewer steps
    ],
)
def test_a_chunk_skips_tokens_while_it_repeats_the_last_ones_timesteps(model, computed_rows, chunks, rows):
    generator = accelerate(Generator(model, 3, 9), mean_steps=2)
    state = caches(generator)
    for number, timesteps in enumerate(chunks):
        computed_rows.clear()
        for timestep in timesteps:
            call_once(generator, state, 3 * number, timestep)
    assert computed_rows == [2 * count for count in rows]


def test_a_plan_that_the_steps_cannot_hold_is_refused(model):
    generator = accelerate(Generator(model, 3, 9), mean_steps=3)
    with pytest.raises(ValueError, match=r"mean steps must be in \[1, 2\]; got 3"):
        own_loop(generator)


def test_a_committed_token_keeps_its_draft_under_the_generators_own_sigmas(model):
    class Tabled(Generator):
        scheduler = SimpleNamespace(timesteps=torch.tensor([1000, 560, 0]), sigmas=torch.tensor([1, 0.56, 0]))

    generator = accelerate(Tabled(model, 3, 9), mean_steps=1)
    state, prompt = caches(generator), {"prompt_embeds": randn(2, 4, 10)}
    for start in (0, 18):
        drafts = []
        for timestep, sigma in ((1000, 1), (500, 0.56), (0, 0)):
            x = randn(2, 3, 3, 4, 6)
            drafts.append(
                x - sigma * generator(x, prompt, torch.full((2, 3), timestep), current_start=start, **state)[0]
            )
    assert_near(drafts[1], drafts[0], 1e-6)


def test_kreas_server_skips_tokens_though_it_empties_the_cache(model, computed_rows, monkeypatch):
    monkeypatch.setattr("specforce.integrations.trial.KREA_SIZE", (4, 6))
    generator = Generator(model, network=SelfForcingNetwork)
    network = generator.model
    network.num_frame_per_block = 3
    network.blocks[0].self_attn.fused_projections = False
    accelerate(generator, mean_steps=2)
    state = caches(generator)
    for chunk in range(3):
        empty(state)
        computed_rows.clear()
        if chunk:
            network.block_mask = "block-causal"
            call_once(generator, state, 3, timestep=0)
            network.block_mask = None
        for timestep in FOUR[:4]:
            call_once(generator, state, 3 if chunk else 0, timestep)
        assert computed_rows == ([36, 36, 8, 8, 18] if chunk else [36] * 4)


def test_the_cache_is_held_once_and_freed_with_theirs(model):
    generator = accelerate(Generator(model, 3, 9))
    state = caches(generator)
    theirs = [weakref.ref(cache[name]) for cache in state["kv_cache"] for name in "kv"]
    own_loop(generator, 2, state=state)
    assert not any(tensor() is not None for tensor in theirs)
    assert state["kv_cache"][1]["v"].shape == (2, 54, 3, 32)
    ours = weakref.ref(state["kv_cache"][0]["specforce"].video)
    gc.disable()
    try:
        del state
        assert ours() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda layers: layers[1]["k"].clone(), "cannot be read, saved or written; got clone"),
        (lambda layers: layers[0]["v"][:, :6], "cannot be read"),
        (lambda layers: layers[0]["k"].copy_(torch.ones(1)), "got copy_"),
        (lambda layers: layers[1].update(k=torch.zeros(2, 54, 3, 32)), "that were put in kv_cache"),
        (lambda layers: layers[0]["global_end_index"].fill_(18), "rewound or copied back"),
        (lambda layers: layers[0]["local_end_index"].fill_(18), "rewound or copied back"),
        (lambda layers: layers[1]["v"].zero_(), "after zeroing"),
        (lambda layers: layers.extend([copy.deepcopy(layers.pop(0)) for _ in range(2)]), "is a copy"),
    ],
)
def test_a_cache_that_the_caller_edits_is_refused(model, change, message):
    generator = accelerate(Generator(model, 3, 9))
    state = caches(generator)
    first = own_loop(generator, 2, state=state)
    with pytest.raises((RuntimeError, ValueError), match=message):
        change(state["kv_cache"])
        call_once(generator, state, 6)
    empty(state)
    assert torch.equal(own_loop(generator, 2, state=state), first)


@pytest.mark.parametrize(
    "change, name",
    [
        (lambda network: network.blocks[1].ffn[0].weight.data[:3].zero_(), "blocks.1.ffn.0.weight"),
        (lambda network: network.head.head.bias.data.add_(1), "head.head.bias"),
        (lambda network: setattr(network.blocks[0].self_attn, "heads", 1), "self_attn.heads"),
        (lambda network: network.blocks[0].ffn.register_forward_hook(lambda *_: None), "ffn.hooks"),
    ],
)
def test_a_change_between_two_steps_is_refused_by_name(model, change, name):
    generator = accelerate(Generator(model, 3, 9))
    state = caches(generator)
    call_once(generator, state, 0)
    change(generator.model)
    with pytest.raises(RuntimeError, match=f"{name} has changed in the middle of a video"):
        call_once(generator, state, 0)


def test_a_setting_that_we_do_not_know_is_tried_when_it_takes_effect(model):
    generator = accelerate(Generator(model, 3, 9))
    generator.model.blocks[0].self_attn.norm_q.eps = 1.0
    with pytest.raises(ValueError, match="its first self-attention differs"):
        own_loop(generator)


def test_a_network_with_another_kind_of_cache_is_refused_by_name(model):
    generator = Generator(model, 3, 9)
    del generator.model.blocks[0].self_attn.sink_size
    with pytest.raises(ValueError, match=r"their_network\.Network: it has no self_attn\.sink_size"):
        accelerate(generator)


def test_restore_ends_a_video_and_gives_the_caches_back(model):
    generator = Generator(model, 3, 9)
    expected = own_loop(generator, 2)
    state = caches(generator)
    own_loop(accelerate(generator), 2, state=state)
    ours = weakref.ref(state["kv_cache"][0]["specforce"].video)
    restore(generator)
    assert ours() is None
    with pytest.raises(RuntimeError, match="restore was called in the middle of a video"):
        call_once(generator, state, 6)
    empty(state)
    assert torch.equal(own_loop(generator, 2, state=state), expected)
    assert_near(own_loop(accelerate(generator), 2), expected, 1e-5)


@pytest.mark.parametrize("wraps_first", [True, False])
def test_a_wrapper_of_forward_is_kept(model, wraps_first):
    def wrap(network):
        inner = network.forward
        network.forward = lambda *args, **kwargs: inner(*args, **kwargs) / 2

    generator, theirs = Generator(model, 3, 9), Generator(model, 3, 9)
    wrap(theirs.model)
    expected = own_loop(theirs, 2)
    steps = [lambda: wrap(generator.model), lambda: accelerate(generator)]
    for step in steps if wraps_first else reversed(steps):
        step()
    assert_near(own_loop(generator, 2), expected, 1e-5)
    assert inspect.signature(generator.model._forward_inference) == inspect.signature(theirs.model._forward_inference)
    assert torch.equal(own_loop(restore(generator), 2), expected)


@pytest.mark.parametrize("source", ["input", "weights"])
def test_a_backward_pass_raises(model, source):
    generator = accelerate(Generator(model, 3, 9).requires_grad_(source == "weights"))
    x = randn(2, 3, 3, 4, 6).requires_grad_(source == "input")
    draft = call_once(generator, caches(generator), 0, x=x)
    with pytest.raises(RuntimeError, match="an accelerated generator is for inference"):
        draft.sum().backward()


def test_a_call_in_another_dtype_leaves_later_ones_as_they_were(model):
    generator = accelerate(Generator(model, 3, 9))
    before = own_loop(generator, 2)
    assert call_once(generator, caches(generator), 0, x=randn(2, 3, 3, 4, 6).bfloat16()).dtype == torch.bfloat16
    assert torch.equal(own_loop(generator, 2), before)


def test_another_prompt_within_a_chunk_computes_every_token(model, computed_rows):
    generator = accelerate(Generator(model, 3, 9), mean_steps=1.5)
    state = caches(generator)
    for start in (0, 3, 6):
        for timestep in (1000, 750, 500, 0):
            if (start, timestep) == (6, 500):
                skipping = computed_rows[-1]
                state["crossattn_cache"] = caches(generator)["crossattn_cache"]
                times = torch.full((2, 3), timestep)
                generator(randn(2, 3, 3, 4, 6), {"prompt_embeds": randn(2, 4, 10)}, times, current_start=36, **state)
                break
            call_once(generator, state, start, timestep)
    assert skipping < computed_rows[-1] == 36
