"""A generator like LongLive 2.0's, under a multistep solver and across scene cuts."""

import pytest
import torch
from support import DEVICE, assert_near, randn
from their_network import Generator, ShotNetwork, new_caches

from specforce import accelerate
from specforce.context import Recent

CHUNK, SINK, ROOM, TOKENS = 2, 2, 8, 6


def shots(generator, cuts=(), drops_history=False, chunks=11, sink=SINK):
    """At a cut, time jumps and the shot's first chunk is pinned. The prompt changes with no word to the cache."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(1)
    network = generator.model
    network.rope_temporal_offset = 0.0
    for block in network.blocks:
        block.self_attn.sink_size = sink
        block.self_attn.global_sink_size = SINK
    state = new_caches(generator, 1, ROOM, TOKENS)
    for cache in state["kv_cache"]:
        cache |= {"pinned_start": torch.tensor([-1]), "pinned_len": torch.tensor([0])}

    def flow(x, timestep, chunk):
        timesteps = torch.full((1, CHUNK), float(timestep))
        return generator(x, prompt, timesteps, current_start=chunk * CHUNK * TOKENS, **state)[0]

    def set_indices(**values):
        for cache in state["kv_cache"]:
            for name, value in values.items():
                cache[name].fill_(value)

    video = []
    for chunk in range(chunks):
        prompt = {"prompt_embeds": randn(1, 4, 10)}
        if chunk in cuts:
            network.rope_temporal_offset += 8
        solver = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5
        )
        solver.set_timesteps(4, device=DEVICE)
        x = randn(1, CHUNK, 3, 4, 6)
        for timestep in solver.timesteps:
            x = solver.step(flow(x, timestep, chunk), timestep, x).prev_sample
        if chunk in cuts and drops_history:
            set_indices(local_end_index=SINK * TOKENS, global_end_index=chunk * CHUNK * TOKENS, pinned_start=-1)
        flow(x, 0, chunk)
        if chunk in cuts:
            filled = int(state["kv_cache"][0]["local_end_index"])
            set_indices(pinned_start=filled - CHUNK * TOKENS, pinned_len=CHUNK * TOKENS)
        video.append(x)
    return torch.cat(video, 1)


@pytest.fixture
def generator(model):
    return Generator(model, 0, ROOM, network=ShotNetwork)


@pytest.mark.parametrize(
    "cuts, drops_history, t_scale", [((), False, 1), ((1, 5, 6), False, 1), ((4, 7), True, 1), ((4,), False, 0.5)]
)
def test_it_gives_its_own_latents(generator, cuts, drops_history, t_scale, computed_rows):
    generator.model.t_scale = t_scale
    expected = shots(generator, cuts, drops_history)
    generator.model.t_scale = 1.0
    accelerate(generator)
    generator.model.t_scale = t_scale
    assert_near(shots(generator, cuts, drops_history), expected, 1e-5)
    assert computed_rows[-55:] == [12] * 55


def test_a_plan_computes_only_its_rows(generator, computed_rows):
    shots(accelerate(generator, mean_steps=2), cuts=(4,))
    assert computed_rows[-50:] == [12, 3, 3, 6, 12] * 10


def test_a_context_policy_sees_the_frames_that_their_cache_holds(generator, monkeypatch):
    """A global sink keeps the first frames, though the window has no sink of its own."""
    views = []
    reads = Recent.reads
    monkeypatch.setattr(Recent, "reads", lambda policy, view: views.append(view) or reads(policy, view))
    shots(accelerate(generator, context=Recent(0, 2), graphs=False), sink=0)
    assert views[-1].starts.tolist() == [20]
    assert sorted((20 - views[-1].ages[0]).tolist()) == [0, 1, *range(16, 22)]


def test_what_we_do_not_implement_is_refused_when_it_takes_effect(generator):
    accelerate(generator, context=Recent(1, 2))
    shots(generator, chunks=2)
    with pytest.raises(ValueError, match="context policies do not follow a pinned shot"):
        shots(generator, cuts=(1,))
    generator.model.use_relative_rope = True
    with pytest.raises(ValueError, match="cannot honour use_relative_rope"):
        shots(generator)
