"""The names of `specforce` itself."""

from . import context, methods, ops, verifiers, world
from .custom_sampler import open_video
from .engine import Schedule, Window, free_workspaces
from .generation import Result, Stream, generate, stream
from .integrations.accelerate import accelerate, restore
from .models import load_model
from .pipeline import Pipeline
from .refresh import KVRefresh
from .rollout import Chunk
from .serving import Engine
from .warmup import warm_up

__all__ = [
    "Chunk", "Engine", "KVRefresh", "Pipeline", "Result", "Schedule", "Stream", "Window", "accelerate", "context",
    "free_workspaces", "generate", "load_model", "methods", "open_video", "ops", "restore", "stream", "verifiers",
    "warm_up", "world",
]  # fmt: skip
