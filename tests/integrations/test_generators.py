"""`accelerate` where the caller owns the loop, its refusal of forks, and its copy of the weights."""

import copy
from dataclasses import replace

import pytest
import torch
from support import DEVICE, TINY, assert_near, checkpoint_of, randn
from their_network import Attention, Generator
from their_pipelines import LongLive

from specforce import accelerate, restore
from specforce.models.families import random_model


def caches(frames=9):
    def layer():
        k, v = torch.zeros(2, 2, frames * 6, 3, 32, device=DEVICE)
        return {"k": k, "v": v, "global_end_index": torch.tensor([0])}

    return {"kv_cache": [layer(), layer()], "crossattn_cache": [{"is_init": False}, {"is_init": False}]}


def own_loop(generator, chunks=5, switches=(), new_sink=False, state=None):
    """Every draft of a loop like that of their servers."""
    torch.manual_seed(1)
    state, prompt, drafts, video = state or caches(), randn(2, 4, 10), [], []

    def call(x, timestep, start, **others):
        times = torch.full(x.shape[:2], timestep)
        drafts.append(generator(x, {"prompt_embeds": prompt}, times, current_start=6 * start, **state, **others)[1])
        return drafts[-1]

    for start in range(0, 3 * chunks, 3):
        if start in switches:
            prompt = randn(2, 4, 10)
            state["crossattn_cache"] = caches()["crossattn_cache"]
            call(torch.cat(video[-3:], 1), 0, max(start - 9, 0), sink_recache_after_switch=new_sink)
        video.append(call(call(randn(2, 3, 3, 4, 6), 1000, start), 625, start))
        call(video[-1], 0, start)
    return torch.cat(drafts, 1)


@pytest.mark.quick
@pytest.mark.parametrize("new_sink", [False, True])
def test_a_callers_loop_gets_what_it_got_before(model, new_sink):
    generator = Generator(model, 3, 9)
    expected = own_loop(generator, 7, (6, 15), new_sink)
    state = caches()
    assert_near(own_loop(accelerate(generator), 7, (6, 15), new_sink, state), expected, 1e-5)
    assert not state["kv_cache"][0]["k"].any()  # ours was used
    assert torch.equal(own_loop(restore(generator), 7, (6, 15), new_sink), expected)


def test_an_emptied_cache_starts_a_video_under_the_prompt_that_it_holds(model):
    generator, state = accelerate(Generator(model, 3, 9), warm_up=(2, 3, 3, 4, 6)), caches()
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
    assert "forward" not in vars(fork.model)


def test_a_hook_is_refused_whenever_it_is_added(model):
    generator = accelerate(Generator(model, 3, 9))
    generator.model.blocks[1].ffn.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"blocks.1.ffn has a hook"):
        own_loop(generator)


@pytest.mark.parametrize("load", ["state dict", "data", "adapter"])
def test_later_weights_are_used_and_a_copy_has_its_own(model, load):
    original = accelerate(Generator(model, 3, 9))
    before = own_loop(original, 2)
    generator = copy.deepcopy(original)
    assert torch.equal(own_loop(generator, 2), before)
    if load == "state dict":
        generator.model.load_state_dict(checkpoint_of(random_model(TINY, 5)))
    elif load == "data":
        generator.model.blocks[0].ffn[0].weight.data *= 2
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
    pipeline = accelerate(LongLive(model, prompts), warm_up=noise.shape)
    twin = copy.deepcopy(pipeline)
    twin.generator.model.load_state_dict(checkpoint_of(other))
    videos = []
    for each in (twin, accelerate(LongLive(other, prompts)), pipeline):
        torch.manual_seed(0)
        videos.append(each.inference(noise, ["a"]))
    assert torch.equal(videos[0], videos[1]) and not torch.equal(videos[0], videos[2])
    assert restore(twin).inference(noise, ["a"]) == "theirs"
    assert torch.is_tensor(pipeline.inference(noise, ["a"]))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"kv_cache_attention_bias": 0.3}, "cannot honour kv_cache_attention_bias"),
        ({"kv_cache": None}, "needs kv_cache"),
        ({"timestep": torch.arange(6).view(2, 3)}, "one timestep a call"),
        ({"current_start": 1}, "whole frames"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused(model, arguments, message):
    usual = {"conditional_dict": {"prompt_embeds": randn(2, 4, 10)}, "timestep": torch.zeros(2, 3), "current_start": 0}
    with pytest.raises(ValueError, match=message):
        accelerate(Generator(model, 3, 9))(randn(2, 3, 3, 4, 6), **usual | caches() | arguments)


def test_a_generator_alone_takes_no_budget(model):
    with pytest.raises(ValueError, match="a generator alone is exact"):
        accelerate(Generator(model), mean_steps=2)
