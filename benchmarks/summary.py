"""The one page that ends `run_all.py`: each H100 target, its figure, and whether it is met."""

import contextlib
import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from specforce.bench import kernel_cases
from specforce.bench.profiler.text import as_text as profile_text
from specforce.tuner.choices import best_cudnn, fastest, findings, times_of

ROW_WISE = ("residual_norm", "rms_norm", "qk_rope_kv_write", "kv_write")
MANY_ROWS = 512
COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}


class Results:
    """The figures in a results folder. A look-up raises LookupError if its stage left none."""

    def __init__(self, folder: Path, shape: str) -> None:
        self.shape = shape
        self.lines = _read(folder / "benchmarks.jsonl", by_line=True)
        self.profiles = _read(folder / "profile.json", by_line=False)
        self.benches = _read(folder / "bench.json", by_line=False)
        self.eight_bit_benches = _read(folder / "bench-8-bit.json", by_line=False)
        self.fastest_benches = _read(folder / "bench-fastest.json", by_line=False)
        self.unstep_benches = _read(folder / "bench-unstep.json", by_line=False)
        self.ranged_benches = _read(folder / "bench-ranges.json", by_line=False)
        self.stream_benches = _read(folder / "bench-streams.json", by_line=False)
        self.compiled_benches = _read(folder / "bench-compiled.json", by_line=False)
        self.records = [record for path in folder.glob("tuning-*.json") for record in _read(path, by_line=False)]

    @property
    def bench(self) -> dict[str, Any]:
        return _checked(self.benches[0])

    @property
    def fastest(self) -> dict[str, Any]:
        return _checked(self.fastest_benches[0])

    @property
    def ranged(self) -> dict[str, Any]:
        return _checked(self.ranged_benches[0])

    def wan_memory(self) -> float:
        ours, theirs = (self.fastest["decoders"][name]["more_memory_bytes"] for name in ("ours", "diffusers"))
        return ours / max(theirs, 1)

    def eight_bit_fps(self, steps: float) -> float:
        return _at_steps(_checked(self.eight_bit_benches[0])["runs"], steps)["fps"]["full_window"]

    def tuned(self, kernel: str) -> dict[int, float]:
        """Return the microseconds by row count, for the kernel's fastest tiles that passed their trial."""
        if not (times := times_of(fastest(self.records[0]["results"].values(), kernel))):
            raise LookupError(f"{kernel} has not passed")
        return times

    def least_tflops(self, kernel: str) -> float:
        shape = self.records[0]["shape"]
        row_flops = 4 * shape["keys"] * shape["heads"] * shape["head_dim"]
        return min(rows * row_flops / us / 1e6 for rows, us in self.tuned(kernel).items() if rows >= MANY_ROWS)

    def over_cudnn(self) -> float:
        """Return the worst ratio, below MANY_ROWS, of our faster kernel's time to that of cuDNN's best splits."""
        results = self.records[0]["results"].values()
        cudnn = best_cudnn(results)
        triton = self.tuned("triton few") | self.tuned("triton many")
        hopper = times_of(fastest(results, "hopper"))
        return max(min(us, hopper.get(rows, us)) / cudnn[rows][0] for rows, us in triton.items() if rows < MANY_ROWS)

    def int8_over_cudnn(self) -> float:
        """Return the rate of the 8-bit Triton kernel over that of cuDNN's best splits in bfloat16, on a full chunk."""
        results = self.records[0]["results"].values()
        if "rows" not in (fastest(results, "int8") or {"options": {}})["options"]:
            raise LookupError("Hopper has another kernel")
        rows = self.records[0]["shape"]["rows"]
        return best_cudnn(results)[rows][0] / self.tuned("int8")[rows]

    def run(self, steps: float) -> dict[str, Any]:
        return _at_steps(self.bench["runs"], steps)

    def line(self, kind: str) -> dict[str, Any]:
        return {line["kind"]: line for line in self.lines}[kind]

    def kernels(self, op: str, percent: int) -> dict[str, dict[str, Any]]:
        lines = [line for line in self.lines if line.get("case") == f"{op}/{self.shape}/{percent}"]
        return {line["implementation"].split()[0]: line for line in lines}

    def ours(self, op: str, percent: int) -> dict[str, Any]:
        return self.kernels(op, percent)["triton"]

    def over_sdpa(self, percent: int) -> float:
        times = {name: line["device_us"] for name, line in self.kernels("active_attention", percent).items()}
        return times["auto"] / sorted(time for name, time in times.items() if name.startswith("sdpa"))[0]


class Target(NamedTuple):
    name: str
    comparison: str
    bound: float
    figure: Callable[[Results], float]
    needs_gpu: bool = False  # even to be rehearsed


