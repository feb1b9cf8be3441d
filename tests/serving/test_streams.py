"""Every stream of an engine against the same request run alone."""

import random
import threading
from dataclasses import dataclass, field, replace

import pytest
import torch
from support import DEVICE, TINY, WORLD, assert_near, naive_sampler, randn, thorough

from specforce import Engine, KVRefresh, Schedule, Window, generate
from specforce.methods import NaiveSteps, TaylorSeer, TeaCache
from specforce.models.families import random_model
from specforce.models.wan.network import Wan
from specforce.verifiers import FixedBudget, FixedDepths, Oracle, TrainingFree, Verifier
from specforce.world import Camera, Scene, poses_from_actions, random_actions

SIZE = (4, 6)
QUICK = "triton" if DEVICE == "cuda" else "torch"
SOME_COMMIT = TrainingFree(0.95, 0.75, smooth=False)


class ByFrame(Verifier):
    """A user's verifier that reads the position."""

    def score(self, draft):
        return float(draft.frame % 3)

    def threshold(self, step):
        return step - 1


@dataclass
class Viewer:
    prompts: dict
    seed: int
    frames: int | None
    scene: Scene | None
    chunks: list = field(default_factory=list)
    is_doomed: bool = False

    @property
    def position(self):
        return sum(chunk.latents.shape[2] for chunk in self.chunks)


def prompt(rows=3):
    return randn(1, rows, TINY.text_dim)


def scene(seed):
    return Scene(randn(1, 5, 80, *SIZE), Camera(poses_from_actions(random_actions(seed, 316)), chunk=2))


def play(engine, seed, moves, chunk, folder):
    """Random joins, leaves, switches, failures and suspensions. Returns every viewer that there was."""
    draw = random.Random(seed)
    live, everyone = {}, []
    for _ in range(moves):
        move = draw.choice(["add", "add", "add", "remove", "switch", "switch", "poison", "suspend", *["step"] * 8])
        id = draw.choice(list(live)) if live else None
        if (move == "add" or id is None) and len(live) < engine.max_streams:
            frames = draw.choice([None, None, chunk, 4 * chunk, 7 * chunk])
            world = scene(len(everyone)) if engine.model.config.camera else None
            viewer = Viewer({0: prompt(draw.randint(1, 5))}, draw.randrange(1000), frames, world)
            if frames != chunk and draw.random() < 0.3:
                viewer.prompts[2 * chunk] = prompt()
            live[engine.add(dict(viewer.prompts), viewer.seed, frames, conditioning=world)] = viewer
            everyone.append(viewer)
        elif move == "remove":
            engine.remove(id)
            del live[id]
        elif move in ("switch", "poison"):
            viewer = live[id]
            viewer.is_doomed = move == "poison"
            viewer.prompts[viewer.position] = prompt(draw.randint(1, 5)) * (torch.nan if viewer.is_doomed else 1)
            engine.switch(id, viewer.prompts[viewer.position])
        elif move == "suspend":
            engine.save(id, folder / "stream.safetensors")
            engine.remove(id)
            viewer = live.pop(id)
            live[engine.load(folder / "stream.safetensors", conditioning=viewer.scene)] = viewer
        else:
            chunks = engine.step()
            assert set(chunks) == {id for id, viewer in live.items() if not viewer.is_doomed}
            for id, viewer in list(live.items()):
                if viewer.is_doomed:
                    assert isinstance(engine.failures.pop(id), FloatingPointError)
                else:
                    assert chunks[id].start == viewer.position
                    viewer.chunks.append(chunks[id])
                if viewer.is_doomed or viewer.position == viewer.frames:
                    del live[id]
        assert engine.streams == sorted(live) and not engine.failures
    return [viewer for viewer in everyone if viewer.chunks]


