"""Running the real sampler and decoder on meta tensors, to list a GPU's operator calls without a GPU or weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ...engine import Request, free_workspaces
from ...engine.generator import traits_of
from ...engine.graphs import without_replay
from ...engine.kernels import Kernels
from ...models.family import Decoder
from ...ops.attention.builtin import HOPPER, TRITON
from ...sampling.generate import start_stream
from ...utils.codec_output import ChunkDecoding, DecodedSoFar
from ..runs import Run
from .known_values import KnownValues
from .tracing import Call, tracing

META = torch.device("meta")
PRICED_ATTENTION = ("auto", "cudnn", "hopper", "triton", "int8")  # the first three are taken to be equally fast
Trace = Callable[[Callable[[], Any]], tuple[Any, list[Call]]]


def generator_calls(run: Run) -> list[list[Call]]:
    """Return the calls of each chunk of a run on a meta model. The first also encodes the prompt.

    The run gets the depths that its tokens took.
    """
    if not run.method.has_fixed_passes:
        cure = "give a step plan, such as --mean-steps 2"
        raise ValueError(f"an estimate needs a fixed cost, and that of {run.name} depends on the weights: {cure}")
    with _dry() as trace:
        chunks = start_stream(run.model, _as_on_a_gpu(run), run.method)
        traced = [trace(lambda: next(chunks)) for _ in range(run.frames // run.window.chunk)]
        chunks.close()
        run.depths = torch.cat([chunk.depths.cpu() for chunk, _ in traced], 1)
    free_workspaces(run.model)
    return [calls for _, calls in traced]


def decoder_calls(run: Run, decoder: Decoder) -> tuple[list[Call], list[Call]]:
    """Return the calls that decode a video's first chunk, and those that decode any later one."""
    latents = torch.empty((run.batch, run.model.config.out_dim, run.window.chunk, *run.size), device=META)
    with _dry() as trace:
        after_first, first = trace(lambda: ChunkDecoding(DecodedSoFar(), decoder, latents).progress())
        _, later = trace(lambda: ChunkDecoding(after_first, decoder, latents).progress())
    return first, later


@contextmanager
def _dry() -> Iterator[Trace]:
    """Yield a function that makes a call, and returns its result and the operator calls on the device."""
    values = KnownValues()

    def trace(function: Callable[[], Any]) -> tuple[Any, list[Call]]:
        with tracing(META, values.value) as calls:
            result = function()
        return result, list(calls.values())

    with without_replay(), values:
        yield trace


def _as_on_a_gpu(run: Run) -> Request:
    """Return the run's request, with the padded rows and the device-side lengths that CUDA graphs bring."""
    attention = run.engine.get("attention", "auto")
    if attention not in PRICED_ATTENTION:
        raise ValueError(f"an estimate takes --attention {', '.join(PRICED_ATTENTION)}; got {attention}")
    steps = 1 if traits_of(run.model).euler else run.pipe.schedule.steps
    noise = torch.empty((steps, run.batch, run.model.config.out_dim, run.frames, *run.size), device=META)
    request = run.on(attention="int8" if attention == "int8" else "auto", noise=noise).request()

    chosen = request.layout.kernels.attention
    if attention != "int8":
        chosen = (TRITON if attention == "triton" else HOPPER)._replace(tiles=None)  # tiles need Triton's driver
    kernels = Kernels("triton", chosen, (), TRITON, run.model.dtype, "triton")
    return replace(request, layout=replace(request.layout, kernels=kernels, graphs=True))
