"""Which backend runs a call, and why another cannot."""

import importlib
from functools import cache
from typing import Any

import torch

BACKENDS = ("auto", "triton", "torch")


def pick_backend(backend: str, device: torch.device, extra: tuple[str, ...] = ()) -> str:
    """Resolve "auto" to "triton" or "torch". A backend that was named comes back, or raises if it cannot run."""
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
    """`specforce.triton_kernels`, imported at first use: the torch backend works where Triton does not install."""
    return importlib.import_module("specforce.triton_kernels")


@cache
def triton_problem(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on `device`, with the cure; None if they can."""
    try:
        interpreted = kernels().INTERPRETED
    except ImportError as error:
        return f"Triton does not import ({error}); on Linux, pip install 'triton>=3.6'"
    if interpreted or device.type == "meta":
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}; use a CUDA device, or set TRITON_INTERPRET=1 before starting Python"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is not an NVIDIA card of sm_80 or later; use backend='torch'"
    return None


@cache
def load_extension() -> Any:
    """The CUDA extension; or, if it does not load, a string with the cause and the cure."""
    cure = "install specforce again with CUDA's nvcc on PATH (pip install --force-reinstall --no-deps --no-cache-dir)"
    try:
        return importlib.import_module("specforce._cuda")
    except ModuleNotFoundError:
        return f"the CUDA extension was not built; {cure}"
    except ImportError as error:
        return f"the CUDA extension does not load ({error}); {cure}"


@cache
def extension_problem(device: torch.device) -> str | None:
    """Why the CUDA extension cannot run on `device`, with the cure; None if it can."""
    extension = load_extension()
    if isinstance(extension, str):
        return extension
    if device.type != "cuda":
        return f"the CUDA extension is built, but the tensors are on {device}; use a CUDA device"
    with torch.cuda.device(device):
        error = extension.probe()
    return f"the CUDA extension cannot run on {device} ({error}); build it with this driver's CUDA" if error else None
