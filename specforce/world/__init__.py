"""The inputs of LingBot-World: an image and a camera path. See docs/world.md."""

from .actions import poses_from_actions, random_actions
from .camera import Camera
from .scene import Scene

__all__ = ["Camera", "Scene", "poses_from_actions", "random_actions"]
