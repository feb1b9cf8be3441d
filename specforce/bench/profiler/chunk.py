"""`specforce profile` in Python."""

import os
import statistics
from dataclasses import replace
from typing import Any

import torch

from ...engine import free_workspaces
from ...jobs.environment import running_on, versions
from ...methods.recipe import Recipe
from ...ops.testing.timing import standard_error
from ...pipeline.method_spec import DEFAULT_SPEC, TRAINING_FREE, MethodSpec
from ...utils.arithmetic import cdiv
from ...utils.checks import check_keywords
from ...utils.memory import default_device, usable_device
from ...utils.report import Report
from ..decoders import DecoderChoice
from ..roofline import DEFAULT_GPU, measured_peaks, stated_peaks
from ..runs import Run
from ..workload import Workload, check_counts
from . import h100
from .dry_run import META, decoder_calls, generator_calls
from .measuring import mark_for_nsight, measure_chunk
from .rows import kernel_rows, row_key, stage_totals
from .text import as_text
from .tracing import Call

FORMAT = "specforce-profile"
REPEATS = 3
WORKLOAD = (
    "model", "shape", "layers", "window", "size", "batch", "schedule", "other_weights", "precision", "attention",
    "context",
)  # fmt: skip


def profile(
    *,
    method: str | MethodSpec | None = None,
    mean_steps: float | None = None,
    recipe: str | os.PathLike[str] | None = None,
    decoder: str | None = None,
    estimate: bool = False,
    card: str | None = None,
    repeats: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
    graphs: bool | None = None,
    **workload: Any,
) -> Report:
    """Profile one full-window chunk of what `specforce generate` runs, with its decoder.

    `report["kernels"]` has a row for each kernel and shape, the largest loss first. A row has `name`, `shape`,
    `stage`, `calls`, and the totals of its calls: `flops`, `bytes`, `ms`, `bound_ms` and `lost_ms`. With the row
    "gaps", their `ms` add up to `report["chunk_ms"]`.

    method:      a method spec, such as "none" or "training-free:keep=0/0/1". By default, that of `generate`
    mean_steps:  a step plan with so many denoising steps per token
    recipe:      a file from `specforce calibrate`. The other keywords override it
    decoder:     "wan" or "tiny" with random weights, "own", "none" or a TAEHV file. By default, that of `generate`
    estimate:    run nothing, and count the work for the GPU that `card` names. Only "h100", the default, has times
    repeats:     of the measurement, 3 by default. The report is that of the median chunk
    device:      by default the GPU, if there is one
    workload:    `model` or `shape`, `layers`, `window`, `size` in pixels, `batch`, `schedule`, `other_weights`,
                 `precision`, `attention` and `context`, as in `specforce bench`
    """
    check_keywords("profile", workload, WORKLOAD)
    check_counts(repeats=repeats)
    spec = None if method is None else MethodSpec.parse(method)
    if recipe is not None:
        loaded = Recipe.load(recipe)
        workload = {name: getattr(loaded, name) for name in ("context", "precision", "attention")} | workload
        spec = MethodSpec.of(loaded, spec)
    if mean_steps is not None:
        spec = (spec or TRAINING_FREE).with_budget(mean_steps, None)
    spec = spec or DEFAULT_SPEC
    work = Workload(**workload, mean_steps=())

    if estimate:
        for name, value in {"repeats": repeats, "device": device, "graphs": graphs}.items():
            if value is not None:
                raise ValueError(f"an estimate runs nothing, so it takes no {name}; got {value}")
        if backend != "auto" or dtype == torch.float32:
            raise ValueError(f"an estimate is for the default kernels in 16 bits; got backend {backend} and {dtype}")
        return _estimate(work, spec, decoder, card or DEFAULT_GPU)
    if card is not None:
        raise ValueError(f"--card is for --estimate, as a measurement times its own peaks; got {card}")
    device = usable_device(device or default_device())
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    clip, figures = _clip(work, spec, device, dtype, backend=backend, graphs=graphs)
    try:
        return _measure(clip, figures, DecoderChoice(clip.pipe, decoder, work.random_shape(device)), repeats or REPEATS)
    finally:
        free_workspaces(clip.model)


