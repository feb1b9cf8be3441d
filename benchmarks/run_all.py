"""Everything that needs a GPU, in under ten minutes, from a checkout and with no network.

python benchmarks/run_all.py FOLDER

Each result is written when it is measured, and FOLDER/summary.md follows within seconds. A stage that fails or overruns
does not stop the rest, and a second call on the folder runs those that have not passed. Without a GPU the same stages
run as a rehearsal, at toy sizes in Triton's interpreter.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))

import summary  # noqa: E402
import torch  # noqa: E402
from live_log import troubled_tests  # noqa: E402

from specforce.jobs.environment import device_name, versions  # noqa: E402
from specforce.ops.tuning import record_path  # noqa: E402
from specforce.utils.files import read_json, replacing  # noqa: E402

REFRESH = 5  # seconds between rewrites of the summary
REHEARSAL_STRETCH = 4  # a rehearsal checks that the stages run, so a slow CPU must not fail it
SAME = ("on_card", "rehearsal", "device", "versions", "commit")  # must be equal in all calls that share a folder
INTERRUPTED = "CUT SHORT (interrupted)"


class Stage(NamedTuple):
    name: str
    seconds: float  # its share of the ten minutes; what it leaves goes to the later stages
    arguments: str  # Python's arguments; {out} is the results folder
    environment: dict[str, str] = {}


def stages(on_gpu: bool, scratch: str, rehearse: bool = False) -> list[Stage]:
    """Return the stages. The most valuable figures come first, after the build and the tuning that they rest on."""
    pytest = "-m pytest -q -p no:cacheprovider -p benchmarks.live_log --tb=short"
    suite = pytest + " --benchmark-quiet --results={out}/benchmarks.jsonl"
    bench = "-m specforce bench"
    profile = "-m specforce profile --repeats 2 -o {out}/profile.json --plot {out}/profile.png"
    build = "--inplace"
    tune = "-m specforce tune --seconds 115 --table {out}/attention-table.json"
    tests = f"-n {min(8, os.cpu_count() or 1)}"
    sanitizer = ""
    filled = ""
    if rehearse:
        suite += " --rehearse"
        bench += " --shape small --size 32x32 --layers 1 --window 3,0,3 --frames 21 --repeats 1"
        profile += " --shape small --size 16x16 --layers 1 --window 3,0,3 --device cpu"  # a stand-in GPU has no times
        filled = "--size 16x16 --window 3,1,8 --frames 45"  # the least that Wan's VAE and ForcingKV take
        build = "--help"
        tune = f"{tune} --heads 1 --keys 256 --rows 128" if on_gpu else "benchmarks/rehearse_tune.py"
        tests = "--collect-only"
        sanitizer = "torch"
    eager = f"{bench} --no-compile"
    clips = eager + " -o {out}/bench.json --plot {out}/fps.png --profile {out}/trace.json"
    short = f"{eager} --no-ablation"
    in_8_bits = "--precision fp8 --attention int8"
    ranges = f"{short} {filled} --context forcing-kv --mean-steps 1.7"
    fastest = f"{ranges} {in_8_bits} --method training-free:mean_steps=1.7 --decoder wan -o {{out}}/bench-fastest.json"
    ranges += " --decoder tiny -o {out}/bench-ranges.json"
    # UnStep's published setting: steps 1 and 4 after a first chunk of four, on a window of 9 frames.
    unstep = short + " --window 3,3,9 --mean-steps 2 --method training-free:keep=0/0/1 -o {out}/bench-unstep.json"
    eight_bits = f"{short} {in_8_bits} --decoder none -o {{out}}/bench-8-bit.json"
    streams = bench + " --streams 5 --mean-steps 1.7 --repeats 1 -o {out}/bench-streams.json"
    compiled = f"{bench} {filled} --compile --mean-steps 1.7 --decoder wan --no-ablation -o {{out}}/bench-compiled.json"
    cold = {} if rehearse else {"TRITON_CACHE_DIR": scratch}  # an empty cache: a real cold start
    return [
        Stage("build", 35, f"setup.py build_ext {build}", {} if rehearse else {"SPECFORCE_CUDA": "1"}),
        Stage("tune", 125, tune),
        Stage("profile", 45, profile),
        Stage("bench", 80, clips, cold),
        Stage("fastest", 50, fastest, cold),
        Stage("unstep", 30, unstep, cold),
        Stage("ranges", 25, ranges, cold),
        Stage("bench-8-bit", 30, eight_bits, cold),
        Stage("streams", 25, streams if on_gpu else f"{streams} --backend torch", cold),
        Stage("kernels", 35, f"{suite} benchmarks/test_kernels.py"),
        Stage("engine", 30, f"{suite} benchmarks/test_parts.py benchmarks/test_rollouts.py benchmarks/test_streams.py"),
        Stage("compiled", 35, compiled, cold | ({"TORCHDYNAMO_DISABLE": "1"} if rehearse else {})),
        Stage("tests", 20, f"{pytest} {tests} -m not(compiles)"),
        Stage("sanitizer", 15, f"benchmarks/sanitize.py {sanitizer}", {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    ]


def run_stage(stage: Stage, out: Path, environment: dict[str, str], deadline: float, tick: Callable[[], None]) -> str:
    """Run a stage and return its outcome. `tick` is called now and then while it runs."""
    command = [sys.executable, *(word.replace("{out}", str(out)) for word in stage.arguments.split())]
    with (out / f"{stage.name}.log").open("w") as log:
        options = {"cwd": ROOT, "env": environment | stage.environment, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
    try:
        while time.monotonic() < deadline:
            tick()
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(min(REFRESH, deadline - time.monotonic()))
                return f"FAILED (exit status {status})" if status else "passed"
        return "CUT SHORT (out of time)"
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too, or they would disturb later timings
        process.wait()


def write_progress(run: dict[str, Any], out: Path, began: float) -> None:
    """Bring the latest stage's entry up to date, and rewrite run.json and summary.md."""
    entry = run["stages"][-1]
    entry["seconds"] = time.monotonic() - began
    entry["tests"] = troubled_tests((out / f"{entry['name']}.log").read_text("utf-8", "replace"))
    for name, text in (("run.json", json.dumps(run, indent=1)), ("summary.md", summary.page(run, out))):
        with replacing(out / name) as temporary:
            temporary.write_text(text, "utf-8")


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=20).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def open_run(out: Path, on_gpu: bool, rehearse: bool) -> dict[str, Any]:
    """Return the content of run.json: this machine and checkout, and the stages that earlier calls ran."""
    query = "driver_version,clocks.max.sm,clocks.max.mem,clocks.sm,power.limit"
    run = {
        "version": 1,
        "on_card": on_gpu,
        "rehearsal": rehearse,
        "device": device_name(torch.device("cuda" if on_gpu else "cpu")),
        "driver_and_clocks": output_of("nvidia-smi", f"--query-gpu={query}", "--format=csv") if on_gpu else "no GPU",
        "versions": versions(),
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "stages": [],
    }
    out.mkdir(parents=True, exist_ok=True)
    if not any(out.iterdir()):
        return run
    if not (out / "run.json").is_file():
        raise ValueError(f"{out} is neither empty nor the folder of an earlier run")
    earlier = read_json(out / "run.json")
    if others := [name for name in SAME if earlier.get(name) != run[name]]:
        raise ValueError(f"{out} holds a run with another {others[0]}, {earlier.get(others[0])}: choose a new folder")
    return run | {"stages": earlier["stages"]}


