"""Camera paths from a few words."""

import random
import re

import numpy as np

from ..poses import rotation

# In OpenCV's axes: x is right and z forward. A move's direction, or the sign of a turn about y.
MOVES = {"forward": (0, 1), "backward": (0, -1), "left": (-1, 0), "right": (1, 0), "stop": (0, 0)}
TURNS = {"yaw-left": -1, "yaw-right": 1}
# The paper's ranges of distance and of degrees a frame. Their middles are the defaults.
SPEEDS = (0.2, 1.0)
DEGREES = (0.6, 2.0)
SEGMENT = 50
MAX_MOVES = 1_000_000
KEYS = re.compile(r"(none|[wasdijkl]+)-(\d{1,9})")
KEY_STRIDE = 0.05  # the original's distance a frame, and its degrees
KEY_DEGREES = 2
MAX_PITCH = 85


def poses_from_actions(actions: str) -> np.ndarray:
    """Camera-to-world poses [1 + frames, 4, 4] for text such as "forward 50, yaw-left 50 1.5".

    Each part is an action, its video frames, and optionally its speed: distance or degrees a frame. The
    original's keys, such as "w-6,none-2,il-4", are read too.
    """
    if all(keys := [KEYS.fullmatch(part) for part in re.split("[,\uff0c]", "".join(actions.lower().split()))]):
        return _poses_from_keys([(match[1], int(match[2])) for match in keys if match])
    steps: list[np.ndarray] = []
    for part in [part for part in re.split(r"[,;\n]", actions.lower()) if part.strip()] or [""]:
        match = re.fullmatch(r"\s*(?:strafe[-_ ])?([a-z][-_a-z ]*?)\s+(\d+)(?:\s+(\d+\.?\d*|\.\d+))?\s*", part)
        name = re.sub(r"[_ ]+", "-", match[1]) if match else ""
        if not match or name not in (*MOVES, *TURNS):
            known = ", ".join((*MOVES, *TURNS))
            raise ValueError(
                f"an action must be like 'forward 50' or 'yaw-left 50 1.5', from {known}; got {part.strip()!r}"
            )
        if len(steps) + int(match[2]) > MAX_MOVES:
            raise ValueError(f"actions must last at most {MAX_MOVES:,} frames; got more at {part.strip()!r}")
        speed = float(match[3] or sum(SPEEDS if name in MOVES else DEGREES) / 2)
        steps += [_motion(name, speed)] * int(match[2])
    poses = [np.eye(4)]
    for step in steps:
        poses.append(poses[-1] @ step)
    return np.stack(poses)


def _poses_from_keys(parts: list[tuple[str, int]]) -> np.ndarray:
    """w, a, s and d move along the ground. j and l turn about the vertical, and i and k look up and down."""
    if sum(frames for _, frames in parts) > MAX_MOVES:
        raise ValueError(f"actions must last at most {MAX_MOVES:,} frames")
    poses = [np.eye(4)]
    heading = np.eye(4)  # the pose without its pitch
    pitch = 0
    for keys, frames in parts:
        forward, right, turn, tilt = ((more in keys) - (less in keys) for more, less in ("ws", "da", "lj", "ik"))
        for _ in range(frames):
            pitch += KEY_DEGREES * tilt if abs(pitch + KEY_DEGREES * tilt) <= MAX_PITCH else 0
            heading = heading @ rotation(1, KEY_DEGREES * turn)
            heading[:3, 3] += KEY_STRIDE * heading[:3, :3] @ (right, 0, forward)
            poses.append(heading @ rotation(0, pitch))
    return np.stack(poses)


def _motion(name: str, speed: float) -> np.ndarray:
    """One frame's change of pose, [4, 4]."""
    if name in TURNS:
        return rotation(1, TURNS[name] * speed)
    motion = np.eye(4)
    motion[[0, 2], 3] = speed * np.array(MOVES[name])
    return motion


def random_actions(seed: int, moves: int = 252) -> str:
    """The paper's benchmark path: parts of 50 frames, the last taking the rest, and never one action twice running."""
    if moves > MAX_MOVES:
        raise ValueError(f"a camera path must last at most {MAX_MOVES:,} frames; got {moves:,}")
    rng = random.Random(seed)
    parts = []
    name = None
    whole = max(moves // SEGMENT, 1)
    for frames in [SEGMENT] * (whole - 1) + [moves - SEGMENT * (whole - 1)]:
        name = rng.choice([other for other in (*MOVES, *TURNS) if other != name])
        parts.append(f"{name} {frames} {rng.uniform(*(SPEEDS if name in MOVES else DEGREES)):.3f}")
    return ", ".join(parts)
