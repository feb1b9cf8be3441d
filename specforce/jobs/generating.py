"""`specforce generate` in Python: from prompts to video files."""

import statistics
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from ..pipeline import Pipeline
from ..pipeline.method_spec import DEFAULT_SPEC, MethodSpec
from ..pipeline.writing import SUFFIXES, check_video_output
from ..utils.description import describe
from ..utils.files import check_output
from ..utils.report import Report
from .environment import kernels_text, versions
from .job import Job, digest, file_stem
from .journal import Journal, begun_with
from .ranks import Ranks
from .rendering import COUNTS_DECODING, Renderer
from .runner import JobRunner, PathLike, Prompts
from .sparing import spares_inputs

FORMATS = (*SUFFIXES, ".safetensors")
AVERAGES: dict[str, Any] = dict.fromkeys(("mean_steps", "later_mean_steps", "seconds"), statistics.fmean)
AVERAGES |= dict.fromkeys(("fps", "end_to_end_fps"), statistics.harmonic_mean)
VIDEO_FILES = "[0-9][0-9][0-9][0-9][0-9]*-*"  # matches the files in an output folder


@spares_inputs(VIDEO_FILES)
def write_videos(
    pipe: Pipeline,
    prompts: Prompts | Tensor,
    output: PathLike,
    *,
    method: str | MethodSpec = DEFAULT_SPEC,
    format: str | None = None,
    compare: bool = False,
    seed: int = 0,
    group: Any = None,
    parallel: str | None = None,
    **settings: Any,
) -> Report:
    """Generate one video into the file `output` or, with `format`, one per prompt into that folder.

    This is `specforce generate`. Videos that a folder already holds are not made again. For a single file, `prompts`
    may be embeddings [B, L, text_dim].

    `settings` are the command's other flags: `frames` counts video frames (81) or seconds ("5s"), and `size` pixels. A
    `Pipeline` call counts latents instead.
    """
    output = Path(output)
    spec = MethodSpec.parse(method).on(pipe)
    suffix = check_destination(output, format, compare)
    shares_stream = parallel == "stream" if parallel else not format
    ranks = Ranks(group)
    if ranks.count > 1 and not (shares_stream or format):
        raise ValueError("--parallel prompts needs --prompts")
    runner = JobRunner(pipe, **settings)
    if runner.is_endless and (format or suffix != ".mp4"):
        raise ValueError("--frames must be a length here, such as 81 or 5s; only one .mp4 can be endless")
    runners = [runner, runner.exact] if compare else [runner]
    if shares_stream:
        for each in runners:
            each.options["group"] = group
    if isinstance(prompts, Tensor):
        for each in runners:
            each.embeds = prompts.to(pipe.model.device)
        prompts = pipe.prompts[:1] or ["embeddings"]  # with embeddings, the prompt only names the job
    jobs = runner.jobs(prompts, seed)
    if len(jobs) > 1 and not format:
        raise ValueError(f"a file holds one video, so give a folder and a format for {len(jobs)}; got {output}")
    runner.expect(jobs)
    if format:
        spec = _with_stored_shares(spec, output / ".journal")
    renderer = Renderer(runner, spec, compare, writes=ranks.rank == 0 or not shares_stream)

    entries = {"version": 1, "policy": str(spec)}
    description = {}
    if format or ranks.count > 1:  # a single video is never resumed, so skip the slow hash of the weights
        choices = {"policy": spec.without("keep").key, "budget": spec.options.get("keep"), "compare": compare}
        description = runner.description(seed=seed, **entries | choices, method=describe("", renderer.method))
        work = {"prompts": digest(repr(jobs)), "format": suffix, "parallel": shares_stream}
        ranks.check_same(description | work | {"a prompt file": bool(format)})
    if format:
        _tell_if_uncalibrated(spec, pipe)
        with runner.journal(output / ".journal", description, ranks) as journal:
            files = _unless_finished(jobs, suffix, journal, ranks)
            results = ranks.share(files, lambda file: renderer.render(*file), journal, "videos", shares_stream)
        figures = {"output": str(output), "videos": len(jobs), **_averages(results), "each": results}
    else:
        with ranks.claimed(output):
            figures = renderer.render(jobs[0], output)
        _tell_if_uncalibrated(spec, pipe)  # warn last, so that an error is the only line printed
    counted = {name: counts for name, counts in COUNTS_DECODING.items() if name in figures}
    entries |= runner.setting | {"versions": versions()}
    return Report(entries | {"ranks": ranks.count, **figures, "counts_decoding": counted}, _text)


