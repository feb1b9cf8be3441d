"""The parts of benchmarks/run_all.py that its rehearsal in CI cannot reach: failures, and verdicts."""

import importlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys

import pytest
from support import DEVICE, ROOT, thorough
from support.fake_card import FAKE_CARD, needs_fake_card

from specforce.tuner.candidates import Shape
from specforce.tuner.choices import choose

MEASURED = {"rehearsal": False, "device": "x", "commit": "y", "versions": {}, "driver_and_clocks": "z", "stages": []}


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
    assert not run_all.run_stages(todo, tmp_path, run_all.open_run(tmp_path / "new", on_gpu=False, rehearse=True))
    outcomes = [stage["outcome"] for stage in json.loads((tmp_path / "run.json").read_text())["stages"]]
    assert outcomes == ["CUT SHORT (out of time)", "FAILED (exit status 3)", "passed"]
    assert (tmp_path / "last.log").read_text().strip() == str(tmp_path)
    assert "| broken | FAILED" in (tmp_path / "summary.md").read_text("utf-8")


KILLED_SUITE = """
import os, signal, time

def test_fine():
    pass

def test_wrong():
    assert 1 + 1 == 3

def test_endless():
    while "[failed]" not in open(os.environ["LOG"]).read() or "test_endless" not in open(os.environ["LOG"]).read():
        time.sleep(0.05)
    os.kill(int(os.environ["RUN_ALL"]), signal.SIGINT)
    time.sleep(600)
"""


