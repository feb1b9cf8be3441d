"""`specforce profile --op`, and `doctor --op`."""

import json
import random
import shutil

import pytest
from support import ROOT, status

from specforce.bench.profiler import one_op


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Return a function that makes a checkout whose `rms_norm` runs a given line of code on its result `y`."""
    monkeypatch.setattr(one_op, "SECONDS", 1e-9)

    def checkout(line):
        shutil.copytree(ROOT / "specforce", tmp_path / "specforce", ignore=shutil.ignore_patterns("weights", "*.so"))
        with (tmp_path / "specforce/ops/__init__.py").open("a") as file:
            file.write(f"def rms_norm(op=rms_norm, **inputs):\n    y = op(**inputs)\n    {line}\n    return y\n")
        (tmp_path / "specforce/bench/__init__.py").write_text("from ..ops.testing.cases import kernel_cases")
        shutil.rmtree(tmp_path / "specforce/jobs")  # as in a release whose internals differ
        return tmp_path

    return checkout


def test_each_side_runs_its_own_code(edited, capsys):
    other = edited("print('noise'); __import__('time').sleep(0.1)")
    assert status(f"profile --op rms_norm --shape small --rows 7 --against {other} --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["case"] == "rms_norm/small,rows=7/3" and all(0 < check["error"] < 6e-3 for check in report["checks"])
    assert report["against"]["ms"] >= 95 and report["kernels"][0]["ms"] != report["against"]["ms"]


@pytest.mark.thorough
@pytest.mark.parametrize("line, code, said", [("y = 1.05 * y", 1, "WRONG in other"), ("1 / 0", 2, "ZeroDivisionError")])
def test_a_wrong_or_broken_op_gets_no_time(edited, capsys, line, code, said):
    assert status(f"profile --op rms_norm --shape small --against {edited(line)}") == code
    printed = "".join(capsys.readouterr())
    assert said in printed and "lost ms" not in printed


@pytest.mark.parametrize("slowdown, verdict", [(1, "within noise"), (1.3, "slower"), (1 / 1.3, "faster")])
def test_verdicts_on_a_made_up_machine_that_drifts_stalls_and_favours_the_second(slowdown, verdict):
    def trial(seed):
        draw = random.Random(seed)
        old, new = [], []
        speed = 1
        for _ in range(60):
            speed *= draw.lognormvariate(0, 0.05)
            for times, cost in ((new, 1.2 * slowdown), (old, 1), (old, 1.2), (new, slowdown)):
                times.append(speed * cost * draw.lognormvariate(0, 0.15) * (5 if draw.random() < 0.03 else 1))
        return one_op.judge(old, new, least_noise=0.1)["verdict"]

    assert [trial(seed) for seed in range(100)].count(verdict) >= 98


def test_doctor_checks_one_op_in_all_its_forms(capsys):
    assert status("doctor --op gemm --json") == 0
    assert [check["op"] for check in json.loads(capsys.readouterr().out)["checks"]] == [
        "gemm",
        "gemm.down",
        "gemm.square",
    ]
    assert status("doctor --op nothing") == 2


@pytest.mark.thorough
def test_the_other_checkout_borrows_no_module_from_this_one(edited, capsys):
    other = edited("from specforce import world")
    (other / "specforce" / "world.py").unlink()
    assert status(f"profile --op rms_norm --shape small --against {other}") == 2
    assert "world" in capsys.readouterr().err
