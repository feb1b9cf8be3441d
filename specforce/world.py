"""The inputs of the world models: an image and a camera path. See docs/world.md and docs/worldplay.md."""

from .models.hy_worldplay.pose_path import PosePath
from .models.hy_worldplay.scene import PosedScene, join_prompt
from .models.lingbot.actions import poses_from_actions, random_actions
from .models.lingbot.camera import Camera
from .models.lingbot.scene import Scene

__all__ = ["Camera", "PosePath", "PosedScene", "Scene", "join_prompt", "poses_from_actions", "random_actions"]
