"""Speculative Forcing: kernels, and a minimal loop, that turn saved denoising steps into throughput."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import *  # noqa: F403

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """Load each public name at its first use, so that importing `specforce.ops` brings nothing else with it."""
    is_public = name == "__all__" or not name.startswith("_")
    if is_public and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    if is_public:
        api = importlib.import_module(f"{__name__}.api")
        if hasattr(api, name):
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
