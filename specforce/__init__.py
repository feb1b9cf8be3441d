"""Speculative Forcing: kernels, and a minimal loop, that turn saved denoising steps into throughput."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import methods, ops, verifiers, world
    from .custom_sampler import open_video
    from .engine.schedule import Schedule
    from .engine.window import Window
    from .engine.workspace import free_workspaces
    from .generation import Result, Stream, generate, stream
    from .integrations.accelerate import accelerate
    from .models import load_model
    from .pipeline import Pipeline
    from .refresh.kv_refresh import KVRefresh
    from .rollout import Chunk
    from .serving import Engine
    from .warmup import warm_up

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "Engine",
    "KVRefresh",
    "Pipeline",
    "Result",
    "Schedule",
    "Stream",
    "Window",
    "accelerate",
    "free_workspaces",
    "generate",
    "load_model",
    "methods",
    "open_video",
    "ops",
    "stream",
    "verifiers",
    "warm_up",
    "world",
]

# Each name loads at its first use, so that `specforce.ops` brings nothing else with it.
_HOMES = {
    "Chunk": "rollout",
    "Engine": "serving",
    "KVRefresh": "refresh.kv_refresh",
    "Pipeline": "pipeline",
    "Result": "generation",
    "Schedule": "engine.schedule",
    "Stream": "generation",
    "Window": "engine.window",
    "accelerate": "integrations.accelerate",
    "free_workspaces": "engine.workspace",
    "generate": "generation",
    "load_model": "models",
    "open_video": "custom_sampler",
    "stream": "generation",
    "warm_up": "warmup",
}
_PACKAGES = ("bench", "integrations", "methods", "models", "ops", "pipeline", "specdec", "verifiers", "world")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