@pytest.mark.parametrize("workers", ["", thorough("-p xdist -n 1")])
def test_a_killed_test_run_names_its_failed_and_running_tests(run_all, tmp_path, workers):
    (tmp_path / "test_killed.py").write_text(KILLED_SUITE)
    suite = f"-m pytest -q -p benchmarks.live_log {workers} --rootdir={{out}} {{out}}/test_killed.py"
    told = {"LOG": str(tmp_path / "tests.log"), "RUN_ALL": str(os.getpid()), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    todo = [run_all.Stage("tests", 120, suite, told), run_all.Stage("later", 120, "-c pass")]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        assert not run_all.run_stages(todo, tmp_path, run_all.open_run(tmp_path / "new", on_gpu=False, rehearse=True))
    finally:
        signal.signal(signal.SIGINT, handler)

    page = (tmp_path / "summary.md").read_text("utf-8")
    assert "| tests | CUT SHORT (interrupted)" in page and "| later" not in page and "test_fine" not in page
    assert "failed in tests: `test_killed.py::test_wrong`" in page
    assert "running in tests: `test_killed.py::test_endless`" in page
    assert "assert (1 + 1) == 3" in (tmp_path / "tests.log").read_text()


def test_the_summary_is_there_while_a_stage_runs(run_all, tmp_path):
    (tmp_path / "wait.py").write_text("import os, sys\nwhile not os.path.exists(sys.argv[1]): pass")
    assert run_all.run_stages(
        [run_all.Stage("waits", 60, "{out}/wait.py {out}/summary.md")],
        tmp_path,
        run_all.open_run(tmp_path / "new", on_gpu=False, rehearse=True),
    )


@pytest.mark.parametrize("checks", [[True], [True, False], [], None])
def test_verdicts_on_a_made_up_partial_report(run_all, tmp_path, checks):
    runs = [{"mean_steps": steps, "fps": {"full_window": fps}} for steps, fps in ((4, 51.0), (2.551, 63.0))]
    default = {"method": "default", "mean_steps": 2.5, "fps": {"full_window": 99.0}}
    runs.append(default)  # which is not the replay at 2.55 steps
    default = default | {"fps": 48.0, "on_device_fps": 52.0}
    bench = {"complete": False, "runs": runs, "end_to_end": {"runs": [default]}}
    if checks is not None:
        bench["checks"] = [{"ok": ok} for ok in checks]
    (tmp_path / "bench.json").write_text(json.dumps(bench))
    line = {"kind": "kernels", "case": "commit/wan-1.3b/100", "implementation": "cuda", "device_us": 21.0}
    (tmp_path / "benchmarks.jsonl").write_text(json.dumps(line) + '\n{"kind": "cut sho')
    run = MEASURED
    page = run_all.summary.page(run, tmp_path)
    for verdict in ("≥ 47 | 51 | met |", "≥ 64 | 63 | **missed** |", "≥ 51 | 52 | met |", "≥ 49 | 48 | **missed** |"):
        assert (verdict in page) == (checks == [True])
    assert "≥ 82 | not measured | |" in page and "≤ 20 | 21 | **missed** |" in page


@pytest.mark.parametrize("outcome", ["passed", "wrong"])
def test_verdicts_on_a_made_up_tuning_record(run_all, tmp_path, outcome):
    def result(kernel, times, outcome="passed"):
        return {"kernel": kernel, "options": {"splits": 1}, "outcome": outcome, "detail": "why", "us": times}

    results = [
        result("triton few", {"64": 1}),
        result("triton many", {"128": 6, "512": 9}),
        result("hopper", {"64": 2, "128": 3, "512": 4}, outcome),
        result("int8", {"64": 9, "128": 9, "512": 2.5}),
        result("cudnn", {"64": 2, "128": 4, "512": 1}),
    ]
    shape = Shape(heads=1, head_dim=125, keys=10_000, rows=512)  # 2.56 GFLOP
    by_name = {entry["kernel"]: entry for entry in results}
    record = {"shape": shape._asdict(), "results": by_name, "choices": choose(results, shape)}
    (tmp_path / "tuning-x.json").write_text(json.dumps(record))
    bench = {"runs": [{"mean_steps": 1.7, "fps": {"full_window": 107.0}}], "checks": [{"ok": True}]}
    (tmp_path / "bench-8-bit.json").write_text(json.dumps(bench))
    run = MEASURED
    verdicts = {
        "passed": ["≥ 620 | 640 | met |", "< 1 | 0.75 | met |"],
        "wrong": ["≥ 620 | not measured | |", "< 1 | 1.5 | **missed** |", "- hopper: wrong: why"],
    }
    for verdict in (*verdicts[outcome], "≥ 800 | 1024 | met |", "≥ 108 | 107 | **missed** |"):
        assert verdict in run_all.summary.page(run, tmp_path)


def test_verdicts_on_a_made_up_report_with_wans_decoder(run_all, tmp_path):
    clips = [
        {"method": name, "on_device_fps": fps} for name, fps in (("default", 1), ("training-free:x", 62), (None, 2))
    ]
    runs = [{"method": name, "fps": {"full_window": fps}} for name, fps in ((None, 70), (None, 140), ("default", 90))]
    decoders = {
        "ours": {"ms": 64, "more_memory_bytes": 3},
        "ours, direct": {"over_ours": 1.4},
        "diffusers": {"more_memory_bytes": 4},
    }
    bench = {"runs": runs, "end_to_end": {"runs": clips}, "decoders": decoders, "checks": [{"ok": True}]}
    for name in ("fastest", "unstep"):
        (tmp_path / f"bench-{name}.json").write_text(json.dumps(bench))
    page = run_all.summary.page(MEASURED, tmp_path)
    of_clips = "76 | 62 | **missed", "61 | 62 | met", "134 | 140 | met"
    for verdict in (*of_clips, "65 | 64 | met", "1 | 1.4 | met", "1 | 0.75 | met"):
        assert verdict in page


def test_a_second_call_resumes_and_only_uses_the_tuning_record(run_all, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPECFORCE_CACHE", str(tmp_path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    ran = []

    def run_stage(stage, out, environment, *_):
        ran.append(stage.name)
        (out / f"{stage.name}.log").touch()
        assert environment["SPECFORCE_CACHE"] == str(out)
        return {"bench": "FAILED", "streams": run_all.INTERRUPTED}.get(stage.name, "passed") if is_first else "passed"

    def call(*arguments):
        ran.clear()
        monkeypatch.setattr("sys.argv", ["run_all.py", *arguments])
        return run_all.main()

    monkeypatch.setattr(run_all, "run_stage", run_stage)
    record = run_all.record_path(run_all.open_run(tmp_path / "only", DEVICE == "cuda", True)["device"])
    record.write_text("the user's")
    is_first = True
    assert call("all") == 1 and ran[-1] == "streams" and not list(tmp_path.glob("all/tuning*"))
    is_first = False
    assert call("all") == 0 and ran[:3] == ["bench", "streams", "kernels"]
    assert call("all") == 0 and not ran
    assert (tmp_path / "all/summary.md").read_text("utf-8").count("| passed |") == 14
    assert call("only", "--only", "bench") == 0 and (tmp_path / "only" / record.name).read_text() == "the user's"
    monkeypatch.setattr(run_all, "versions", lambda: {"torch": "another"})
    for folder in ("all", "."):
        with pytest.raises(SystemExit):
            call(folder)


@pytest.mark.thorough
@pytest.mark.skipif(DEVICE == "cuda", reason="run_all.py runs these tests there")
@pytest.mark.parametrize(
    "launcher", [sys.executable, pytest.param(FAKE_CARD, marks=needs_fake_card)], ids=["cpu", "fake gpu"]
)
def test_every_stage_passes_its_rehearsal_and_every_target_finds_its_figure(launcher, tmp_path):
    result = subprocess.run([launcher, ROOT / "benchmarks/run_all.py", "--rehearse", tmp_path], capture_output=True)
    logs = "\n".join(log.read_text()[-1500:] for log in tmp_path.glob("*.log"))
    assert result.returncode == 0, logs
    assert "not measured | |" not in (tmp_path / "summary.md").read_text("utf-8")


@pytest.mark.thorough
def test_the_benchmarks_refuse_another_copy_of_the_package(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    command = [sys.executable, "-m", "pytest", "--collect-only", "benchmarks"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert f"specforce comes from {ROOT}" in result.stderr


def test_the_readmes_chart_is_drawn_from_the_stored_report(tmp_path, monkeypatch):
    report = ROOT / "benchmarks/results/epyc-2-cores/speed-up.json"
    monkeypatch.setattr("sys.argv", ["plot_speed_up.py", str(report), str(tmp_path / "chart.svg")])
    runpy.run_path(str(ROOT / "benchmarks/plot_speed_up.py"), run_name="__main__")
    assert "2 layers of width 1536, 240x416" in (tmp_path / "chart.svg").read_text()
