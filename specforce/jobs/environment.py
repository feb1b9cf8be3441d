"""The machine, library versions and precision that every report records."""

import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..engine.kernels import resolve_kernels
from ..models.precision import precision_of
from ..ops.backends import kernels
from ..ops.tuning import driver_version, kernel_source_hash


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def backend_name(backend: str) -> str:
    """Return the backend's name, marked if Triton runs in its interpreter, where timings mean nothing."""
    return "triton (interpreter)" if backend == "triton" and kernels().INTERPRETED else backend


def versions() -> dict[str, Any]:
    """Return what every report records: the libraries' versions, the driver's, and a hash of the kernels' source."""
    try:
        triton = metadata.version("triton")
    except metadata.PackageNotFoundError:
        triton = None
    ours = {"specforce": __version__, "python": platform.python_version()}
    libraries = {"torch": str(torch.__version__), "triton": triton, "cuda": torch.version.cuda}
    return ours | libraries | {"driver": driver_version(), "kernels": kernel_source_hash(with_cuda=True)}


def running_on(model: Any, backend: str, attention: str) -> dict[str, str]:
    """Return a report's entries for the device, dtype, precision, backend and attention kernel."""
    try:
        kernels = resolve_kernels(model, backend, attention)
    except RuntimeError as error:  # for a command, a kernel that cannot run here is a mistake in the arguments
        raise ValueError(error) from None
    return {
        "device": device_name(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "precision": precision_of(model),
        "backend": backend_name(kernels.backend),
        "attention": attention,
    }


def kernels_text(report: Mapping[str, Any]) -> str:
    """Return a line that names a report's dtype and backend, and its attention kernel and context policies if any."""
    linears = " with FP8 linear layers" if report["precision"] == "fp8" else ""
    attention = "" if report["attention"] == "auto" else f", attention {report['attention']}"
    context = "".join(f", context {name}" for name in report.get("context", ()))
    return f"{report['dtype']}{linears}, backend {report['backend']}{attention}{context}"
