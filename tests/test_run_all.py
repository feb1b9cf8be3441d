"""The parts of benchmarks/run_all.py that its rehearsal in CI cannot reach: failures, and verdicts."""

import importlib
import itertools
import json

import pytest
import torch
from support import ROOT, randn

from specforce import ops


@pytest.fixture
def run_all(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("run_all")


def test_the_stages_fit_in_ten_minutes(run_all):
    assert sum(stage.seconds for stage in run_all.stages(True, "")) <= 580


def test_a_failed_or_slow_stage_does_not_stop_the_rest(run_all, tmp_path):
    todo = [
        run_all.Stage("slow", 0.3, "-c __import__('time').sleep(600)"),
        run_all.Stage("broken", 300, "-c exit(3)"),
        run_all.Stage("last", 300, "-c print('{out}')"),
    ]
    assert not run_all.run_stages(todo, tmp_path, on_card=False)
    outcomes = [stage["outcome"] for stage in json.loads((tmp_path / "run.json").read_text())["stages"]]
    assert outcomes == ["CUT SHORT (out of time)", "FAILED (exit status 3)", "passed"]
    assert (tmp_path / "last.log").read_text().strip() == str(tmp_path)
    assert "| broken | FAILED" in (tmp_path / "summary.md").read_text("utf-8")


@pytest.mark.parametrize("right", [True, False])
def test_verdicts_on_made_up_results(run_all, tmp_path, right):
    runs = [{"mean_steps": steps, "fps": {"full_window": fps}} for steps, fps in ((4, 46.0), (2.551, 61.0))]
    (tmp_path / "bench.json").write_text(json.dumps({"runs": runs, "checks": [{"ok": right}]}))
    line = {"kind": "kernels", "case": "commit/wan-1.3b/100", "implementation": "cuda", "device_us": 21.0}
    (tmp_path / "benchmarks.jsonl").write_text(json.dumps(line) + '\n{"kind": "cut sho')
    run = {"on_card": True, "device": "x", "commit": "y", "versions": {}, "driver_and_clocks": "z", "stages": []}
    page = run_all.summary.page(run, tmp_path)
    assert ("≥ 45 | 46 | met |" in page) == ("≥ 62 | 61 | **missed** |" in page) == right
    assert "≥ 80 | not measured | |" in page and "≤ 20 | 21 | **missed** |" in page


def test_a_swept_table_is_what_auto_then_reads(run_all, as_a_card, tmp_path, monkeypatch):
    sweep, path = importlib.import_module("sweep"), tmp_path / "table.json"
    times = itertools.count(99, -1)  # whatever is timed last wins
    monkeypatch.setattr(sweep, "device_seconds", lambda call, rounds: next(times))
    monkeypatch.setattr(sweep, "device_name", lambda device: "a card")
    monkeypatch.setattr(
        "sys.argv", ["sweep", "table", str(path), "--heads=1", "--head-dim=64", "--keys=240", "--rows=100"]
    )
    sweep.main()
    monkeypatch.setenv("SPECFORCE_ATTENTION_TABLE", str(path))
    q, cache = (randn(1, n, 1, 64, dtype=torch.bfloat16) for n in (100, 240))
    choice = ops.attention_choice(q, cache, cache)
    assert (choice.backend, choice.reason) == ("cudnn", "measured: table.json")