def assert_as_alone(model, viewer, options):
    prompts = {frame: embeds for frame, embeds in viewer.prompts.items() if frame < viewer.position}
    alone = generate(model, prompts, frames=viewer.position, seed=viewer.seed, conditioning=viewer.scene, **options)
    assert torch.equal(torch.cat([chunk.depths for chunk in viewer.chunks], 1), alone.depths)
    assert_near(torch.cat([chunk.latents for chunk in viewer.chunks], 2), alone.latents, 2e-5)
    return alone.depths


RELATIVE = Window(2, 1, 5, relative=True)
CASES = {
    "plain": (TINY, {"window": Window(2, 2, 6)}),
    "thresholds": (TINY, {"window": RELATIVE, "verifier": SOME_COMMIT}),
    "a moving sink": (TINY, {"window": RELATIVE, "verifier": FixedBudget(SOME_COMMIT), "keep_sink": False}),
    "refresh": (TINY, {"window": Window(1, 0, 3), "verifier": SOME_COMMIT, "refresh": KVRefresh()}),
    "a world": (WORLD, {"window": RELATIVE, "verifier": SOME_COMMIT}),
    "by frame": (TINY, {"window": Window(1, 1, 3), "verifier": ByFrame()}),
    "oracle": (TINY, {"window": Window(1, 1, 3), "verifier": Oracle(0.8, smooth=False)}),
    "fewer steps": (TINY, {"window": Window(1, 1, 3), "method": NaiveSteps(2)}),
    "schedules": (
        TINY,
        {
            "window": Window(1, 1, 3),
            "schedule": replace(Schedule.shifted((1, 0.5), first_chunk=Schedule.shifted()), context_timestep=50),
            "verifier": replace(SOME_COMMIT, full_first_chunk=False),
        },
    ),
}


@pytest.mark.parametrize("seed", [0, *map(thorough, range(1, 6))])
@pytest.mark.parametrize("case", CASES)
def test_each_stream_equals_its_request_alone(case, seed, tmp_path):
    config, options = CASES[case]
    model = random_model(config, device=DEVICE)
    options = {"size": SIZE, "backend": QUICK, **options}
    with Engine(model, max_streams=3, **options) as engine:
        viewers = play(engine, f"{case} {seed}", 32, options["window"].chunk, tmp_path)
    depths = torch.cat([assert_as_alone(model, viewer, options).flatten() for viewer in viewers])
    assert len(viewers) > 2 and (len(depths.unique()) > 1) == (case != "plain")


@pytest.mark.parametrize("config", [TINY, thorough(WORLD)])
def test_after_warm_up_the_same_graphs_serve_any_mix(config, taped, monkeypatch, tmp_path):
    model = random_model(replace(config, num_layers=1), device=DEVICE)
    options = {"size": SIZE, "backend": QUICK, "window": RELATIVE, "verifier": SOME_COMMIT, "refresh": KVRefresh()}
    with Engine(model, max_streams=3, graphs=True, **options) as engine:
        engine.warm_up()
        captured = len(taped)
        viewers = play(engine, 1, 70, 2, tmp_path)
    assert len(taped) == captured > 0
    for viewer in viewers:
        assert_as_alone(model, viewer, {**options, "graphs": False})


@pytest.mark.parametrize("options", [{"backend": "triton"}, {"attention": "int8"}], ids=["triton", "int8"])
def test_other_kernels_leave_empty_and_failed_batch_entries_alone(options, tmp_path):
    model = random_model(replace(TINY, num_layers=1, dim=32, num_heads=1), device=DEVICE)
    schedule = Schedule.shifted((1, 0.5))
    options = {"size": (2, 4), "window": Window(1, 1, 2, True), "schedule": schedule, **options}
    options["verifier"] = FixedBudget(TrainingFree(), [0.5])
    viewer = Viewer({0: prompt(), 1: prompt(2)}, 5, 3, None)
    with Engine(model, max_streams=3, **options) as engine:
        engine.add(prompt() * torch.nan)
        engine.add(prompt(), frames=3)
        engine.step()
        id = engine.add(viewer.prompts, viewer.seed, viewer.frames)
        viewer.chunks += [engine.step()[id], engine.step()[id]]
        engine.save(id, tmp_path / "stream")
        engine.remove(id)
        id = engine.load(tmp_path / "stream")
        viewer.chunks.append(engine.step()[id])
    assert list(engine.failures) == [0]
    assert_as_alone(model, viewer, options)


