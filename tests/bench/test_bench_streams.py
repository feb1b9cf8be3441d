"""`specforce bench --streams`, on a made-up clock."""

import json

import pytest
from support import status

from specforce import Engine, Stream
from specforce.ops.testing import timing

TOY = "bench --streams 3 --shape small --layers 1 --size 32x32 --window 1,0,2 --frames 5 --repeats 1 --mean-steps 2"
TOY += " --backend torch --dtype float32 --json"


def test_the_figures_follow_from_the_steps_times(monkeypatch, capsys):
    clock, step = [0.0], Engine.step
    seconds = iter([0.1, 0.5, 0.1, 0.1, 0.2, 0.2])  # two joins, two steps that fill the last window, two timed ones

    def timed_step(engine):
        clock[0] += next(seconds)
        return step(engine)

    def timed_chunk(stream):
        clock[0] += 0.125
        return next_chunk(stream)

    next_chunk = Stream.__next__
    monkeypatch.setattr(Engine, "step", timed_step)
    monkeypatch.setattr(Stream, "__next__", timed_chunk)
    monkeypatch.setattr(timing, "now", lambda device: clock[0])
    assert status(TOY) == 0
    (engine,) = json.loads(capsys.readouterr().out)["engines"]
    assert engine["total_fps"] == pytest.approx(3 * 4 / 0.2) and engine["alone_fps"] == pytest.approx(32)
    assert [each["median_ms"] for each in engine["streams"]] == pytest.approx([150, 200, 150])
    assert [each["p99_ms"] for each in engine["streams"]] == pytest.approx([485, 488, 200])
    assert engine["real_time_streams"] == 1  # a chunk of four frames plays for 250 ms


def test_a_stream_that_differs_from_itself_alone_fails_the_run(monkeypatch):
    assert status(f"{TOY} --method training-free:budget=2") == 0
    add = Engine.add
    monkeypatch.setattr(Engine, "add", lambda *args, **options: add(*args, **options | {"seed": 99}))
    assert status(TOY) == 1


@pytest.mark.parametrize("more, message", [("--batch 2", "no --batch"), ("--streams 0", "--streams")])
def test_options_that_cannot_apply_are_refused(more, message, capsys):
    assert status(f"{TOY} {more}") and message in capsys.readouterr().err
