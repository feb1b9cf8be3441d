"""Listing the operator calls that launch work, with the stage of the pipeline that makes each."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...engine.graphs import without_replay
from ...utils.ranges import watching_ranges
from .dispatch import named_arguments, new_tensors, tensors_in, touches_no_values
from .work import Work, work_of

GENERATOR = "generator"
STAGES = (GENERATOR, "verifier", "decoder")  # the last two are named ranges, and the generator is all the rest
LABEL = "traced call "  # and a number: the name of a call's range in torch's profiler


class Call(NamedTuple):
    stage: str
    step: str | None  # the named range of its denoising step, such as "step 2"
    work: Work


class Tracer(TorchDispatchMode):
    """Records the outermost operators. Views and allocations launch nothing, and are left out."""

    def __init__(self, device: torch.device, readable: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.calls: dict[str, Call] = {}  # by label, in order
        self._device = device
        self._readable = readable
        self._ranges: list[str] = []  # those that are open, the outermost first
        self._numbers = itertools.count()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        label = f"{LABEL}{next(self._numbers)}"
        with torch.profiler.record_function(label) if torch.autograd._profiler_enabled() else nullcontext():
            result = operator(*args, **kwargs)
        is_on_device = any(tensor.device.type == self._device.type for tensor in tensors_in([args, result]))
        if is_on_device and _launches_work(operator, args, result):
            arguments = named_arguments(operator, args, kwargs)
            stage = next((name for name in self._ranges if name in STAGES), GENERATOR)
            step = next((name for name in self._ranges if name.startswith("step")), None)
            self.calls[label] = Call(stage, step, work_of(operator, arguments, result, self._readable))
        return result

    @contextmanager
    def in_range(self, name: str) -> Iterator[None]:
        self._ranges.append(name)
        try:
            yield
        finally:
            self._ranges.pop()


@contextmanager
def tracing(
    device: torch.device, readable: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> Iterator[dict[str, Call]]:
    """Yield the calls on `device` so far, by label. CUDA graphs run eagerly, as a replay calls no operator.

    readable:  returns a tensor of lengths or ranges in a form whose values can be read
    """
    tracer = Tracer(device, readable)
    with without_replay(), watching_ranges(tracer.in_range), tracer:
        yield tracer.calls


def _launches_work(operator: Any, args: Any, result: Any) -> bool:
    if touches_no_values(operator):
        return False
    inputs = tensors_in(args)
    if operator._schema.is_mutable:
        return bool(inputs) and inputs[0].numel() > 0
    return any(tensor.numel() for tensor in new_tensors(result, inputs))