def targets() -> list[Target]:
    """Return the targets. Those of FPS and of the VAE's time lie near the estimates of docs/estimates.md."""
    usual = [case for case in kernel_cases() if case.op == "active_attention" and not case.form]
    percents = [int(case.id.rpartition("/")[2]) for case in usual]
    return [
        Target("FPS of the default clip, with Wan's VAE", "≥", 51,
               lambda r: _clip_of(r.bench, "default")["on_device_fps"]),
        Target("the same until its MP4 is closed", "≥", 49, lambda r: _clip_of(r.bench, "default")["fps"]),
        Target("FPS of the fastest setting's clip, with Wan's VAE", "≥", 76,
               lambda r: _clip_of(r.fastest, "training-free")["on_device_fps"]),
        Target("FPS at UnStep's setting and by its timer, where it has published 49.8", "≥", 61,
               lambda r: _clip_of(r.unstep_benches[0], "training-free")["on_device_fps"]),
        Target("FPS of a clip at 1.7 mean steps with ForcingKV and the tiny decoder", "≥", 92,
               lambda r: _last_replay(r.ranged["end_to_end"])["on_device_fps"]),
        Target("Wan's VAE on a chunk, ms", "≤", 65, lambda r: r.fastest["decoders"]["ours"]["ms"]),
        Target("its direct form, time over Winograd's", "≥", 1,
               lambda r: r.fastest["decoders"]["ours, direct"]["over_ours"]),
        Target("its memory over that of diffusers' decoder", "≤", 1, Results.wan_memory),
        Target("diffusers' decoder under torch.compile, time over ours", "≥", 1,
               lambda r: _checked(r.compiled_benches[0])["decoders"]["diffusers, compiled"]["over_ours"]),
        Target("FPS at 1.7 mean steps with ForcingKV, decoding not counted", "≥", 105,
               lambda r: _last_replay(r.ranged)["fps"]["full_window"]),
        Target("the same with FP8 and int8", "≥", 134,
               lambda r: _last_replay(r.fastest)["fps"]["full_window"]),
        Target("attention on key ranges, time over a contiguous cache's", "≤", 1.1,
               lambda r: r.line("key ranges")["over_contiguous"]),
        *(
            Target(f"FPS at {steps} mean steps, decoding not counted", "≥", fps,
                   lambda r, steps=steps: r.run(steps)["fps"]["full_window"])
            for steps, fps in ((4, 47), (2.55, 64), (1.7, 82))
        ),
        *(
            Target(f"FPS at {steps} mean steps with FP8 and int8, decoding not counted", "≥", fps,
                   lambda r, n=steps: r.eight_bit_fps(n))
            for steps, fps in ((4, 62), (2.55, 83), (1.7, 108))
        ),
        Target("the Hopper kernel from 512 rows, least TFLOP/s", "≥", 620,
               lambda r: r.least_tflops("hopper"), needs_gpu=True),
        Target("our attention below 512 rows, worst time over cuDNN's", "<", 1, Results.over_cudnn, needs_gpu=True),
        Target("8-bit attention from 512 rows, least TFLOP/s", "≥", 800,
               lambda r: r.least_tflops("int8"), needs_gpu=True),
        Target("on an RTX 4090 instead: 8-bit attention on a full chunk, rate over cuDNN's in bfloat16", "≥", 1.5,
               Results.int8_over_cudnn, needs_gpu=True),
        Target("realised over ideal, the lower of the two", "≥", 0.97,
               lambda r: min(r.run(steps)["full_window"]["realised_over_ideal"] for steps in (2.55, 1.7))),
        Target("our four steps over the plain sampler under torch.compile", "≥", 1,
               lambda r: _checked(r.compiled_benches[0])["runs"][0]["full_window"]["engine_gain_over_compiled"]),
        Target("of five live streams at 1.7 mean steps, those above 16 FPS, decoding not counted", "≥", 5,
               lambda r: _checked(r.stream_benches[0])["engines"][0]["real_time_streams"]),
        Target("a pass with 128 rows, ms", "≤", 3.5, lambda r: r.bench["small_pass"]["ms"]),
        Target("our attention up to 64 rows, least share of copy bandwidth", "≥", 0.75,
               lambda r: min(r.ours("active_attention", percent)["of_copy_peak"] for percent in (0, 1))),
        Target("the Triton kernel from 512 rows, least TFLOP/s", "≥", 450,
               lambda r: min(r.ours("active_attention", percent)["tflops"] for percent in percents if percent >= 11)),
        Target("`auto` attention, worst time over the best SDPA backend's", "≤", 1.03,
               lambda r: max(map(r.over_sdpa, percents))),
        Target("the same on a full chunk, whose waves are uneven", "<", 1, lambda r: r.over_sdpa(100)),
        Target("row-wise kernels on a full chunk, least share of copy bandwidth", "≥", 0.8,
               lambda r: min(r.ours(op, 100)["of_copy_peak"] for op in ROW_WISE)),
        Target("`commit` in one CUDA launch, µs", "≤", 20,
               lambda r: r.kernels("commit", 100)["cuda"]["device_us"], needs_gpu=True),
        Target("the learned head, share of a full pass", "≤", 0.03, lambda r: r.line("head")["of_a_pass"]),
        Target("a step's refresh, share of a full pass", "≤", 0.04, lambda r: r.line("refresh")["time_of_a_pass"]),
        Target("the generator's peak memory, GB", "≤", 9, lambda r: r.bench["peak_memory_bytes"] / 1e9),
        Target("peak memory at 837 frames over that at 81", "≤", 1.01,
               lambda r: r.line("length")["long_peak_gb"] / r.line("length")["short_peak_gb"]),
        Target("peak memory over the last 250 of 1,000 joins, over the first 250", "≤", 1.01,
               lambda r: r.line("joins")["late_peak_gb"] / r.line("joins")["early_peak_gb"]),
        Target("cold start to the first chunk, s", "≤", 60, lambda r: r.bench["cold_start_s"]),
    ]  # fmt: skip


