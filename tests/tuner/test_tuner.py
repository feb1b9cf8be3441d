"""`specforce tune`: trials in child processes, the choices, and the record that `auto` reads. No speed is asserted."""

import json
import os
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from misbehaving import one_that
from support import DEVICE, ROOT, randn, status

from specforce import ops
from specforce.engine.kernels import resolve_kernels
from specforce.ops import tuning
from specforce.ops.attention import choice, hopper
from specforce.ops.tuning import Shape
from specforce.triton_kernels import target
from specforce.triton_kernels.attention.plan import HopperTiles, Tiles
from specforce.tuner import candidates, session, trial, tune_once
from specforce.tuner.trial import Candidate, Verdict
from specforce.utils.files import claimed

GPU = ("a card", 8)
SHAPE = Shape(heads=1, head_dim=128, keys=240, rows=300)
TUNE = "tune --heads 1 --keys 240 --rows 300"
HERE = torch.device(DEVICE)


@pytest.fixture(autouse=True)
def record_file(monkeypatch, tmp_path):
    monkeypatch.setenv("SPECFORCE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tuning-a-card.json"


@pytest.fixture
def made_up(as_a_gpu, monkeypatch):
    """The real candidates of a Hopper GPU, with made-up verdicts: times by row count, or an outcome, by name."""
    verdicts = {
        "triton few rows, 64x64, 3": {64: 10},
        "triton few rows, 64x32": {64: 9},
        "triton many rows, 128x128, 3": {128: 20, 256: 30, 300: 40},
        "hopper, 3": {64: 8, 128: 21, 256: 25, 300: 30},
        "cudnn, split in 1": {64: 50, 128: 19, 256: 27, 300: 45},
    }
    tried = []

    def examine(child, candidate, seconds):
        tried.append(candidate.name)
        found = next((value for name, value in verdicts.items() if candidate.name.startswith(name)), "crashed")
        if found is KeyboardInterrupt:
            raise found
        if isinstance(found, str):
            return Verdict(found, "made up")
        return Verdict("passed", "made up", {str(rows): us for rows, us in found.items()})

    real = candidates.candidates_for
    monkeypatch.setattr(candidates, "_target", lambda device, sms: target.Target(90, sms, 0))
    monkeypatch.setattr(candidates, "candidates_for", lambda shape, _, sms: real(shape, torch.device("cuda"), sms))
    monkeypatch.setattr(hopper, "device_problem", lambda device: None)
    monkeypatch.setattr(trial.Child, "examine", examine)
    monkeypatch.setattr(tuning, "UNSAVED", {})
    return SimpleNamespace(verdicts=verdicts, tried=tried)


def auto(rows, head_dim=128, dtype=torch.bfloat16, kv_len=None, heads=1, keys=240, reread=True):
    if reread:
        tuning.tuning_for.cache_clear()
        choice.choose.cache_clear()
    q, cache = (torch.empty(1, n, heads, head_dim, dtype=dtype, device=DEVICE) for n in (rows, keys))
    return ops.attention_choice(q, cache, cache, kv_len).backend


@pytest.mark.parametrize("behaviour, outcome", [("lies", "wrong"), ("gives NaN", "wrong"), ("wavers", "unrepeatable")])
def test_a_wrong_candidate_is_rejected(behaviour, outcome):
    verdict = trial.examine(one_that(behaviour), HERE)
    assert (verdict.outcome, verdict.us) == (outcome, {})


@pytest.mark.parametrize(
    "failure, outcome, detail",
    [
        ("hangs", "hung", "no result"),
        ("dies", "crashed", "Killed"),
        ("raises", "crashed", "RuntimeError"),
    ],
)
@pytest.mark.thorough
def test_a_bad_candidate_rejects_itself_and_nothing_else(monkeypatch, failure, outcome, detail):
    processes, examine = set(), trial.Child.examine

    def impatient(child, candidate, seconds):
        processes.add(child.process)
        return examine(child, candidate, 0.5 if candidate.name == "hangs" else seconds)

    monkeypatch.setattr(trial.Child, "examine", impatient)
    *_, record = session.tune([one_that(name) for name in ("is absent", failure, "works")], SHAPE, HERE, GPU, 3000)
    absent, failed, works = record["results"].values()
    assert (absent["outcome"], failed["outcome"], works["outcome"]) == ("unavailable", outcome, "passed")
    assert detail in failed["detail"] and works["us"] and not failed["us"]
    assert [process.poll() is None for process in processes - {None}] == [False]


@pytest.mark.quick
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

    def hang(child, candidate, seconds):
        clock[0] += seconds + 1
        return Verdict("hung", "")

    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(trial.Child, "examine", hang)
    *_, record = session.tune([one_that(name) for name in "abcd"], SHAPE, HERE, GPU, 90)
    assert (clock[0], record["untried"]) == (91, ["c", "d"])


@pytest.mark.parametrize("changed", ["card", "sms", "driver", "specforce", "kernels", "torch", "triton", "version"])
def test_another_machines_record_is_ignored_with_a_notice(made_up, record_file, changed):
    status(TUNE)
    record = json.loads(record_file.read_text())
    (record if changed == "version" else record["machine"])[changed] = 9
    record_file.write_text(json.dumps(record))
    with pytest.warns(UserWarning, match=f"is ignored, as .*{changed} was 9"):
        assert auto(300) == "triton"


@pytest.mark.parametrize(
    "old, new",
    [
        ('"untried"', ""),
        ('"choices"', '"choice"'),
        ('"hopper_min_rows": 256', '"hopper_min_rows": "all"'),
        ('"stages": 4', '"stages": -4'),
        ('"stages": 4', '"stages": 40'),
        ('"keys": 32', '"keys": 48'),
        ('"warps": 8', '"warps": 3'),
        ('"stages": 3,\n   "turns"', '"stages": 9,\n   "turns"'),
        ('"bfloat16"', '"int4"'),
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


@pytest.mark.parametrize("outcome", ["wrong", "unrepeatable"])
def test_a_kernel_that_the_record_marks_wrong_never_runs(made_up, model, outcome):
    assert auto(1100, heads=12, keys=2048) == "cudnn"
    made_up.verdicts.update(dict.fromkeys(["cudnn, split in 2", "hopper", "hopper, 3", "triton many rows"], outcome))
    made_up.verdicts["cudnn"] = outcome
    assert status(TUNE) == 0
    assert auto(128) == auto(1100, heads=12, keys=2048) == "triton"
    q = randn(1, 5, 1, 128, dtype=torch.bfloat16)
    for backend in ("cudnn", "hopper"):
        with pytest.raises(RuntimeError, match="says that it is wrong on this GPU"):
            ops.active_attention(q, q, q, backend=backend)
    ops.active_attention(q, q, q, backend="triton")  # some of its tiles passed
    made_up.verdicts["triton many rows, 128x128, 3"] = outcome
    status(TUNE)
    with pytest.raises(RuntimeError, match="says that it is wrong on this GPU"):
        ops.active_attention(q, q, q, backend="triton")
    assert auto(5) == resolve_kernels(model).attention.name == "torch"


def test_a_second_shape_or_machine_keeps_the_first(made_up, monkeypatch):
    assert status(TUNE) == status(f"{TUNE} --head-dim 64") == 0
    machine = tuning.machine
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "machine", lambda *gpu: machine(*gpu) | {"torch": "another"})
        assert status(TUNE) == 0
    assert (auto(128), auto(300), auto(128, head_dim=64)) == ("cudnn", "hopper", "cudnn")


def test_any_change_to_a_kernel_changes_the_records_key(tmp_path):
    copy = shutil.copytree(ROOT / "triton_kernels", tmp_path / "triton_kernels")
    assert tuning.kernel_source_hash(tmp_path) == tuning.machine(*GPU)["kernels"]
    with (copy / "attention/hopper.py").open("a") as file:
        file.write("\n")
    assert tuning.kernel_source_hash(tmp_path) != tuning.machine(*GPU)["kernels"]


def first_run(dtype=torch.bfloat16, heads=12, head_dim=128, rows=2048, keys=4096):
    tune_once(HERE, dtype, heads, head_dim, rows, keys)


def trial_times(made_up, **times):
    made_up.verdicts.clear()
    for name, factor in times.items():
        made_up.verdicts[name] = factor if isinstance(factor, str) else {n: n * factor for n in (128, 512, 1024, 2048)}


@pytest.mark.quick
@pytest.mark.parametrize(
    "hopper_time, cudnn_time, few, many",
    [
        (1, 2, "hopper", "hopper"),
        (2, 1, "cudnn", "cudnn"),
        (4, 5, "triton", "triton"),
        ("wrong", 2, "cudnn", "cudnn"),
        ("crashed", "crashed", "triton", "triton"),
        ("hung", 1, "triton", "cudnn"),  # nothing is known, so the rule holds
    ],
)
def test_the_first_run_picks_what_is_right_and_faster(made_up, capsys, hopper_time, cudnn_time, few, many):
    trial_times(made_up, triton=3, hopper=hopper_time, cudnn=cudnn_time)
    assert auto(2048, heads=12, keys=4096) == "cudnn"
    first_run()
    assert "at most 30 s" in capsys.readouterr().err
    for reread in (False, True):
        for keys in (4096, 2048):  # a window that is not yet full was not measured
            assert [auto(rows, heads=12, keys=keys, reread=reread) for rows in (300, 2048)] == [few, many]
    made_up.tried.clear()
    first_run()
    assert not made_up.tried and not capsys.readouterr().err


def test_the_first_run_is_repeated_only_for_what_it_did_not_show(made_up, monkeypatch):
    trial_times(made_up, triton=3, hopper=1, cudnn=2)
    first_run()
    for change, is_tried in [
        ({"rows": 128, "keys": 256}, False),
        ({"dtype": torch.float32}, False),
        ({"head_dim": 72}, False),
        ({"dtype": torch.float16}, True),
        ({"heads": 40}, True),
    ]:
        made_up.tried.clear()
        first_run(**change)
        assert bool(made_up.tried) == is_tried, change
    monkeypatch.setattr(hopper, "device_problem", lambda device: "another GPU")
    made_up.tried.clear()
    first_run(head_dim=64)
    assert not made_up.tried


def test_an_unwritable_cache_costs_one_trial(made_up, monkeypatch, tmp_path, capsys):
    (tmp_path / "cache").touch()
    trial_times(made_up, triton=3, hopper=1, cudnn=2)
    first_run()
    first_run()
    assert len(made_up.tried) == 3 and auto(2048, heads=12, keys=4096) == "hopper"
    assert "SPECFORCE_CACHE" in capsys.readouterr().err


def test_a_trial_that_cannot_start_fails_no_job(as_a_gpu, monkeypatch, record_file):
    monkeypatch.setattr(hopper, "device_problem", lambda device: None)
    monkeypatch.setattr(sys, "executable", os.devnull)
    monkeypatch.setattr(tuning, "UNSAVED", {})
    first_run()
    assert {result["outcome"] for result in tuning.UNSAVED[record_file]["results"].values()} == {"crashed"}
    assert not record_file.exists()


def test_a_trial_that_ran_out_of_time_is_not_saved(made_up, record_file, monkeypatch):
    trial_times(made_up, triton=3, hopper=1, cudnn=2)
    examine = session._examine
    monkeypatch.setattr(session, "_examine", lambda *arguments: [next(examine(*arguments))])
    first_run()
    first_run()
    assert len(made_up.tried) == 1 and not record_file.exists()


def test_the_first_run_leaves_a_newer_record_and_a_running_tune_alone(made_up, record_file):
    trial_times(made_up, triton=3, hopper=1, cudnn=2)
    record_file.parent.mkdir()
    with claimed(record_file):
        first_run()
    assert not record_file.exists() and auto(2048, heads=12, keys=4096) == "hopper"
    tuning.UNSAVED.clear()
    record_file.write_text(newer := json.dumps({"format": tuning.FORMAT, "version": tuning.VERSION + 1}))
    with pytest.warns(UserWarning, match="upgrade specforce"):
        first_run()
    assert status(TUNE) == 2 and record_file.read_text() == newer


def test_baselines_get_their_fastest_options(monkeypatch):
    seen = {}
    for module, function, _ in candidates.BASELINES.values():
        attend = partial(lambda module, q, k, v, **options: seen.update({module: options}) or (q, None), module)
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{function: attend}))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert [
        candidates.library_attention(name, torch.device("cuda"))("q", "k", "v") for name in candidates.BASELINES
    ] == ["q"] * 4
    assert seen["flash_attn_interface"] == {"num_splits": 0} and seen["flash_attn.cute"] == {}
    monkeypatch.setitem(sys.modules, "sageattention", None)
    with pytest.raises(trial.UnavailableError, match="SageAttention is not installed"):
        candidates.library_attention("SageAttention", torch.device("cuda"))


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
    assert "tuning-a-card.json" in out and "int8, 2 stages: crashed" in out
    assert any(line.split()[:3] == ["300", "device", "hopper"] and "beat triton" in line for line in out.splitlines())


