"""Registration of `torch.ops.specforce.*`, through `Library`, whose calls cost a quarter of `custom_op`'s."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .backends import kernels, pick_backend

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

LIBRARY = torch.library.Library("specforce", "DEF")
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}  # what each operator runs; meta tensors reach only its fake


class _NoBackward(torch.autograd.Function):
    """Marks a result, so that a backward pass through it raises and does not silently lose the gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.op_name = name
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(f"specforce.ops.{ctx.op_name} is for inference and has no backward pass")


def like_first(first: Tensor, *_: Any) -> Tensor:
    """The fake of an operator that returns a dense tensor like its first argument."""
    return first.new_empty(first.shape)


def _needing_gradients(args: Sequence[Any]) -> list[Tensor]:
    flat = [x for argument in args for x in (argument if isinstance(argument, list) else [argument])]
    return [x for x in flat if getattr(x, "requires_grad", False)]


def register(
    fake: Callable[..., Any] = lambda *_: None, mutates: tuple[str, ...] = (), kernel: str | None = None
) -> Callable[[Implementation], Implementation]:
    """Register `_name` or `name_torch` as `torch.ops.specforce.name`. It returns none of its arguments.

    Its first argument is a tensor or a list of them. With a `kernel`, the operator takes `backend` last, which chooses
    between that launcher of `triton_kernels` and the function, its definition.
    """

    def decorate(definition: Implementation) -> Implementation:
        name = definition.__name__.removeprefix("_").removesuffix("_torch")
        schema = torch.library.infer_schema(definition, mutates_args=mutates)
        LIBRARY.define(name + (schema.replace(") -> ", ", str backend) -> ") if kernel else schema))
        operator = getattr(torch.ops.specforce, name).default
        written = [i for i, argument in enumerate(inspect.signature(definition).parameters) if argument in mutates]

        def run(*args: Any) -> Any:
            device = (args[0][0] if isinstance(args[0], list) else args[0]).device
            if device.type == "cuda" and device.index != torch.cuda.current_device():
                with torch.cuda.device(device):
                    return run(*args)
            if kernel is None:
                return definition(*args)
            *args, backend = args  # type: ignore[assignment]
            return (getattr(kernels(), kernel) if pick_backend(backend, device) == "triton" else definition)(*args)

        def without_backward(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                result = operator(*args)
            if torch.is_grad_enabled() and (sources := _needing_gradients(args)):
                for x in (*(result if isinstance(result, tuple) else [result]), *(args[i] for i in written)):
                    if x is not None and x.is_floating_point():
                        _NoBackward.apply(x, name, *sources)
            return result

        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        LIBRARY.impl(name, without_backward, "Autograd")
        torch.library.register_fake(operator, fake, lib=LIBRARY)
        IMPLEMENTATIONS[name] = run
        return definition

    return decorate
