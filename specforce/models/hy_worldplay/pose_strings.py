"""HY-WorldPlay's pose strings, such as "w-3, right-8, d-4"."""

import random
import re

import numpy as np

from ..poses import rotation

STRIDE = 0.08
DEGREES = 3
# In OpenCV's axes: x is right, y down and z forward. Each name's axis, and its sign along or about that.
MOVES = {"w": (2, 1), "s": (2, -1), "d": (0, 1), "a": (0, -1)}
TURNS = {"right": (1, 1), "left": (1, -1), "up": (0, 1), "down": (0, -1)}
MAX_POSES = 4096
RANDOM_PART = 8  # moves


def poses_from_string(text: str) -> np.ndarray:
    """Camera-to-world poses [1 + moves, 4, 4], one a latent frame. The first is the identity."""
    poses = [np.eye(4)]
    for part in [part.strip() for part in text.split(",") if part.strip()] or [""]:
        match = re.fullmatch(r"([a-z]+)\s*-\s*([0-9]{1,9})(\.[0-9]*)?", part.lower())  # a fraction is rounded down
        if not match or match[1] not in (*MOVES, *TURNS):
            known = ", ".join((*MOVES, *TURNS))
            raise ValueError(f"a part of a pose string must be like 'w-3' or 'right-8', from {known}; got {part!r}")
        if len(poses) + int(match[2]) > MAX_POSES:
            raise ValueError(f"a pose string must have under {MAX_POSES:,} moves; got more at {part!r}")
        motion = _motion(match[1])
        for _ in range(int(match[2])):
            poses.append(poses[-1] @ motion)
    return np.stack(poses)


def _motion(name: str) -> np.ndarray:
    axis, sign = (MOVES | TURNS)[name]
    if name in TURNS:
        return rotation(axis, sign * DEGREES)
    motion = np.eye(4)
    motion[axis, 3] = sign * STRIDE
    return motion


def random_pose_string(seed: int, moves: int) -> str:
    """Parts of 8 moves, and never one name twice running."""
    rng = random.Random(seed)
    parts = []
    name = None
    for done in range(0, min(moves, MAX_POSES), RANDOM_PART):
        name = rng.choice([other for other in (*MOVES, *TURNS) if other != name])
        parts.append(f"{name}-{min(RANDOM_PART, moves - done)}")
    return ", ".join(parts)