def test_doctor_names_the_decoder(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("specforce.cli.doctor.kernel_cases", lambda shape: [])
    (tmp_path / "vae").mkdir()
    (tmp_path / "vae" / "config.json").write_text('{"is_residual": true}')
    assert status("doctor --device cpu") == 0 and "decoder: WanDecoder, on torch" in capsys.readouterr().out
    assert status("doctor --base", tmp_path) == 0 and "as the VAE has is_residual=True" in capsys.readouterr().out
    assert status("doctor --base", tmp_path / "missing") == 2


def test_without_a_gpu_it_says_so(capsys, record_file):
    assert status("tune --device cpu") == 2
    assert capsys.readouterr().err.count("\n") == 1 and not record_file.parent.exists()


def test_the_record_is_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECFORCE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuning.record_path("NVIDIA H100/x") == tmp_path / "specforce" / "tuning-nvidia-h100-x.json"


def verdict_of(make, *arguments):
    shape = Shape(heads=1, head_dim=32, keys=136, rows=8)
    return trial.examine(Candidate("", "", {}, partial(make, shape, *arguments)), HERE)


@pytest.mark.parametrize("make", [candidates.hopper_calls, candidates.int8_calls])
def test_the_gluon_kernels_pass_their_trials(on_hopper, make):
    on_hopper()
    verdict = verdict_of(make, HopperTiles(), [8], 1)
    assert (verdict.outcome, list(verdict.us)) == ("passed", ["8"]), verdict


@pytest.mark.parametrize("keys", [0, 1, 128, 129])
def test_a_kernel_that_is_wrong_at_one_length_is_rejected(monkeypatch, keys):
    def launch(call, tiles):
        right = ops.active_attention(call.q, call.k_cache, call.v_cache, call.kv_len, backend="torch")
        return right + (int(call.kv_len) == keys)

    monkeypatch.setattr(hopper, "device_problem", lambda device: None)
    monkeypatch.setattr(hopper, "launcher", lambda: launch)
    verdict = verdict_of(candidates.hopper_calls, None, [8], 1)
    assert verdict.outcome == "wrong" and verdict.detail.startswith(f"{keys} keys")


def test_the_other_candidates_pass_their_trials(as_a_gpu, monkeypatch):
    monkeypatch.setattr(candidates, "tensor_core_problem", lambda weight, dtype: None)
    assert verdict_of(candidates.cudnn_calls, {8: 2}).outcome == "passed" and as_a_gpu[0] == (2, 128, 68)
    assert (
        verdict_of(candidates.linear_calls, True).outcome
        == verdict_of(candidates.linear_calls, False).outcome
        == "passed"
    )
