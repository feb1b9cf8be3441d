"""The inputs of the world models: an image and a camera path. See docs/world-models.md."""

from .models.hy_worldplay.scene import PosedScene, PosePath, join_prompt
from .models.lingbot.camera import Camera, poses_from_actions, random_actions
from .models.lingbot.family import Scene

__all__ = ["Camera", "PosePath", "PosedScene", "Scene", "join_prompt", "poses_from_actions", "random_actions"]
