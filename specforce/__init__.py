"""Speculative Forcing: kernels, and a minimal loop, that turn saved denoising steps into throughput."""

from . import methods, ops, verifiers, world
from .generation import Result, Stream, generate, stream
from .models import load_model
from .pipeline import Pipeline
from .rollout import Chunk
from .schedule import Schedule
from .stepping import open_video
from .warming import warm_up
from .window import Window
from .workspace import free_workspaces

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "Pipeline",
    "Result",
    "Schedule",
    "Stream",
    "Window",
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
