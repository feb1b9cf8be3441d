"""The 8-bit cache: its kernels and their reference implementations against float64, and whole videos on it."""

import statistics
from dataclasses import replace

import pytest
import torch
from support import DEVICE, TINY, ints, naive_sampler, randn, status, strided, thorough
from support.golden import golden_error
from support.hard_inputs import HARD_INPUTS, filled_store, hard_inputs, int8_call

from specforce import KVRefresh, Window, generate, open_video, ops, stream, warm_up
from specforce.engine import workspace
from specforce.engine.cache import Int8Cache
from specforce.engine.segments import SinkRotation
from specforce.models.families import random_model
from specforce.ops import int8_cache
from specforce.ops.attention import int8
from specforce.ops.attention.registry import KERNELS
from specforce.ops.int8_cache import Int8Store
from specforce.ops.testing import references
from specforce.ops.testing.cases import INT8_TOLERANCE, relative_error
from specforce.verifiers import FixedDepths

ERROR = 0.045  # of attention on Gaussian data: e4m3 loses 2.7 % of the weights, and as much of the values
WINDOW = Window(2, 1, 5, relative=True)
SIZE = (8, 12)


def rows_at(slots, frame=0, D=32):
    """The slots and angles of rows in one frame, at places of their own."""
    positions = torch.randint(30, (1, len(slots), 3), device=DEVICE)
    positions[..., 0] = frame
    return ints([slots], torch.int64), *ops.rope_angles(positions, D)


def filled(backend, B, S, H=2, D=32, dtype=torch.bfloat16):
    """A cache in which every video and head has other scales, and the float64 keys and values that it was given."""
    cache = Int8Store(1, (B, S, H, D), dtype, torch.device(DEVICE))
    cache.begin_video()
    gains = torch.linspace(0.5, 1.2, B * H, device=DEVICE).view(B, 1, H, 1)
    k, v = ((randn(B, S, H, D) * gains).to(dtype).view(1, -1, H, D) for _ in range(2))
    rows = rows_at(list(range(B * S)), D=D)
    cache.store(0, (k, k, v), rows, (None, None, 1e-6), backend)
    return cache, rotated(k, rows).view(B, S, H, D), v.double().view(B, S, H, D)


