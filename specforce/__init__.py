"""Speculative Forcing: kernels, and a minimal loop, that turn saved denoising steps into throughput."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import methods as methods
    from . import ops as ops
    from . import verifiers as verifiers
    from . import world as world
    from .custom_sampler import open_video as open_video
    from .engine.config import Schedule as Schedule
    from .engine.config import Window as Window
    from .engine.workspace import free_workspaces as free_workspaces
    from .generation import Result as Result
    from .generation import Stream as Stream
    from .generation import generate as generate
    from .generation import stream as stream
    from .integrations.accelerate import accelerate as accelerate
    from .models import load_model as load_model
    from .pipeline import Pipeline as Pipeline
    from .refresh import KVRefresh as KVRefresh
    from .rollout import Chunk as Chunk
    from .serving import Engine as Engine
    from .warmup import warm_up as warm_up

__version__ = "0.1.0"

# Each name loads at its first use, so that `specforce.ops` brings nothing else with it.
_HOMES = {
    "Chunk": "rollout",
    "Engine": "serving",
    "KVRefresh": "refresh",
    "Pipeline": "pipeline",
    "Result": "generation",
    "Schedule": "engine.config",
    "Stream": "generation",
    "Window": "engine.config",
    "accelerate": "integrations.accelerate",
    "free_workspaces": "engine.workspace",
    "generate": "generation",
    "load_model": "models",
    "open_video": "custom_sampler",
    "stream": "generation",
    "warm_up": "warmup",
}
_PACKAGES = ("bench", "integrations", "methods", "models", "ops", "pipeline", "specdec", "verifiers", "world")
__all__ = [*_HOMES, "methods", "ops", "verifiers", "world"]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