def test_streams_share_their_passes(model, monkeypatch):
    passes, forward = [], Wan.forward
    monkeypatch.setattr(Wan, "forward", lambda self, x, *rest: passes.append(x.shape[1]) or forward(self, x, *rest))
    engine = Engine(model, size=SIZE, window=Window(1, 1, 3), verifier=FixedDepths(2), backend="torch", graphs=False)
    for _ in range(3):
        engine.add(prompt())
        engine.step()
    engine.step()
    passes.clear()
    assert sorted(chunk.start for chunk in engine.step().values()) == [2, 3, 4]
    assert passes == [
        2 * 18,
        18,
    ]  # the clean passes with the first steps, then the second; no rows for the empty batch entry


@pytest.mark.parametrize("keep_sink", [True, False])
def test_a_switch_in_a_batch_touches_only_the_videos_whose_prompt_changes(model, keep_sink):
    before, after, noise = randn(3, 3, 10), randn(3, 5, 10), randn(4, 3, 3, 12, *SIZE)
    after[1] = torch.cat([before[1], torch.zeros_like(before[1, :2])])
    got = generate(model, {0: before, 8: after}, noise=noise, window=RELATIVE, keep_sink=keep_sink).latents
    for b in range(3):
        prompts = {0: before[b, None]} | ({} if b == 1 else {8: after[b, None]})
        want, _ = naive_sampler.sample(model, prompts, noise[:, b, None], RELATIVE, keep_sink=keep_sink)
        assert_near(got[b, None], want, 2e-5)


def test_other_threads_join_switch_and_leave_during_a_step(model):
    entered, proceed = threading.Event(), threading.Event()

    class Waiting(FixedDepths):
        def score(self, draft):
            entered.set()
            assert proceed.wait(60)
            return super().score(draft)

    options = {"size": SIZE, "window": Window(1, 1, 3), "verifier": Waiting(2), "backend": QUICK}
    engine = Engine(model, max_streams=2, **options)
    staying, joining = Viewer({0: prompt(), 1: prompt()}, 1, None, None), Viewer({0: prompt()}, 2, None, None)
    leaving_id, staying_id = engine.add(prompt()), engine.add(staying.prompts[0], 1)
    steps = []
    stepping = threading.Thread(target=lambda: steps.extend(engine.step() for _ in range(3)))
    stepping.start()
    assert entered.wait(60)
    with pytest.raises(RuntimeError, match=r"full.*max_streams=2"):
        engine.add(prompt())
    engine.remove(leaving_id)
    joining_id = engine.add(joining.prompts[0], 2)
    engine.switch(staying_id, staying.prompts[1])
    proceed.set()
    stepping.join()

    assert [list(chunks) for chunks in steps] == [[staying_id], [staying_id, joining_id], [staying_id, joining_id]]
    for viewer, id in ((staying, staying_id), (joining, joining_id)):
        viewer.chunks = [chunks[id] for chunks in steps if id in chunks]
        assert_as_alone(model, viewer, options)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupt_loses_nothing_and_an_error_only_its_batch(model, error):
    class Interrupting(FixedDepths):
        armed = False

        def score(self, draft):
            if self.armed and draft.history is None:
                raise error
            return super().score(draft)

    options = {"size": SIZE, "window": Window(1, 1, 3), "verifier": Interrupting(2), "backend": QUICK}
    engine, viewer = Engine(model, **options), Viewer({0: prompt()}, 0, None, None)
    old = engine.add(viewer.prompts)
    viewer.chunks.append(engine.step()[old])
    newcomer = Viewer({0: prompt()}, 0, None, None)
    new = engine.add(newcomer.prompts)
    options["verifier"].armed = True
    with pytest.raises(error):
        engine.step()
    options["verifier"].armed = False
    steps = [engine.step(), engine.step()]
    viewer.chunks += [chunks[old] for chunks in steps]
    if error is KeyboardInterrupt:
        newcomer.chunks += [chunks[new] for chunks in steps]
        assert_as_alone(model, newcomer, options)
    else:
        with pytest.raises(KeyError, match=r"was dropped.*ZeroDivisionError"):
            engine.switch(new, prompt())
    assert_as_alone(model, viewer, options)


