"""Real processes: gloo on a CPU, and NCCL where there is a GPU for each."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import ROOT, python, status, thorough

from specforce.engine.parallel import deal

SMALL = "--size 16x16 --frames 6 --dtype float32 --json"
if torch.cuda.device_count() < 2:
    SMALL += " --device cpu"


def devices(count):
    return {} if torch.cuda.device_count() >= count else {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def launch(count, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
    environment = {**os.environ, **meeting, **devices(count), "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    return [subprocess.Popen([sys.executable, *arguments], env=environment | rank, **options) for rank in ranks]


def torchrun(line):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = python(*launcher, "-m", "specforce", *line.split(), **devices(2))
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=2), st.integers(1, 8))
def test_rows_are_dealt_evenly(segments, ranks):
    shares = torch.tensor(deal(segments, ranks))
    assert shares.sum(1).tolist() == segments and shares[-1].diff().le(0).all()
    assert all(rows.max() - rows.min() <= 1 for rows in (*shares, shares.sum(0)))


@pytest.mark.parametrize(
    "job, count",
    [("same", 2), thorough("same", 4), thorough("golden", 2)],
)
def test_one_stream(job, count):
    outcomes = [
        (process.communicate()[1][-2000:], process.returncode)
        for process in launch(count, ROOT / "tests" / "support" / "ranks.py", job)
    ]
    assert not any(code for _, code in outcomes), "\n".join(error for error, _ in outcomes)


@pytest.mark.thorough
@pytest.mark.parametrize("pause", ["0", "600"])
def test_a_rank_that_dies_or_hangs_ends_the_others(pause):
    first, second = launch(2, ROOT / "tests" / "support" / "ranks.py", "stall", pause)
    try:
        error = first.communicate(timeout=200)[1]
    finally:
        first.kill()
        second.kill()
        second.communicate()
    assert first.returncode and ("in agree" in error or "NCCL" in error)


@pytest.mark.thorough
def test_a_killed_prompt_job_resumes_on_other_ranks(demo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("\n".join([*demo.prompts, '{"prompts": ["red", "white"]}']))
    line = f"generate --prompts prompts.txt --format safetensors {SMALL}"
    processes = launch(2, "-m", "specforce", *line.split())
    while len(list(Path("videos/.journal").glob("[0-9a-f]*.json"))) < 3 and processes[0].poll() is None:
        time.sleep(0.005)
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()
    finished = [
        Path(json.loads(path.read_text())["value"]["output"]) for path in Path("videos/.journal").glob("[0-9a-f]*.json")
    ]
    stamps = {path: path.stat().st_mtime_ns for path in finished[1:]}
    finished[0].unlink()
    assert 2 <= len(stamps) < 24 and torchrun(line)["videos"] == 25
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}

    assert status(f"{line} -o alone") == 0 and status(f"{line} --mean-steps 2") == 2
    names = [path.name for path in Path("alone").glob("0*")]
    assert "other settings" in capsys.readouterr().err and len(names) == 25
    for name in names:
        assert torch.allclose(load_file(f"alone/{name}")["latents"], load_file(f"videos/{name}")["latents"], atol=1e-4)


@pytest.mark.thorough
def test_ranks_with_other_methods_all_refuse_a_prompt_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("red\nwhite")
    line = f"generate --prompts prompts.txt {SMALL} --mean-steps 2.{{os.environ['RANK']}}"
    processes = launch(2, "-c", f'import os, specforce.cli; exit(specforce.cli.main(f"{line}".split()))')
    errors = [process.communicate()[1] for process in processes]
    assert all("ranks 0 and 1 differ in policy" in error for error in errors), errors
    assert [process.returncode for process in processes] == [2, 2] and not Path("videos").exists()


@pytest.mark.thorough
def test_eval_and_bench_under_torchrun(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    line = f"eval --videos 3 --calibration-videos 1 --mean-steps 2 --format none {SMALL}"
    shared = torchrun(line)["rows"]["training-free @2"]
    assert status(f"{line} -o alone") == 0
    assert shared["error"] == pytest.approx(
        json.loads(capsys.readouterr().out)["rows"]["training-free @2"]["error"], 1e-3
    )

    report = torchrun("bench --shape small-world --size 32x32 --frames 29 --repeats 1 --mean-steps 2 --json")
    assert report["ranks"] == 2 and report["window"]["sink"] == 6 and all(check["ok"] for check in report["checks"])


@pytest.mark.thorough
@pytest.mark.parametrize("job", ["camera", "processor"])
def test_what_would_blend_the_ranks_is_refused_by_all(job):
    if job == "processor":
        pytest.importorskip("diffusers")
    for process in launch(2, ROOT / "tests" / "support" / "ranks_refuse.py", job):
        error = process.communicate(timeout=200)[1]
        assert process.returncode == 0, error[-2000:]
