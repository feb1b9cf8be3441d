"""HY-WorldPlay's shape in `specforce bench`."""

import json
from dataclasses import replace

import pytest
import torch
from support import DEVICE, status
from support.worldplay import TINY

from specforce import Window
from specforce.bench.flops import chunk_flops
from specforce.models.families import family_of, shapes


@pytest.mark.parametrize("steps, ideal", [(3, 1.16), (2, 1.39), (1, 1.73)])
def test_the_memory_pass_bounds_the_speed_up(steps, ideal):
    def flops(depth):
        return sum(chunk_flops(shapes()["hy-worldplay"], Window(4, 4, 24), torch.full((1, 32, 30, 52), depth)))

    assert flops(4) / flops(steps) == pytest.approx(ideal, abs=0.006)


def test_a_run_is_checked_against_the_plain_sampler(monkeypatch, capsys):
    monkeypatch.setitem(family_of(TINY).benchmark.shapes, "small-worldplay", replace(TINY, glyph_len=8))
    options = f"--size 16x48 --frames 29 --mean-steps 2 --repeats 1 --no-ablation --device {DEVICE} --dtype float32"
    assert status(f"bench --shape small-worldplay {options} --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["pixels"] == [16, 48] and report["counted"]["memory_pass"]
    assert len(report["checks"]) == 3 and max(check["error"] for check in report["checks"]) < 2e-5


@pytest.mark.parametrize("option", ["--refresh", "--attention int8", "--window 4,0,8"])
def test_an_estimate_refuses_what_could_not_run(capsys, option):
    assert status(f"bench --estimate --shape hy-worldplay {option}") == 2
    assert option.split()[0][2:] in capsys.readouterr().err