def test_a_window_without_a_size_takes_streams_up_to_max_frames(model):
    options = {"size": SIZE, "window": Window(1, 0, None), "backend": QUICK}
    engine, viewer = Engine(model, max_frames=3, **options), Viewer({0: prompt()}, 0, 3, None)
    with pytest.raises(ValueError, match="max_frames, 3; got 4"):
        engine.add(prompt(), frames=4)
    id = engine.add(viewer.prompts)
    while engine.streams:
        viewer.chunks.append(engine.step()[id])
    assert viewer.position == 3 and engine.step() == {}
    assert_as_alone(model, viewer, options)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"method": TaylorSeer(2)}, "TaylorSeer cannot serve an Engine"),
        ({"method": TeaCache(0.1)}, "TeaCache cannot serve an Engine"),
        ({"verifier": FixedDepths(torch.ones(4, 3, 2, 3, dtype=torch.int64)), "max_frames": 3}, "FixedDepths"),
        ({"window": Window(size=None)}, "needs max_frames"),
        ({"max_streams": 0}, "max_streams"),
    ],
)
def test_what_cannot_serve_streams_is_refused_by_name(model, options, message):
    with pytest.raises(ValueError, match=message):
        Engine(model, size=SIZE, **options)


def test_bad_calls_are_refused_and_take_no_place(model):
    engine = Engine(model, size=SIZE, max_streams=1, backend=QUICK)
    with pytest.raises(ValueError, match="one video; got a batch of 2"):
        engine.add(randn(2, 3, 10))
    with pytest.raises(ValueError, match="multiple of the chunk"):
        engine.add(prompt(), frames=4)
    id = engine.add(prompt())
    with pytest.raises(KeyError, match="no stream the id 7"):
        engine.remove(7)
    engine.step()
    with pytest.raises(RuntimeError, match="before the first step"):
        engine.warm_up()
    engine.remove(id)
    engine.remove(id)  # a viewer's thread cannot know whether its stream has just ended
    with pytest.raises(KeyError, match="has ended"):
        engine.switch(id, prompt())
    engine.close()
    with pytest.raises(RuntimeError, match="closed"):
        engine.step()


def test_a_live_pose_that_is_not_finite_drops_only_its_own_stream():
    def path(frame):
        return torch.eye(4) * (torch.nan if frame > 2 else 1)

    model, options = random_model(WORLD, device=DEVICE), {"size": SIZE, "window": Window(2, 2, 6), "backend": QUICK}
    engine, viewer = Engine(model, **options), Viewer({0: prompt()}, 0, None, scene(0))
    bad = engine.add(prompt(), conditioning=Scene(randn(1, 5, 8, *SIZE), Camera(path, divisor=1)))
    good = engine.add(viewer.prompts, conditioning=viewer.scene)
    viewer.chunks += [engine.step()[good] for _ in range(3)]
    assert list(engine.failures) == [bad] and "finite" in str(engine.failures[bad])
    assert_as_alone(model, viewer, options)


def test_a_seed_that_cannot_be_used_costs_no_other_stream(model):
    with Engine(model, size=(2, 2)) as engine:
        first = engine.add(randn(1, 3, 10))
        with pytest.raises(ValueError, match="seed must have at most"):
            engine.add(randn(1, 3, 10), seed=10**5000)
        assert list(engine.step()) == [first]
