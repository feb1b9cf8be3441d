"""What `generate` and `stream` promise: seeds, lengths, isolation, memory, and refusals."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, TINY, assert_near, randn

from specforce import Schedule, Window, free_workspaces, generate, stream
from specforce.engine import workspace
from specforce.engine.request import draw_noise
from specforce.models.families import random_model
from specforce.utils import memory
from specforce.verifiers import FixedBudget, FixedDepths, TrainingFree

SMALL = {"size": (4, 6)}


@pytest.fixture
def prompt():
    return randn(1, 4, 10)


def test_a_longer_video_starts_like_a_shorter_one(model, prompt):
    short, long = (generate(model, prompt, frames=n, window=Window(3, 0, None), **SMALL).latents for n in (None, 27))
    assert (short.shape[2], long.shape[2]) == (21, 27)
    assert_near(long[:, :, :21], short)


def test_each_video_of_a_batch_is_its_own_single_run(model):
    prompts, depths = randn(2, 4, 10), torch.randint(1, 5, (2, 6, 2, 3))
    state = torch.get_rng_state()
    for batch, seed, seeds in [(prompts, 7, [7, 8]), (prompts[:1], [3, -1], [3, -1])]:
        together = generate(model, batch, frames=6, seed=seed, verifier=FixedDepths(depths), **SMALL).latents
        for b, own in enumerate(batch.expand(2, -1, -1)):
            alone = generate(model, own[None], frames=6, seed=seeds[b], verifier=FixedDepths(depths[b, None]), **SMALL)
            assert_near(together[b, None], alone.latents)
    assert torch.equal(state, torch.get_rng_state())


def test_noise_is_independent_across_seeds_frames_and_steps():
    noise = torch.stack([draw_noise([0, 1], range(3), step, (4, 32, 32), torch.device(DEVICE)) for step in range(3)])
    rows = noise.transpose(2, 3).reshape(18, -1)
    assert (rows @ rows.T / rows.shape[1] - torch.eye(18, device=DEVICE)).abs().max() < 0.08


def test_continuing_a_video_gives_the_same_video(model, prompt):
    whole = generate(model, prompt, frames=9, **SMALL)
    continued = generate(model, prompt, frames=9, initial_latents=whole.latents[:, :, :6])
    assert_near(continued.latents, whole.latents)
    assert continued.mean_steps == 4 and not continued.depths[:, :6].any()


def test_interleaved_streams_and_threads_share_a_model_and_a_verifier(model, prompt):
    options = {"frames": 9, "verifier": TrainingFree(0.97, 0.8), **SMALL}
    alone = [generate(model, prompt, seed=seed, **options).latents for seed in (0, 1)]
    for chunks in zip(*(stream(model, prompt, seed=seed, **options) for seed in (0, 1)), strict=True):
        for chunk, video in zip(chunks, alone, strict=True):
            assert torch.equal(chunk.latents, video[:, :, chunk.start : chunk.start + 3])
            chunk.latents.fill_(torch.nan)  # it is the caller's, and not the stream's history
            assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with ThreadPoolExecutor(2) as pool:
        threaded = pool.map(lambda seed: generate(model, prompt, seed=seed, **options).latents, (0, 1))
        assert all(map(torch.equal, threaded, alone))


def test_one_prefix_frame_is_a_chunk_of_its_own(model, prompt):
    image = randn(1, 3, 1, 4, 6)
    chunks = list(stream(model, prompt, initial_latents=image, frames=7))
    assert [(chunk.start, chunk.latents.shape[2]) for chunk in chunks] == [(0, 1), (1, 3), (4, 3)]
    result = generate(model, prompt, initial_latents=image)
    assert result.latents.shape[2] == 22 and torch.equal(result.latents[:, :, :1], image)
    assert (result.mean_steps, result.full_passes) == (4, 28)


def test_a_stream_can_be_closed_while_another_thread_is_in_it(prompt):
    model, inside, closed = random_model(TINY, device=DEVICE), threading.Event(), threading.Event()

    class Waiting(TrainingFree):
        def score(self, draft):
            inside.set()
            assert closed.wait(60)
            return super().score(draft)

    chunks = stream(model, prompt, verifier=Waiting(), **SMALL)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, chunks)
        assert inside.wait(60)
        chunks.close()
        closed.set()
    assert [chunk.start for chunk in reading.result()] == [0, 3] and len(workspace._idle[model]) == 1


def test_the_callers_modes_and_tensors_are_left_alone(model, prompt):
    noise = randn(4, 1, 3, 3, 2, 2)
    copy, plain = noise.clone(), generate(model, prompt, noise=noise).latents
    with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
        assert torch.equal(generate(model, prompt, noise=noise).latents, plain)
    assert torch.equal(generate(model, prompt.requires_grad_(), noise=noise).latents, plain)
    assert torch.equal(noise, copy) and not plain.requires_grad and not plain.is_inference()


@pytest.mark.thorough
def test_an_endless_stream_holds_no_more_as_it_goes(model, prompt):
    def held():
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())

    chunks = stream(model, prompt, window=Window(relative=True), verifier=FixedDepths(1), **SMALL)
    first = next(chunks)
    copy, sizes = first.latents.clone(), []
    for count in (10, 350):  # past frame 1,024, where the original's table of positions ends
        assert all(chunk.latents.isfinite().all() for chunk in itertools.islice(chunks, count))
        sizes.append(held())
    assert sizes[1] <= sizes[0] and torch.equal(first.latents, copy)


def test_workspaces_are_reused_bounded_and_freed(prompt):
    model = random_model(TINY, device=DEVICE)
    first = generate(model, prompt, frames=3, **SMALL).latents
    kept = weakref.ref(workspace._idle[model][0])
    for buffer in (*kept().cache.keys, *kept().cache.values, *kept().text.keys, *kept().text.values):
        with torch.inference_mode():
            buffer.fill_(torch.nan)
    assert torch.equal(generate(model, prompt, frames=3, **SMALL).latents, first)
    assert workspace._idle[model] == [kept()]
    free_workspaces(model)
    assert kept() is None

    for width in (2, 4, 6):
        generate(model, prompt, frames=3, size=(2, width))
    assert len(workspace._idle[model]) == 2
    assert_near(generate(model.bfloat16(), prompt, frames=3, **SMALL).latents, first, 2e-2)
    kept = weakref.ref(workspace._idle[model][0])
    del model
    gc.collect()
    assert kept() is None


def test_idle_workspaces_make_room(model, prompt, monkeypatch):
    generate(model, prompt, frames=3, **SMALL)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 0 if workspace._idle.get(model) else 1e9)
    assert next(stream(model, prompt, size=(2, 10))).latents.shape == (1, 3, 3, 2, 10)


@pytest.mark.parametrize("verifier", [None, FixedDepths(2), TrainingFree(), FixedBudget(TrainingFree(), (0.5, 0, 0))])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_draft_is_reported_and_not_yielded(model, prompt, verifier, value):
    noise = randn(4, 1, 3, 6, 4, 6)
    good = generate(model, prompt, noise=noise, verifier=verifier).latents
    broken = noise.clone()
    broken[1, :, :, 4] = value
    chunks = stream(model, prompt, noise=broken, verifier=verifier)
    assert torch.equal(next(chunks).latents, good[:, :, :3])
    with pytest.raises(FloatingPointError, match="frames 3 to 5 holds NaN or infinity"):
        next(chunks)
    assert torch.equal(generate(model, prompt, noise=noise, verifier=verifier).latents, good)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"size": (5, 6)}, r"size must be even.*got \(5, 6\)"),
        ({"size": 4}, r"size must be \(height, width\)"),
        ({"size": None, "noise": randn(4, 1, 3, 6, 3, 6)}, "the size of noise must be even"),
        ({"frames": 7}, "frames must be a positive multiple of the chunk, 3, such as 6 or 9; got 7"),
        ({"frames": 0}, "such as 3; got 0"),
        ({"frames": 6.0}, "frames must be an integer; got 6.0"),
        ({"frames": None, "window": Window(3, 0, None)}, r"endless stream needs a window with a size; got Window\("),
        ({"prompt_embeds": randn(1, 4, 11)}, r"prompt_embeds must be \[B, L, text_dim=10\]; got \[1, 4, 11\]"),
        ({"prompt_embeds": randn(1, 513, 10)}, "prompt_embeds must have at most 512 rows; got 513"),
        ({"prompt_embeds": randn(1, 4, 10).long()}, "prompt_embeds must be torch.bfloat16 or.*got torch.int64"),
        ({"prompt_embeds": randn(1, 4, 10).to("meta")}, "prompt_embeds must be on the model's device.*got meta"),
        ({"prompt_embeds": "a cat"}, "prompt_embeds must be a tensor.*got str"),
        ({"prompt_embeds": randn(0, 4, 10)}, "got 0 in prompt_embeds"),
        ({"prompt_embeds": {3: randn(1, 4, 10)}}, r"needs a prompt for frame 0; got frames \[3\]"),
        ({"prompt_embeds": {0: randn(1, 4, 10), 3: randn(1, 4, 9)}}, r"prompt_embeds\[3\] must be"),
        ({"prompt_embeds": randn(2, 4, 10), "noise": randn(4, 1, 3, 6, 4, 6)}, "got 1 in noise, 2 in prompt_embeds"),
        ({"prompt_embeds": randn(2, 4, 10), "seed": [1, 2, 3]}, "got 3 in seed, 2 in prompt_embeds"),
        ({"noise": randn(3, 1, 3, 6, 4, 6)}, r"noise must be \[steps=4, B, C=3, F, H=4, W=6\]; got \[3, 1,"),
        ({"noise": randn(4, 1, 3, 9, 4, 6)}, r"frames must be 0 prefix frames \+ 9 of noise = 9; got 6"),
        ({"initial_latents": randn(1, 3, 2, 4, 6)}, "the frames of initial_latents must be.*got 2"),
        ({"initial_latents": randn(1, 3, 6, 4, 6)}, "frames counts the 6 of initial_latents"),
        ({"verifier": FixedDepths(5)}, r"depths must be in 1\.\.4.*got 5"),
        ({"verifier": FixedDepths(torch.ones(1, 3, 2, 3).int())}, r"depths must be \[B=1, F=6, H/2=2, W/2=3\]"),
        ({"verifier": FixedDepths(torch.ones(1, 3, 2, 3).int()), "frames": None}, "depths cover 3 frames"),
        ({"verifier": FixedBudget(TrainingFree(), [0.5])}, "keep must have 3 shares for a schedule of 4 steps"),
        ({"verifier": TrainingFree}, "verifier must be None or an instance"),
        ({"window": (3, 3, 12)}, "window must be a specforce.Window; got tuple"),
        ({"initial_latents": randn(1, 3, 1, 4, 6)}, "frames, without the leading one, must be .* 3 or 6; got 5"),
        ({"size": (2, 10**400)}, "size must be at most 65536"),
        ({"seed": range(10**12)}, "at most 65536 videos"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"backend": "cuda"}, "backend must be one of auto, triton, torch; got 'cuda'"),
        ({"size": (20000, 20000)}, r"the cache for batch 1, size \(20000, 20000\).*needs [\d,.]+ GB, but .* GB free"),
    ],
)
def test_bad_input_is_refused_by_the_call(model, prompt, change, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        stream(model, **{"prompt_embeds": prompt, "frames": 6, **SMALL, **change})


def test_a_result_that_cannot_fit_is_refused(model, prompt):
    with pytest.raises(MemoryError, match=r"a result of 3000000000000 frames needs .* use stream"):
        generate(model, prompt, frames=3 * 10**12, **SMALL)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Window(3, 3, 3), r"at least sink \+ chunk = 3 \+ 3 = 6 to have room for a chunk; got size=3"),
        (lambda: Window(3, 0, 10**20), "at most 2147483647 frames"),
        (lambda: Window(0, 0, 3), "window chunk must be at least 1; got 0"),
        (lambda: Window(3, 0, None, relative=True), "relative window needs a size"),
        (lambda: FixedDepths(0), r"depths must be in 1\.\.K.*got 0"),
        (lambda: FixedDepths(torch.ones(1, 3, 2, 3)), "depths must hold integers; got torch.float32"),
        (lambda: TrainingFree(stability=torch.nan), "stability must be a number; got NaN"),
        (lambda: Schedule([1000, 500], [1], [1, 0.5]), r"sigmas must have an entry a step \(2\); got 1"),
        (lambda: FixedBudget(TrainingFree(), (40, 20, 10)), r"keep must be shares in \[0, 1\]"),
        (lambda: FixedBudget(TrainingFree(), (0.1, 1.2, 0)), "must be shares in"),
        (lambda: Schedule([1000], [2], [1]), r"sigmas must be finite and in \[0, 1\]"),
        (lambda: Schedule.shifted([1000, 750]), r"levels must be in \(0, 1\]"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
