"""The choice of a backend for a call, and the registration of `torch.ops.specforce.*`.

Operators are registered through `torch.library.Library`, whose calls cost a quarter of `custom_op`'s.
"""

import importlib
import inspect
import os
import shutil
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

BACKENDS = ("auto", "triton", "torch")
Implementation = TypeVar("Implementation", bound=Callable[..., Any])

LIBRARY = torch.library.Library("specforce", "DEF")
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}  # what each operator runs; meta tensors reach only its fake


def pick_backend(backend: str, device: torch.device, extra: tuple[str, ...] = ()) -> str:
    """Resolve "auto" to "triton" or "torch". Return any other backend unchanged, or raise if it cannot run."""
    if backend == "auto":
        return "triton" if has_kernels(device) else "torch"
    if backend not in BACKENDS + extra:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS + extra)}; got {backend!r}")
    if backend == "triton" and (problem := triton_problem(device)):
        raise RuntimeError(f"backend='triton' cannot run: {problem}")
    return backend


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and triton_problem(device) is None


@cache
def kernels() -> Any:
    """Import and return `specforce.triton_kernels`. The import is lazy, so the torch backend works without Triton."""
    return importlib.import_module("specforce.triton_kernels")


@cache
def triton_problem(device: torch.device) -> str | None:
    """Return why the Triton kernels cannot run on `device`, with the cure; None if they can."""
    try:
        interpreted = kernels().INTERPRETED
    except ImportError as error:
        return f"Triton does not import ({error}); on Linux, pip install 'triton>=3.5'"
    if interpreted or device.type == "meta":
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}; use a CUDA device, or set TRITON_INTERPRET=1 before starting Python"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is not an NVIDIA GPU of sm_80 or later; use backend='torch'"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        problem = "Triton needs a C compiler, and none was found; install gcc or clang, or set CC"
        warnings.warn(f"the slow PyTorch backend will run: {problem}", stacklevel=1)
        return problem
    return None


def compiled_problem(device: torch.device, needs: str) -> str | None:
    """Return why a kernel that must be compiled, not interpreted, cannot run on `device`; None if it can.

    needs:  the hardware that the kernel is for, as the message should name it
    """
    if device.type not in ("cuda", "meta"):
        return f"it needs {needs}, and Triton's interpreter cannot run it; the tensors are on {device}"
    if problem := triton_problem(device):
        return problem
    return "Triton's interpreter cannot run it; unset TRITON_INTERPRET" if kernels().INTERPRETED else None


def arch_of(device: torch.device) -> int:
    """Return the GPU's architecture, such as 89 for sm_89. The meta device has the one that Triton compiles for."""
    if device.type != "cuda":
        return kernels().target.current().arch
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def load_extension() -> Any:
    """Return the CUDA extension; or, if it does not load, a string with the cause and the cure."""
    cure = "install specforce again with CUDA's nvcc on PATH (pip install --force-reinstall --no-deps --no-cache-dir)"
    try:
        return importlib.import_module("specforce._cuda")
    except ModuleNotFoundError:
        return f"the CUDA extension was not built; {cure}"
    except ImportError as error:
        return f"the CUDA extension does not load ({error}); {cure}"


@cache
def extension_problem(device: torch.device) -> str | None:
    """Return why the CUDA extension cannot run on `device`, with the cure; None if it can."""
    extension = load_extension()
    if isinstance(extension, str):
        return extension
    if device.type != "cuda":
        return f"the CUDA extension is built, but the tensors are on {device}; use a CUDA device"
    with torch.cuda.device(device):
        error = extension.probe()
    return f"the CUDA extension cannot run on {device} ({error}); build it with this driver's CUDA" if error else None


class NoBackward(torch.autograd.Function):
    """Marks a result, so that a backward pass through it raises and does not silently lose the gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, subject: str, *sources: Tensor) -> Tensor:
        ctx.subject = subject
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(f"{ctx.subject} is for inference and has no backward pass")


def like_first(first: Tensor, *_: Any) -> Tensor:
    """Return an empty contiguous tensor like the first argument. Many operators use this as their fake."""
    return first.new_empty(first.shape)


def register(
    fake: Callable[..., Any] = lambda *_: None, mutates: tuple[str, ...] = (), kernel: str | None = None
) -> Callable[[Implementation], Implementation]:
    """Return a decorator that registers a function `_name` or `name_torch` as `torch.ops.specforce.name`.

    The function's first argument must be a tensor or a list of them, and it must return none of its arguments. With a
    `kernel`, the operator takes `backend` last, which chooses between that launcher of `triton_kernels` and the
    function, which is its reference implementation.
    """

    def decorate(function: Implementation) -> Implementation:
        name = function.__name__.removeprefix("_").removesuffix("_torch")
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        LIBRARY.define(name + (schema.replace(") -> ", ", str backend) -> ") if kernel else schema))
        operator = getattr(torch.ops.specforce, name).default
        written = [i for i, argument in enumerate(inspect.signature(function).parameters) if argument in mutates]

        def run(*args: Any) -> Any:
            device = (args[0][0] if isinstance(args[0], list) else args[0]).device
            if device.type == "cuda" and device.index != torch.cuda.current_device():
                with torch.cuda.device(device):
                    return run(*args)
            if kernel is None:
                return function(*args)
            *args, backend = args  # type: ignore[assignment]
            return (getattr(kernels(), kernel) if pick_backend(backend, device) == "triton" else function)(*args)

        def without_backward(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                result = operator(*args)
            inputs = tree_leaves(args) if torch.is_grad_enabled() else ()
            if sources := [x for x in inputs if getattr(x, "requires_grad", False)]:
                for x in tree_leaves((result, [args[i] for i in written])):
                    if x is not None and x.is_floating_point():
                        NoBackward.apply(x, f"specforce.ops.{name}", *sources)
            return result

        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        LIBRARY.impl(name, without_backward, "Autograd")
        torch.library.register_fake(operator, fake, lib=LIBRARY)
        IMPLEMENTATIONS[name] = run
        return function

    return decorate