def _with_stored_shares(spec: MethodSpec, journal: Path) -> MethodSpec:
    """Return the method spec to resume a folder with. Release 0.1.0 stored `--mean-steps` as `budget`, another plan."""
    if "mean_steps" not in spec.options:
        return spec
    falling = spec.without("mean_steps").updated(budget=spec.options["mean_steps"])
    return falling if begun_with(journal).get("policy") == falling.key else spec


def check_destination(output: Path, format: str | None, compare: bool) -> str:
    """Check the output path and format, and return the suffix of the files to write."""
    suffix = f".{format}" if format else output.suffix.lower()
    if not format:
        check_output(output)
    elif output.is_file() or output.suffix.lower() in FORMATS:
        raise ValueError(f"with --prompts the output is a folder, and --format chooses its files; got {output}")
    if suffix not in FORMATS:
        raise ValueError(f"the output must end in {', '.join(FORMATS)}; got {format or output}")
    if compare and suffix not in SUFFIXES:
        raise ValueError(f"--compare makes a video, .gif or .mp4; got {suffix}")
    check_video_output(suffix)
    return suffix


def _unless_finished(jobs: list[Job], suffix: str, journal: Journal, ranks: Ranks) -> dict[str, tuple[Job, Path]]:
    """Return each job and its file by journal key. The journal has that key only if the file is finished and exists."""
    folder = journal.folder.parent
    written = {key: folder / Path(entry["output"]).name for key, entry in journal.entries().items()}
    finished = {key: path.name for key, path in written.items() if path.exists()}
    everywhere = {key: name for known in ranks.gather(finished) for key, name in known.items()}
    # Version 1 let several runs share a folder.
    if not (journal.version == 1 and any(job.key in everywhere for job in jobs)):
        _check_same_prompts(everywhere, jobs, folder)
    for key in written.keys() - finished.keys():
        journal.path(key).unlink(missing_ok=True)
    ranks.gather(None)  # a barrier: ranks may share the journal, so all must finish cleaning it first

    files = {}
    for number, job in enumerate(jobs):
        key = job.key + suffix  # the first format that a video was written in uses the bare key
        if key not in everywhere and everywhere.get(job.key, suffix).endswith(suffix):
            key = job.key
        files[key] = job, folder / f"{number:05}-{file_stem(job.prompts[0], 60)}-{digest(job.key)[:6]}{suffix}"
    return files


def _check_same_prompts(finished: dict[str, str], jobs: list[Job], folder: Path) -> None:
    """Raise if a finished video's number now has another prompt or seed. A prompt file may only change at its end."""
    for key, name in sorted(finished.items(), key=lambda item: item[1]):
        number = int(name.partition("-")[0])
        if number < len(jobs) and not key.startswith(jobs[number].key):
            change = f"it was {key[:200]} and is now {jobs[number].key[:200]}"
            cure = "remove it, or choose another output"
            raise ValueError(f"{folder / name} has another prompt or seed ({change}); {cure}")


def _tell_if_uncalibrated(spec: MethodSpec, pipe: Pipeline) -> None:
    if spec.is_verifier and spec.is_open and not (pipe.preset.calibrated and spec.name in ("training-free", "learned")):
        cure = "use --mean-steps, or `specforce calibrate`"
        warnings.warn(f"the thresholds are not calibrated for {pipe.name}: {cure}", stacklevel=1)


def _averages(results: list[dict[str, Any]]) -> dict[str, float]:
    columns = {name: [result.get(name) for result in results] for name in AVERAGES}
    return {name: AVERAGES[name](values) for name, values in columns.items() if None not in values}


def _text(report: Report) -> str:
    what = f"{report['videos']} x {report['video_frames']} frames of {report['model']} on {report['device']}"
    steps = f"mean steps {report['mean_steps']:.2f}"
    if report.get("later_mean_steps") not in (None, report["mean_steps"]):
        steps += f", {report['later_mean_steps']:.2f} after the first chunk"
    if shares := report.get("depth_shares"):
        steps += f" (depth 1 to {len(shares)}: {', '.join(f'{share:.0%}' for share in shares)})"
    lines = [f"{what}; {kernels_text(report)}", steps]
    for name, counted in (("end_to_end_fps", "end to end, decoding counted"), ("fps", "decoding not counted")):
        if name in report:
            line = f"{counted}: {report[name]:.1f} FPS"
            if "each" in report and report["ranks"] > 1:
                line += " a rank"
            if dense := report.get(f"dense_{name}"):
                line += f" against {dense:.1f} with every step, in turns: speed-up {report[name] / dense:.2f}x"
            lines.append(line)
    return "\n".join([*lines, f"saved {report['output']}"])
