"""Speculative Forcing: kernels, and a minimal loop, that turn saved denoising steps into throughput."""

from . import ops, verifiers
from .generation import Result, generate, stream
from .models import load_model
from .rollout import Chunk
from .schedule import Schedule
from .warming import warm_up
from .window import Window
from .workspace import free_workspaces

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "Result",
    "Schedule",
    "Window",
    "free_workspaces",
    "generate",
    "load_model",
    "ops",
    "stream",
    "verifiers",
    "warm_up",
]
