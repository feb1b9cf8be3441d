"""The models, one folder per family, with their checkpoint loaders and the interface that the engine needs."""

from ..engine import Generator, PassOps, Traits
from .families import add_family, family_of
from .family import Family, Preset
from .loading.checkpoint import load_model

__all__ = ["Family", "Generator", "PassOps", "Preset", "Traits", "add_family", "family_of", "load_model"]