def rotated(x, rows):
    pairs = torch.view_as_complex(x.double().unflatten(3, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.complex(*rows[1:])[:, :, None]).flatten(3)


def attention_errors(backend, lengths, counts, S=700, **sizes):
    """Return the error of 8-bit attention for each video that has rows."""
    cache, k, v = filled("torch", len(lengths), S, **sizes)
    q = randn(1, sum(counts), *k.shape[2:], dtype=cache.dtype)
    q_len = None if len(set(counts)) == 1 else ints(counts)
    got = cache.attention(0, q, ints(lengths), q_len, None, backend).view(q.shape).split(counts, 1)
    return [
        relative_error(got[b], *references.active_attention(its_q, k[None, b], v[None, b], lengths[b]))
        for b, its_q in enumerate(q.split(counts, 1))
        if counts[b]
    ]


@pytest.mark.parametrize("lengths, counts", [([700, 8, 129, 0], [140, 30, 0, 3]), ([1, 264], [20, 20])])
def test_attention_against_float64(with_int8_kernel, backend, lengths, counts):
    if backend == "triton":
        with_int8_kernel(sms=16)
    assert max(attention_errors(backend, lengths, counts, D=128)) < ERROR


@pytest.mark.quick
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_offsets_outliers_and_sinks(with_int8_kernel, backend, kind):
    if backend == "triton":
        with_int8_kernel(sms=1)
    errors = []
    for _ in range(8 if "sink" in kind else 1):  # how that one key happens to round gives from 0.015 to 0.1
        q, k, v = hard_inputs(kind, rows=16, keys=4096)
        got = filled_store(k, v, "torch").attention(0, q, ints([4096]), None, None, backend).view(q.shape)
        errors.append(relative_error(got, *references.active_attention(q, k, v)))
    assert statistics.mean(errors) < HARD_INPUTS[kind]


@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_the_op_on_floats(kind):
    q, k, v = hard_inputs(kind, rows=16, keys=2000)
    error = relative_error(ops.int8_attention(q, k, v), *references.active_attention(q, k, v))
    assert 1e-3 < error < 1.1 * HARD_INPUTS[kind]


def test_a_cache_that_is_written_later(with_int8_kernel, backend):
    if backend == "triton":
        with_int8_kernel()
    q, k, v = (strided(randn(2, n, 2, 32)) for n in (5, 40, 40))
    cache = ops.Int8KV(k[:, :30], v[:, :30], 40, backend=backend)
    slots = ints([[*range(30, 40), -1, 40]] * 2)
    cache.write(*(torch.cat([x[:, 30:], 9 * x[:, :2]], 1) for x in (k, v)), slots)
    for kv_len in (None, 33, 0, ints([40, 7])):
        got = ops.int8_cached_attention(q, cache, kv_len, softmax_scale=-0.1, backend=backend)
        assert relative_error(got, *references.active_attention(q, k, v, kv_len, softmax_scale=-0.1)) < ERROR
    assert cache.saturation() == 0 and not ops.int8_attention(q, k[:, :0], v[:, :0]).any()
    for call, message in [
        (lambda: ops.Int8KV(k, v).write(k, v, slots), "with a capacity"),
        (lambda: ops.Int8KV(k, v, 39), "capacity must be at least 40"),
        (lambda: ops.int8_cached_attention(q[:1], cache), "q must be .B=2"),
        (lambda: ops.int8_cached_attention(q, cache, 41), "kv_len must be in"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_slots_that_were_never_written_are_not_read(with_int8_kernel, backend):
    if backend == "triton":
        with_int8_kernel()
    q, k, v = (randn(2, n, 2, 32) for n in (5, 70, 70))
    cache = ops.Int8KV(k[:, :60], v[:, :60], capacity=240, backend=backend)
    for lengths in ([60, 60], [70, 60]):
        got = ops.int8_cached_attention(q, cache, backend=backend)
        assert relative_error(got, *references.active_attention(q, k, v, ints(lengths))) < ERROR
        cache.write(k[:, 60:], v[:, 60:], ints([list(range(60, 70)), [-1] * 10]))


@pytest.mark.skipif(DEVICE != "cpu", reason="needs a device without the kernel")
def test_the_kernel_by_name_runs_or_raises():
    with pytest.raises(RuntimeError, match="'int8' cannot run: it needs a GPU"):
        ops.int8_attention(*randn(3, 1, 4, 1, 32), backend="triton")


def test_the_kernel_rounds_as_the_reference_does(with_int8_kernel, monkeypatch):
    with_int8_kernel()
    monkeypatch.setattr(int8_cache, "BLOCK", int8.int8_tiles(randn(1)).keys)
    cache, _, _ = filled("torch", 2, 400, dtype=torch.float32)
    q = randn(1, 60, 2, 32)
    got, want = (cache.attention(0, q, ints([400, 56]), None, None, name) for name in ("triton", "torch"))
    assert relative_error(got, want.double()) < 3e-3  # the tensor cores' narrow sums. Rounding itself costs 0.04


def test_a_write_stores_its_rows_and_counts_what_does_not_fit(backend):
    cache, k, v = filled(backend, 2, 40, H=3, dtype=torch.float32)
    before = cache.read(0, 40)
    assert relative_error(before[0], k) < 0.02 and relative_error(before[1], v) < 0.03
    assert cache.counts.tolist() == [0, 2 * k.numel()]

    rows = rows_at([9, -1, 79, 80, 42])
    q, new_k, new_v = randn(1, 5, 3, 3, 32).unbind(2)
    new_v[0, 0, 0, :3] = ints([torch.inf, -torch.inf, torch.nan], torch.float32)
    new_v[0, 1] = torch.nan  # padding
    weight = torch.full((96,), 0.5, device=DEVICE)
    got_q = cache.store(0, (q, new_k, new_v), rows, (weight, weight, 1e-12), backend)
    want_q, want_k = (rotated(x / x.square().mean((2, 3), keepdim=True).sqrt() / 2, rows) for x in (q, new_k))
    assert relative_error(got_q, want_q) < 1e-5
    assert cache.counts.tolist() == [3, 2 * k.numel() + 3 * 2 * 96]

    keys, values = (x.flatten(0, 1) for x in cache.read(0, 40))
    for new, old in zip((keys, values), before, strict=True):
        assert (new != old.flatten(0, 1)).flatten(1).any(1).nonzero().flatten().tolist() == [9, 42, 79]
    assert relative_error(keys[[9, 79, 42]], want_k[0, ::2]) < 0.04
    assert relative_error(values[[79, 42]], new_v[0, 2::2].double()) < 0.04
    assert values[9, 0, :3].tolist() == [0, 0, 0]


def test_the_scales_grow_for_any_rows_and_keep_what_is_stored(backend):
    cache, k, v = filled(backend, 2, 40, dtype=torch.float32)
    other_video = [x[1].clone() for x in cache.read(0, 40)]
    codes = cache.keys[0].clone()

    rows = rows_at([7, -1, 33])
    new_k, new_v = randn(2, 1, 3, 2, 32) / 4
    new_k[0, 0, 0, -1] = -12
    new_v[0, 2, 1] *= 3000
    new_k[0, 1] = new_v[0, 1] = 1e9  # padding
    cache.store(0, (new_k, new_k, new_v), rows, (None, None, 0.0), backend)
    k[0, [7, 33]] = rotated(new_k, rows)[0, ::2]
    v[0, [7, 33]] = new_v[0, ::2].double()

    keys, values = cache.read(0, 40)
    assert cache.saturation() == 0 and (keys - k).abs().max() < 0.1
    assert max(map(relative_error, values[0], v[0])) < 0.04
    assert torch.equal(keys[1], other_video[0]) and torch.equal(values[1], other_video[1])
    assert torch.equal(cache.keys[0][0, 8:33, 1], codes[0, 8:33, 1])  # the head whose keys still fit


@pytest.mark.parametrize("seed", range(3))
def test_the_kernels_follow_a_growing_video_as_the_reference_does(pretend_gpu, seed):
    pretend_gpu(sms=2)
    torch.manual_seed(seed)
    B, S, H, D = 2, 70, 3, 24
    caches = {name: Int8Store(1, (B, S, H, D), torch.float32, torch.device(DEVICE), 5) for name in ("torch", "triton")}
    for cache in caches.values():
        cache.begin_video()
        cache.spare_keys.fill_(50)
    for number, count in enumerate((B * S, 1, 50, 90)):
        rows = rows_at(torch.randperm(B * S)[:count].tolist(), frame=40 * number, D=D)
        k, v = randn(2, 1, count, H, D) * (4 * randn(2, 1, 1, H, D)).exp().clamp(0.2, 6**number) + number
        for name, cache in caches.items():
            cache.store(0, (k, k, v), rows, (None, None, 0.0), name)
    want, got = caches.values()
    assert got.counts.tolist() == want.counts.tolist() == [0, 2 * (B * S + 141) * H * D]
    torch.testing.assert_close(got._scales, want._scales, rtol=1e-4, atol=1e-4)
    assert (got._key_codes[0].int() - want._key_codes[0]).abs().float().mean() < 0.01
    assert relative_error(got.read(0, S)[1], want.read(0, S)[1].double()) < 1e-3


def test_keys_with_large_offsets_fit_at_any_frame():
    """The last pair never turns, and loses its offset. The slowest of the frame's turns only in a long video."""
    cache = Int8Store(1, (1, 200, 1, 128), torch.float32, torch.device(DEVICE))
    cache.begin_video()
    for frame in (0, 10_000, 20_000, 1_000_000):
        k = randn(1, 200, 1, 128)
        k[..., 42:44] += 6
        k[..., 126:] += 60
        rows = rows_at(list(range(200)), frame=frame, D=128)
        cache.store(0, (k, k, randn(1, 200, 1, 128)), rows, (None, None, 0.0), "torch")
        assert (cache.read(0, 200)[0] - rotated(k, rows)).abs().max() < 0.08
    assert cache.saturation() == 0


def test_the_operators_declare_what_they_write(seeded_and_poisoned):
    seeded_and_poisoned.undo()
    cache, _, _ = filled("torch", 1, 20)
    q, places = randn(1, 3, 2, 32), rows_at([0, 1, 2])
    tensors = cache.keys[0], cache.values[0].view(torch.uint8)  # opcheck cannot compare e4m3
    scales = cache.key_scale[0], cache.value_scale[0]
    tables = cache._scales[0].clone(), cache._extremes[0].clone(), cache.counts
    for name, arguments in {
        "int8_write": (q, q, q, *tensors, *tables, *places, None, None, 0.0, 20, False, "torch"),
        "int8_cached_attention": (q, *tensors, ints([20]), None, *scales, 0.2, "torch", q.clone(), None, None),
    }.items():
        checks = ("test_schema", "test_faketensor")
        torch.library.opcheck(getattr(torch.ops.specforce, name).default, arguments, test_utils=checks)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 515, 4680])
def test_full_size_gives_the_same_bits_a_thousand_times(with_int8_kernel, rows):
    with_int8_kernel(sms=None)
    q, k, v = (randn(1, n, 12, 128, dtype=torch.bfloat16) for n in (rows, 18720, 18720))
    call = int8_call(q, k, v, "triton")
    first = call()
    assert relative_error(first, *references.active_attention(q, k, v)) < INT8_TOLERANCE
    assert all(torch.equal(first, call()) for _ in range(1000))


def long_video(batch, prefix=0, frames=12):
    """Return a video with two prompt switches in a relative window, prefix frames, and tokens that commit early."""
    prompts = {start: randn(batch, 3, 10) for start in (0, prefix + 2, prefix + 8)}
    depths = torch.randint(1, 5, (batch, frames, 4, 6))
    return prompts, randn(4, batch, 3, frames, *SIZE), depths, randn(batch, 3, prefix, *SIZE)


def run(model, prompts, noise, depths, initial, **options):
    options = {"window": WINDOW, "attention": "int8", "initial_latents": initial, **options}
    return generate(model, prompts, noise=noise, verifier=FixedDepths(depths), **options)


@pytest.mark.parametrize("prefix, merge", [(0, True), thorough(0, False), (1, True), thorough(4, True)])
def test_a_long_video_against_the_naive_sampler(model, prefix, merge):
    prompts, noise, depths, initial = video = long_video(2, prefix)
    result = run(model, *video, merge=merge)
    expected, _ = naive_sampler.sample(model, prompts, noise, WINDOW, depths, initial)
    assert 1e-4 < relative_error(result.latents, expected) < 0.015 and result.saturation < 1e-4


def test_a_video_depends_neither_on_its_batch_nor_on_the_last_video():
    model = random_model(replace(TINY, num_layers=1), device=DEVICE)
    prompts, noise, depths, initial = long_video(2)
    noise[:, 1] *= 30
    both = run(model, prompts, noise, depths, initial)
    first = {start: prompt[:1] for start, prompt in prompts.items()}, noise[:, :1], depths[:1], initial[:1]
    alone = run(model, *first)
    assert relative_error(both.latents[:1], alone.latents.double()) < 5e-4

    with torch.inference_mode():
        for x in vars(workspace._idle[model][-1].cache).values():
            if torch.is_tensor(x):
                x.fill_(torch.nan if x.is_floating_point() else 0x7F)
    again = run(model, *first)
    assert torch.equal(again.latents, alone.latents) and again.saturation == alone.saturation


def test_the_kernels_in_the_engines_graphs(with_int8_kernel, taped):
    """Frames of 6 tokens end inside a group of values, where the last video has left NaN."""
    with_int8_kernel()
    model = random_model(replace(TINY, num_layers=1, dim=32, num_heads=1), device=DEVICE)
    prompt, noise, depths = randn(2, 3, 10), randn(4, 2, 3, 3, 4, 6), torch.randint(1, 3, (2, 3, 2, 3))
    options = {"window": Window(1, 0, 3), "attention": "int8", "backend": "triton", "graphs": True}
    with open_video(model, prompt, size=(4, 6), frames=3, **options):
        pass
    with torch.inference_mode():
        workspace._idle[model][0].cache.values[0].view(torch.uint8).fill_(0x7F)
    result = generate(model, prompt, noise=noise, verifier=FixedDepths(depths), **options)
    expected, _ = naive_sampler.sample(model, prompt, noise, options["window"], depths)
    assert taped and len(workspace._idle[model]) == 1 and relative_error(result.latents, expected) < 0.015


@pytest.mark.skipif(DEVICE != "cpu", reason="only a tape can replay the reference implementation")
def test_after_warm_up_the_scales_are_set_by_replays(model, taped, monkeypatch):
    video = long_video(1)
    eager = run(model, *video)
    assert not taped
    monkeypatch.setitem(KERNELS, "int8", KERNELS["int8"]._replace(capturable=True))
    warm_up(model, size=SIZE, window=WINDOW, attention="int8")
    captured = len(taped)
    replayed = run(model, *video)
    assert 0 < captured == len(taped) <= 20
    assert relative_error(replayed.latents, eager.latents.double()) < 2e-3 and replayed.saturation == eager.saturation


def test_a_refresh_of_the_first_layer_writes_to_it(model):
    video = long_video(2, frames=10)
    fresh = run(model, *video, refresh=KVRefresh(), attention="torch").latents.double()
    stale = run(model, *video).latents
    assert relative_error(run(model, *video, refresh=KVRefresh()).latents, fresh) < relative_error(stale, fresh) / 2


@pytest.mark.parametrize("window", [WINDOW, Window(2, 2, 6)])
def test_the_scales_follow_the_video_after_a_blank_first_chunk(model, window):
    prompt, noise = randn(1, 3, 10), randn(4, 1, 3, 8, *SIZE)
    blank = torch.zeros_like(noise[0, :, :, :2])  # so every token of the first chunk has the same values

    options = {"noise": noise, "initial_latents": blank, "window": window}
    exact = generate(model, prompt, **options)
    result = generate(model, prompt, attention="int8", **options)
    assert exact.saturation is None and result.saturation == 0
    assert relative_error(result.latents[:, :, 2:], exact.latents[:, :, 2:].double()) < 0.01


def test_a_trained_model_after_a_blank_first_chunk(demo):
    blank = torch.zeros(1, demo.model.config.out_dim, 3, *demo.size, device=DEVICE)
    options = {"initial_latents": blank, "frames": 6, "verifier": None}
    exact, rounded = (demo(demo.prompts[0], attention=name, **options).latents[:, :, 3:] for name in ("auto", "int8"))
    assert relative_error(rounded, exact.double()) < 0.08


def test_a_saved_sink_is_rescaled_with_the_cache():
    cache = Int8Cache(1, (1, 20, 1, 32), torch.float32, torch.device(DEVICE), sink_slots=10)
    cache.begin_video()
    k, rows = randn(1, 10, 1, 32), rows_at(list(range(10)))
    cache.store(0, (k, k, k), rows, (None, None, 0.0), "torch")
    cache.save_sink(0)
    cache.store(0, (k, 3 * k, k), rows_at(list(range(10, 20))), (None, None, 0.0), "torch")
    cache.rotate_sink(0, SinkRotation(*ops.rope_angles(ints([[[0, 0, 0]]]), 32)))
    assert relative_error(cache.read(0, 10)[0], rotated(k, rows)) < 0.04


def test_the_cache_is_half_the_size():
    cache = Int8Store(30, (1, 18720, 12, 128), torch.bfloat16, torch.device("meta"))
    assert sum(x.nbytes for x in cache.keys + cache.values) == 30 * 2 * 18720 * 12 * 128


def test_where_it_cannot_run_it_says_why(model, monkeypatch):
    q = randn(1, 3, 1, 32)
    with pytest.raises(ValueError, match="needs an 8-bit cache"):
        ops.masked_attention(q, q, q, q[..., 0, 0] > 0, backend="int8")
    monkeypatch.setattr(int8, "device_problem", lambda device: "it needs another GPU")
    with pytest.raises(RuntimeError, match="attention='int8' cannot run: it needs another GPU"):
        stream(model, randn(1, 3, 10), size=SIZE, attention="int8", backend="triton")
    monkeypatch.setattr("specforce.engine.layout.graph_problem", lambda layout: None)
    with pytest.raises(ValueError, match="'int8' runs on its PyTorch reference implementation"):
        stream(model, randn(1, 3, 10), size=SIZE, attention="int8", graphs=True)


@pytest.mark.parametrize(
    "command, code",
    [
        thorough("eval --method none --format none --calibration-videos 1 --mean-steps 2", 0),
        thorough("train-predictor --updates 1 --batch 1", 0),
        ("fit-refresh", 2),
    ],
)
def test_commands_take_it_or_refuse_it(command, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert status(f"{command} --size 16x16 --frames 6 --videos 1 --attention int8") == code
    assert not code or "int8" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["longlive-depths", *map(thorough, ["longlive-endless", "longlive-switch-new-sink"])])
def test_the_goldens(name):
    assert golden_error(name, attention="int8") < 0.015
