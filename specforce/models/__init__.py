"""What the engine asks of a model, the models that meet it, and their checkpoints."""

from .base import Generator, PassOps
from .loading.checkpoint import load_model
from .traits import Traits

__all__ = ["Generator", "PassOps", "Traits", "load_model"]