def run_stages(todo: list[Stage], out: Path, run: dict[str, Any]) -> bool:
    own_record = record_path(run["device"])
    if own_record.exists() and "tune" not in (stage.name for stage in todo) and not (out / own_record.name).exists():
        shutil.copy(own_record, out)
    environment = {
        # If a test started this run, a stage would take itself for one of xdist's workers, and time nothing.
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST_")},
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "SPECFORCE_CACHE": str(out),  # the stages after `tune` run by its record, and the user's own stays as it is
        "SPECFORCE_ATTENTION_TABLE": "",
        "TRITON_INTERPRET": str(int(not run["on_card"])),
    }
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    deadline = time.monotonic()
    for stage in todo:
        began = time.monotonic()
        deadline += stage.seconds
        entry = {"name": stage.name, "outcome": "unfinished"}
        run["stages"] = [*(other for other in run["stages"] if other["name"] != stage.name), entry]
        entry["outcome"] = run_stage(stage, out, environment, deadline, partial(write_progress, run, out, began))
        write_progress(run, out, began)
        print(f"{stage.name}: {entry['outcome']} in {entry['seconds']:.0f} s", flush=True)
        if entry["outcome"] == INTERRUPTED:
            break
    print("\n" + summary.page(run, out))
    return all(stage["outcome"] == "passed" for stage in run["stages"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new or empty folder, or that of a run to resume")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[stage.name for stage in stages(True, "")],
        help="run these, even if they have passed",
    )
    parser.add_argument("--rehearse", action="store_true", help="use toy sizes on a GPU too, and give no figure")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    rehearse = args.rehearse or not on_gpu
    try:
        run = open_run(args.folder, on_gpu, rehearse)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    passed = [stage["name"] for stage in run["stages"] if stage["outcome"] == "passed"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's time limit acts as Ctrl-C does
    with tempfile.TemporaryDirectory() as scratch:
        every = stages(on_gpu, scratch, rehearse)
        todo = [stage for stage in every if (stage.name in args.only if args.only else stage.name not in passed)]
        total = sum(stage.seconds for stage in every) * (REHEARSAL_STRETCH if rehearse else 1)
        todo = [stage._replace(seconds=total * stage.seconds / sum(each.seconds for each in todo)) for stage in todo]
        return 0 if run_stages(todo, args.folder.resolve(), run) else 1


if __name__ == "__main__":
    sys.exit(main())