def page(run: dict[str, Any], folder: Path) -> str:
    measured = not run["rehearsal"]
    results = Results(folder, "wan-1.3b" if measured else "small")
    rows = []
    for name, comparison, bound, figure, needs_gpu in targets():
        try:
            value = figure(results)
            met = "met" if COMPARISONS[comparison](value, bound) else "**missed**"
            outcome = f"{value:.4g} | {met}" if measured else "not measured | rehearsed"
        except LookupError:
            outcome = "not measured | needs a GPU" if needs_gpu and not measured else "not measured |"
        rows.append(f"| {name} | {comparison} {bound} | {outcome} |")
    lines = [
        f"# {run['device']}" + ("" if measured else ": a rehearsal, with no GPU figure"),
        "",
        f"- commit: {run['commit']}",
        f"- versions: {', '.join(f'{name} {version}' for name, version in run['versions'].items() if version)}",
        f"- driver and clocks: {'; '.join(run['driver_and_clocks'].splitlines())}",
        "",
        "| target, for one H100 | bound | figure | |",
        "|---|---|---|---|",
        *rows,
        "",
        "| stage | outcome | seconds |",
        "|---|---|---|",
        *(f"| {stage['name']} | {stage['outcome']} | {stage['seconds']:.0f} |" for stage in run["stages"]),
    ]
    if measured and results.profiles:
        lines += ["", "Where one chunk's time goes:", "", "```text", profile_text(results.profiles[0]), "```"]
    if measured and results.records:
        lines += ["", *(f"- {finding}" for finding in findings(results.records[0]))]
    troubled = [
        f"- {state} in {stage['name']}: `{test}`"
        for stage in run["stages"]
        for state, tests in stage["tests"].items()
        for test in tests
    ]
    if troubled:
        lines += ["", *troubled]
    return "\n".join(lines) + "\n"


def _checked(report: dict[str, Any]) -> dict[str, Any]:
    """Return the report, whole or partial, if all its checks passed. A speed is only ever saved with its check."""
    if not report["checks"] or not all(check["ok"] for check in report["checks"]):
        raise LookupError("a wrong or unchecked result has no speed")
    return report


def _at_steps(runs: list[dict[str, Any]], steps: float) -> dict[str, Any]:
    replays = [run for run in runs if not run.get("method")]
    return [run for run in replays if abs(run["mean_steps"] - steps) < 0.1].pop()  # few tokens miss a mean by a little


def _last_replay(table: dict[str, Any]) -> dict[str, Any]:
    """Return the row of the replayed depth map with the fewest steps, whatever mean its few tokens could reach."""
    return [run for run in table["runs"] if not run.get("method")].pop()


def _clip_of(report: dict[str, Any], method: str) -> dict[str, Any]:
    """Return the end-to-end figures of the row whose method has this name."""
    runs = _checked(report)["end_to_end"]["runs"]
    return [run for run in runs if str(run["method"]).partition(":")[0] == method].pop()


def _read(path: Path, by_line: bool) -> list[Any]:
    """Return the complete JSON values in a file, which a stage that was cut short may have left unfinished."""
    text = path.read_text() if path.exists() else ""
    values = []
    parts = text.splitlines() if by_line else [text]
    for part in parts:
        with contextlib.suppress(ValueError):
            values.append(json.loads(part))
    return values