def _measure(clip: Run, figures: dict[str, Any], decoder: DecoderChoice, repeats: int) -> Report:
    run = _with_chunks(clip, figures["chunk"] + 1)
    device = run.model.device
    figures |= running_on(run.model, run.engine["backend"], run.engine["attention"])
    figures |= {"graphs": run.request().layout.graphs, "decoder": decoder.name, "repeats": repeats}
    codec = decoder.codec if decoder.name else None
    if device.type == "cuda":
        run.warm_up()
        mark_for_nsight(run, codec)  # before torch's profiler, which cannot share CUPTI with Nsight

    peaks = measured_peaks(device, run.model.dtype)
    measurements = [measure_chunk(run, codec) for _ in range(repeats)]
    times = [each.chunk_ms for each in measurements]
    tables = [kernel_rows(each.calls, peaks, each.chunk_ms) for each in measurements]
    chunk_ms = statistics.median_low(times)
    rows = tables[times.index(chunk_ms)]
    ms_by_key = [{row_key(row): row["ms"] for row in table} for table in tables]
    for row in rows:
        row["ms_error"] = standard_error([table.get(row_key(row), 0.0) for table in ms_by_key])
    fps_error = standard_error([_chunk_fps(run, ms) for ms in times])
    figures |= {
        "peaks": peaks._asdict(),
        "chunk_ms": chunk_ms,
        "fps": _chunk_fps(run, chunk_ms),
        "fps_error": fps_error,
    }
    return Report(figures | {"stages": stage_totals(rows), "kernels": rows}, as_text)


def _estimate(work: Workload, spec: MethodSpec, asked_decoder: str | None, gpu: str) -> Report:
    peaks = stated_peaks(gpu, work.precision, work.attention)
    clip, figures = _clip(work, spec, META, torch.bfloat16)
    decoder = DecoderChoice(clip.pipe, asked_decoder, work.random_shape(META))
    clip_chunks = clip.frames // clip.window.chunk
    chunks = generator_calls(_with_chunks(clip, max(clip_chunks, figures["chunk"] + 1)))
    first_decoding, later_decoding = decoder_calls(clip, decoder.codec) if decoder.name else ([], [])
    generating = chunks[figures["chunk"]]
    calls = generating + later_decoding

    has_times = gpu == "h100"
    chunk_ms = h100.total_ms(calls) if has_times else None
    rows = kernel_rows([(call, h100.expected_ms(call.work)) for call in calls], peaks, chunk_ms)
    clip_frames = clip.batch * clip.pipe.preset.units.video_frames(clip.frames)
    clip_calls = [call for chunk in chunks[:clip_chunks] for call in chunk]
    clip_calls += first_decoding + (clip_chunks - 1) * later_decoding

    def speeds(own_calls: list[Call], frames: int) -> dict[str, Any]:
        times = {"limit": sum(peaks.bound_ms(call.work) for call in own_calls)}
        if has_times:
            rates = {"expected": h100.LIKELY, "low": h100.SLOW, "high": h100.FAST}
            times |= {name: h100.total_ms(own_calls, each) for name, each in rates.items()}
        return {"frames": frames} | {name: 1e3 * frames / ms for name, ms in times.items()}

    figures |= {"projection": True, "device": peaks.name, "decoder": decoder.name, "peaks": peaks._asdict()}
    figures |= {"chunk_ms": chunk_ms, "fps": chunk_ms and _chunk_fps(clip, chunk_ms), "fps_error": None}
    figures["estimated_fps"] = {
        "generator": speeds(generating, _chunk_frames(clip)),
        "chunk": speeds(calls, _chunk_frames(clip)),
        "clip": speeds(clip_calls, clip_frames),
    }
    return Report(figures | {"stages": stage_totals(rows), "kernels": rows}, as_text)


def _clip(
    work: Workload, spec: MethodSpec, device: torch.device, dtype: torch.dtype, **engine: Any
) -> tuple[Run, dict[str, Any]]:
    """Return the run of a clip of the usual length, and what a report says of its settings."""
    pipe = work.pipeline(device, dtype)
    if work.model and not work.size:
        height, width = (pipe.preset.units.pixels * side for side in pipe.size)
        work = replace(work, size=(height, width))
    (depths,) = work.depth_maps(pipe)
    engine |= {"attention": work.attention, "context": work.context_policies()}
    run = Run(pipe, depths, engine).following(spec.on(pipe), work.other_weights)
    if pipe.preset.folder and pipe.prompts and device != META:  # a demo's thresholds need a prompt that it knows
        run.embeddings = pipe.encode_prompt(run.batch * [pipe.prompts[0]])

    # A chunk's passes include the clean pass of the chunk before, which must have seen a full window too.
    window = run.window
    number = cdiv(window.size, window.chunk) + 1 if window.size else run.frames // window.chunk - 1
    settings = work.settings(run)
    del settings["latent_frames"], settings["video_frames"], settings["refresh_maps"]
    return run, {
        "format": FORMAT,
        "version": 1,
        "versions": versions(),
        **settings,
        "method": run.name,
        "chunk": number,
    }


def _with_chunks(run: Run, count: int) -> Run:
    return replace(run, depths=run.depths[:, :1].expand(-1, count * run.window.chunk, -1, -1))


def _chunk_frames(run: Run) -> int:
    """Return the video frames that one chunk adds to the whole batch."""
    return run.batch * run.window.chunk * run.pipe.preset.units.stride


def _chunk_fps(run: Run, ms: float) -> float:
    return 1e3 * _chunk_frames(run) / ms
