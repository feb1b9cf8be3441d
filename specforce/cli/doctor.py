"""Report which backends run on this machine and why the rest do not, and check each kernel against float64."""

import argparse
import json
from typing import Any

import torch
from tqdm import tqdm

from ..bench import Case, kernel_cases
from ..jobs.environment import backend_name, device_name, versions
from ..models.wan.parts import vae_source
from ..models.wan.vae_weights import read_config, uncovered
from ..ops import attention_choice, tuning
from ..ops.attention import cudnn, hopper, int8
from ..ops.backends import extension_problem, pick_backend, triton_problem
from ..ops.linear import tensor_core_problem
from ..ops.testing.cases import find_case
from ..tuner.choices import findings
from ..utils.report import table
from . import options

USAGE = "[--device DEVICE] [--op NAME] [options]"
MOST_USED = ("--device",)
EXAMPLE = "TRITON_INTERPRET=1 specforce doctor    # checks the Triton kernels without a GPU"
CHECKED_BY_TUNE = ("hopper", "int8", "fp8 tensor cores")


def add_arguments(parser: options.Parser) -> None:
    add = parser.section(options.MOST_USED).add_argument
    add("--op", metavar="NAME", help="check only this op, or this form of an op")
    options.add_device(parser)
    about = "a local copy of Wan's repository: report which decoder would run its VAE"
    parser.section("the decoder").add_argument("--base", type=options.path, metavar="FOLDER", help=about)


def run(args: argparse.Namespace) -> int:
    device = options.device(args)
    problems = {"torch": None, "triton": triton_problem(device), "cuda": extension_problem(device)}
    rows = torch.zeros((1, 128, 2, 64), dtype=torch.bfloat16, device=device)
    problems["cudnn"] = cudnn.cudnn_problem(rows, rows, rows)
    # Only `tune` launches hopper and int8, in a process where a hang does no harm.
    problems["hopper"] = hopper.device_problem(device)
    problems["int8"] = int8.device_problem(device)
    problems["fp8 tensor cores"] = tensor_core_problem(rows.view(128, 128), rows.dtype)
    if args.base and not args.base.exists():
        raise FileNotFoundError(f"--base {args.base} does not exist")
    setting = args.base and uncovered(read_config(vae_source(args.base)))
    decoder = f"diffusers', as the VAE has {setting}" if setting else f"WanDecoder, on {pick_backend('auto', device)}"
    found = {**_tuning_and_choices(device), "decoder": decoder}
    cases = [case for case in kernel_cases("small") if case.id.endswith("/100")]
    if args.op is not None:
        chosen = find_case(cases, args.op)
        cases = [case for case in cases if case == chosen or (case.op == chosen.op and not chosen.form)]
    trials = [(case, backend) for case in cases for backend in case.backends if problems[backend] is None]
    trials = [(case, name) for case, name in trials if name == "torch" or not (name == "hopper" or "int8" in case.op)]
    checks = [_check(case, backend, device) for case, backend in tqdm(trials, unit="check", leave=False, disable=None)]
    passed = sum(check["ok"] for check in checks)

    if args.json:
        backends = {name: {"runs": problem is None, "problem": problem} for name, problem in problems.items()}
        report = {"version": 1, "versions": versions(), "device": device_name(device), "backends": backends}
        print(json.dumps({**report, **found, "checks": checks, "ok": passed == len(checks)}, indent=2))
    else:
        print(", ".join(f"{name} {version}" for name, version in versions().items() if version))
        print(f"device: {device} ({device_name(device)})\n")
        for name, problem in problems.items():
            state = "suits this GPU; `specforce tune` checks it" if name in CHECKED_BY_TUNE else "runs"
            print(f"{name}: does not run: {problem}" if problem else f"{backend_name(name)}: {state}")
        print(f"decoder: {decoder}")
        choices = [[choice["rows"], choice["lengths"], choice["backend"], choice["reason"]] for choice in found["auto"]]
        choices_table = table([["rows", "lengths on the", "`auto` runs", "why"], *choices])
        print("", *found["tuning"], "", choices_table, sep="\n")
        print(f"\n{'kernel':<30}{'backend':<9}error against float64")
        for check in checks:
            outcome = f"{check['error']:.1e}  ok" if check["ok"] else f"FAILED: {check['problem']}"
            print(f"{check['op']:<30}{check['backend']:<9}{outcome}")
        print(f"\n{passed} of {len(checks)} checks passed")
    return 0 if passed == len(checks) else 1


def _tuning_and_choices(device: torch.device) -> dict[str, Any]:
    """Return the tuning record's findings, and the attention kernels that `auto` picks.

    The shape is the last one that was tuned, or else the 1.3B model's.
    """
    gpu = tuning.describe_gpu(device)
    measurements = tuning.read_record(*gpu) if gpu else []
    if gpu and measurements:
        notes = [f"tuning record: {tuning.record_path(gpu[0])}", *findings(measurements[-1].stored)]
    elif gpu:
        notes = ["no tuning record for this machine yet: the first video on a Hopper GPU makes one, as does `tune`"]
    else:
        notes = ["no tuning record, as there is no GPU"]

    shape = measurements[-1].shape if measurements else tuning.Shape()
    cache = torch.empty((1, shape.keys, shape.heads, shape.head_dim), dtype=shape.torch_dtype, device=device)
    choices = []
    for lengths, kv_len in (("host", None), ("device", torch.full((1,), shape.keys, device=device))):
        for rows in sorted({min(rows, shape.rows) for rows in (64, 512, shape.rows)}):
            q = cache.new_empty((1, rows, shape.heads, shape.head_dim))
            choices.append({"rows": rows, "lengths": lengths, **attention_choice(q, cache, cache, kv_len)._asdict()})
    return {"tuning": notes, "auto": choices}


def _check(case: Case, backend: str, device: torch.device) -> dict[str, Any]:
    outcome: dict[str, Any]
    try:
        inputs = case.inputs(device)
        expected = case.reference(inputs)
        outcome = {"ok": True, "error": case.check(case.run(inputs, backend), expected)}
    except Exception as error:  # report any failure, and go on to the other kernels
        outcome = {"ok": False, "problem": f"{type(error).__name__}: {error}"}
    return {"op": case.name, "backend": backend, **outcome}
