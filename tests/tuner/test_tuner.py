"""`specforce tune`: trials in child processes, the choices, and the record that `auto` reads. No speed is asserted."""

import json
import multiprocessing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from misbehaving import one_that
from support import DEVICE, randn, status

from specforce import ops
from specforce.ops import tuning, tuning_record
from specforce.ops.attention import hopper, select
from specforce.triton_kernels import target
from specforce.triton_kernels.attention.tiles import HopperTiles, Tiles
from specforce.tuner import calls, candidates, session, trial
from specforce.tuner.calls import Shape
from specforce.tuner.trial import Candidate, Verdict

CARD = ("a card", 8)
SHAPE = Shape(heads=1, head_dim=128, keys=240, rows=300)
TUNE = "tune --heads 1 --keys 240 --rows 300"
HERE = torch.device(DEVICE)


@pytest.fixture(autouse=True)
def record_file(monkeypatch, tmp_path):
    monkeypatch.setenv("SPECFORCE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tuning-a-card.json"


@pytest.fixture
def made_up(as_a_card, monkeypatch):
    """The real candidates of a Hopper card, with made-up verdicts: times by row count, or an outcome, by name."""
    verdicts = {
        "triton few rows, 64x64, 3": {64: 10},
        "triton few rows, 64x32": {64: 9},
        "triton many rows, 128x128, 3": {128: 20, 256: 30, 300: 40},
        "hopper, 3": {64: 8, 128: 21, 256: 25, 300: 30},
        "cudnn, split in 1": {64: 50, 128: 19, 256: 27, 300: 45},
    }
    tried = []

    def examine(candidate, device, seconds):
        tried.append(candidate.name)
        found = next((value for name, value in verdicts.items() if candidate.name.startswith(name)), "wrong")
        if found is KeyboardInterrupt:
            raise found
        if isinstance(found, str):
            return Verdict(found, "made up")
        return Verdict("passed", "made up", {str(rows): us for rows, us in found.items()})

    real = candidates.candidates_for
    monkeypatch.setattr(candidates, "_target", lambda device, sms: target.Target(90, sms, 0))
    monkeypatch.setattr(candidates, "candidates_for", lambda shape, _, sms: real(shape, torch.device("cuda"), sms))
    monkeypatch.setattr(hopper, "device_problem", lambda device: None)
    monkeypatch.setattr(session, "examine_in_child", examine)
    return SimpleNamespace(verdicts=verdicts, tried=tried)


def auto(rows, head_dim=128, dtype=torch.bfloat16, kv_len=None):
    tuning.tuning_for.cache_clear()
    select.choose.cache_clear()
    q, cache = (randn(1, n, 1, head_dim, dtype=dtype) for n in (rows, 240))
    return ops.attention_choice(q, cache, cache, kv_len).backend


def test_a_bad_candidate_rejects_itself_and_nothing_else(monkeypatch, record_file):
    outcomes = {
        "dies": "crashed",
        "hangs": "hung",
        "raises": "crashed",
        "lies": "wrong",
        "gives NaN": "wrong",
        "wavers": "unrepeatable",
        "is absent": "unavailable",
        "works": "passed",
    }

    def impatient(candidate, device, seconds):
        return trial.examine_in_child(candidate, device, 0.5 if candidate.name == "hangs" else seconds)

    monkeypatch.setattr(session, "examine_in_child", impatient)
    list(session.tune([one_that(name) for name in outcomes], SHAPE, HERE, CARD, 3000))
    results = json.loads(record_file.read_text())["results"]
    assert {name: result["outcome"] for name, result in results.items()} == outcomes
    assert [name for name, result in results.items() if result["us"]] == ["works"]
    assert "Killed" in results["dies"]["detail"] and "RuntimeError" in results["raises"]["detail"]
    assert not multiprocessing.active_children()


def test_auto_runs_what_passed_and_won(made_up, capsys):
    assert [auto(rows) for rows in (64, 128, 256, 300)] == ["triton"] * 4
    assert status(TUNE) == 0
    assert "from 256 rows" in capsys.readouterr().out
    assert [name.split(",")[0] for name in made_up.tried[:5]] == [
        "triton many rows",
        "triton few rows",
        "hopper",
        "int8",
        "cudnn",
    ]
    assert [auto(rows) for rows in (64, 128, 256, 300)] == ["triton", "cudnn", "hopper", "hopper"]
    assert auto(300, kv_len=torch.tensor([200], device=DEVICE)) == "hopper"
    assert auto(300, head_dim=64) == auto(300, dtype=torch.float16) == "triton"  # those were never tried
    chosen = tuning.tuning_for(HERE)
    assert (chosen.few_row_tiles, chosen.hopper_tiles, chosen.int8_tiles) == (
        Tiles(64, 32, 4, 4, 2),
        HopperTiles(3),
        None,
    )


@pytest.mark.parametrize("verdict", ["hung", "wrong", {64: 1, 128: 1, 256: 1, 300: 41}])
def test_hopper_stays_out_unless_it_passed_and_won(made_up, verdict):
    made_up.verdicts["hopper, 3"] = verdict
    assert status(TUNE) == 0
    assert [auto(rows) for rows in (64, 128, 256, 300)] == ["triton", "cudnn", "cudnn", "triton"]


def test_a_stopped_run_keeps_its_results_and_the_next_goes_on(made_up, record_file, capsys):
    made_up.verdicts["int8"] = KeyboardInterrupt
    assert status(TUNE) == 130
    assert "were not tried" in capsys.readouterr().out
    assert list(json.loads(record_file.read_text())["results"]) == made_up.tried[:3]

    made_up.verdicts["int8"] = "wrong"
    made_up.verdicts["triton many rows, 128x128, 3"] = KeyboardInterrupt
    assert status(TUNE) == 130
    assert made_up.tried[4].startswith("int8") and not json.loads(record_file.read_text())["untried"]
    assert auto(300) == "hopper"


def test_the_budget_ends_the_run_and_blames_no_candidate(monkeypatch, record_file):
    clock = [0]

    def hang(candidate, device, seconds):
        clock[0] += seconds + 1
        return Verdict("hung", "")

    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(session, "examine_in_child", hang)
    *_, record = session.tune([one_that(name) for name in "abcd"], SHAPE, HERE, CARD, 90)
    assert (clock[0], record["untried"]) == (91, ["c", "d"])


@pytest.mark.parametrize("changed", ["card", "sms", "driver", "specforce", "torch", "triton", "version", "file"])
def test_another_machines_record_is_ignored_with_a_notice(made_up, record_file, changed):
    status(TUNE)
    record = json.loads(record_file.read_text())
    if changed == "file":
        record_file.rename(record_file.with_name("tuning-another.json"))
    else:
        (record if changed == "version" else record["machine"])[changed] = 2
        record_file.write_text(json.dumps(record))
    with pytest.warns(
        UserWarning, match="is ignored, as .*" + ("another card" if changed == "file" else f"{changed} was 2")
    ):
        assert auto(300) == "triton"


@pytest.mark.parametrize(
    "old, new",
    [
        ('"untried"', ""),
        ('"choices"', '"choice"'),
        ('"hopper_min_rows": 256', '"hopper_min_rows": "all"'),
        ('"stages": 4', '"stages": -4'),
        ('"backend": "cudnn"', '"backend": "mine"'),
        ('"64": 10', '"64": null'),
    ],
)
def test_a_damaged_record_names_itself_and_tuning_mends_it(made_up, record_file, old, new):
    status(TUNE)
    record_file.write_text(record_file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"tuning-a-card\.json is damaged"):
        auto(300)
    assert status(TUNE) == 0 and auto(300) == "hopper"


def test_a_table_is_written_and_outranks_the_record(made_up, record_file, tmp_path, monkeypatch):
    assert status(f"{TUNE} --table {tmp_path / 'table.json'}") == 0
    made_up.verdicts["cudnn, split in 1"] = "crashed"
    assert status(TUNE) == 0 and auto(128) == "triton"
    monkeypatch.setenv("SPECFORCE_ATTENTION_TABLE", str(tmp_path / "table.json"))
    assert auto(128) == "cudnn"


def test_doctor_says_what_will_run_and_why(made_up, monkeypatch, capsys):
    monkeypatch.setattr("specforce.cli.doctor.kernel_cases", lambda shape: [])
    status(TUNE)
    capsys.readouterr()
    assert status("doctor") == 0
    out = capsys.readouterr().out
    assert "tuning-a-card.json" in out and "int8, 2 stages: wrong" in out
    assert any(line.split()[:3] == ["300", "device", "hopper"] and "beat triton" in line for line in out.splitlines())


def test_without_a_gpu_it_says_so(capsys, record_file):
    assert status("tune --device cpu") == 2
    assert capsys.readouterr().err.count("\n") == 1 and not record_file.parent.exists()


def test_the_record_is_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECFORCE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuning_record.record_path("NVIDIA H100/x") == tmp_path / "specforce" / "tuning-nvidia-h100-x.json"


def verdict_of(make, *arguments):
    shape = Shape(heads=1, head_dim=32, keys=136, rows=8)
    return trial.examine(Candidate("", "", {}, partial(make, shape, *arguments)), HERE)


@pytest.mark.parametrize("make", [calls.hopper_calls, calls.int8_calls])
def test_the_gluon_kernels_pass_their_trials(on_hopper, make):
    on_hopper()
    verdict = verdict_of(make, HopperTiles())
    assert (verdict.outcome, list(verdict.us)) == ("passed", ["8"]), verdict


@pytest.mark.parametrize("keys", [0, 1, 128, 129])
def test_a_kernel_that_is_wrong_at_one_length_is_rejected(monkeypatch, keys):
    def launch(q, k_cache, v_cache, out, scale, kv_len, tiles):
        out.copy_(ops.active_attention(q, k_cache, v_cache, kv_len, backend="torch") + (int(kv_len) == keys))

    monkeypatch.setattr(hopper, "device_problem", lambda device: None)
    monkeypatch.setattr(hopper, "launcher", lambda: launch)
    verdict = verdict_of(calls.hopper_calls, None)
    assert verdict.outcome == "wrong" and verdict.detail.startswith(f"{keys} keys")


def test_the_other_candidates_pass_their_trials(as_a_card, monkeypatch):
    monkeypatch.setattr(calls, "tensor_core_problem", lambda weight, dtype: None)
    assert verdict_of(calls.cudnn_calls, 2, [8]).outcome == "passed" and as_a_card[0] == (2, 128, 68)
    assert verdict_of(calls.linear_calls, True).outcome == verdict_of(calls.linear_calls, False).outcome == "passed"
