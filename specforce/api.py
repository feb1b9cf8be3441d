"""The public names of the top-level package `specforce`."""

from . import context, methods, ops, verifiers, world
from .engine import Schedule, Window, free_workspaces
from .integrations.accelerate import accelerate, restore
from .models import load_model
from .pipeline import Pipeline
from .pipeline.streams import Engine
from .sampling.generate import Result, Stream, generate, stream
from .sampling.open_video import open_video
from .sampling.refresh import KVRefresh
from .sampling.rollout import Chunk
from .sampling.warmup import warm_up

__all__ = [
    "Chunk", "Engine", "KVRefresh", "Pipeline", "Result", "Schedule", "Stream", "Window", "accelerate", "context",
    "free_workspaces", "generate", "load_model", "methods", "open_video", "ops", "restore", "stream", "verifiers",
    "warm_up", "world",
]  # fmt: skip
