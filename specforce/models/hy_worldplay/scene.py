"""HY-WorldPlay's inputs: a camera path with its matrices and actions, an image, and its prompt."""

import math
import os
import random
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Conditioning
from ...ops.checks import FLOATS, check_dtype, check_same, check_shape, check_type
from ...utils.files import read_json
from ..poses import checked_poses, read_array, rotation
from .config import CHUNK

INTRINSICS = ((32000 / 33, 0, 960), (0, 32000 / 33, 540), (0, 0, 1))  # the intrinsics that go with a pose string
LEAST_MOVE = 1e-4
LEAST_TURN = math.radians(0.05)
# The labels of a move by its signs (forward, right), and of a turn by its signs (right, up).
LABELS = {(0, 0): 0, (1, 0): 1, (-1, 0): 2, (0, 1): 3, (0, -1): 4, (1, 1): 5, (1, -1): 6, (-1, 1): 7, (-1, -1): 8}


class PosePath:
    """A camera path with a pose for each latent frame. The result depends on its origin and its unit.

    poses:       a pose string such as "w-3, right-8, d-4", a .json pose file, or camera to world as [F, 4, 4]
    intrinsics:  for an array of poses, K in pixels: [3, 3] or [F, 3, 3]. By default it is that of a pose string
    """

    def __init__(self, poses: Any, intrinsics: Any = None) -> None:
        if isinstance(poses, str | os.PathLike) and intrinsics is not None:
            raise ValueError("a pose string and a pose file have their own intrinsics; got others too")
        if isinstance(poses, os.PathLike) or (isinstance(poses, str) and poses.lower().endswith(".json")):
            poses, intrinsics = _read_pose_file(Path(poses).expanduser())
        elif isinstance(poses, str):
            poses = poses_from_string(poses)
        poses = checked_poses(read_array("poses", poses))
        self.frames = _check_length(len(poses))
        self.views = torch.from_numpy(np.linalg.inv(poses))  # world to camera, float64 [F, 4, 4]
        self.focal_lengths = _focal_lengths(INTRINSICS if intrinsics is None else intrinsics, self.frames)
        self.actions = [0, *map(_action, np.linalg.solve(poses[:-1], poses[1:]))]

    def matrices(self, first: int, end: int) -> Tensor:
        """Return float32 [F, 2, 4, 4]: each frame's `P = diag(fx, fy, 1, 1) V`, and its inverse."""
        views = self.views[first:end]
        scales = F.pad(self.focal_lengths[first:end], (0, 2), value=1)
        return torch.stack([scales[:, :, None] * views, rigid_inverse(views) / scales[:, None]], 1).float()

    def described(self) -> dict[str, Any]:
        """Return the values that identify this path, for checking that ranks have the same one."""
        return {"views": self.views.float(), "focal_lengths": self.focal_lengths.float()}


def rigid_inverse(transforms: Tensor) -> Tensor:
    """Invert rigid transforms [F, 4, 4]: rotations with translations."""
    inverse = transforms.clone()
    inverse[:, :3, :3] = transforms[:, :3, :3].mT
    inverse[:, :3, 3:] = -transforms[:, :3, :3].mT @ transforms[:, :3, 3:]
    return inverse


def _check_length(frames: int) -> int:
    if frames > MAX_POSES:
        raise ValueError(f"a camera path must have at most {MAX_POSES:,} poses; got {frames:,}")
    if frames % CHUNK or not frames:
        above = frames - frames % CHUNK + CHUNK
        moves = " or ".join(str(poses - 1) for poses in (above - CHUNK, above) if poses)
        rule = (
            f"a camera path must be whole chunks of {CHUNK} poses, so its moves must add up to a count such as {moves}"
        )
        raise ValueError(f"{rule}; got {frames} poses, which is {max(frames - 1, 0)} moves")
    return frames


def _read_pose_file(file: Path) -> tuple[np.ndarray, np.ndarray]:
    poses: list[np.ndarray] = []
    intrinsics: list[np.ndarray] = []
    entries = list(read_json(file).items())
    names = [name for name, _ in entries]
    if all(name.isdecimal() and len(name) < 10 for name in names):
        entries.sort(key=lambda item: int(item[0]))
        is_rising = names == [name for name, _ in entries]
        is_sorted_as_text = names == sorted(names)  # as some JSON tools write them, with 10 before 2
        if not (is_rising or is_sorted_as_text):  # the original reads in the file's order, so the path is ambiguous
            raise ValueError(f"the numbered entries of {file} must be in rising order; it begins with {names[:3]}")
    if len(entries) % CHUNK == 1 and entries[1:]:  # as in the original's own file, whose last pose is not used
        entries.pop()
    for name, entry in entries:
        for key, side, arrays in (("extrinsic", 4, poses), ("K", 3, intrinsics)):
            what = f"{key} of entry {name!r} in {file}"
            if not isinstance(entry, dict) or not isinstance(entry.get(key), list):
                raise ValueError(f"each entry of a pose file must have the matrices extrinsic and K; missing: {what}")
            arrays.append(read_array(what, entry[key]))
            if arrays[-1].shape != (side, side):
                raise ValueError(f"{what} must be {side}x{side}; got {list(arrays[-1].shape)}")
    return np.reshape(poses, (-1, 4, 4)), np.reshape(intrinsics, (-1, 3, 3))


def _focal_lengths(intrinsics: Any, frames: int) -> Tensor:
    """Return focal lengths [F, 2], in widths and heights of the image, whose centre is the principal point."""
    matrices = torch.from_numpy(read_array("intrinsics", intrinsics))
    if matrices.shape not in ((3, 3), (frames, 3, 3)):
        raise ValueError(f"intrinsics must be [3, 3] or [{frames}, 3, 3]; got {list(matrices.shape)}")
    matrices = matrices.expand(frames, 3, 3)
    focal = matrices.diagonal(dim1=1, dim2=2)[:, :2]
    centre = matrices[:, :2, 2]
    if (bad := (torch.minimum(focal, centre) <= 0).any(1)).any():
        raise ValueError(f"each K must have positive focal lengths and centre; K {bad.int().argmax()} has not")
    return focal / (2 * centre)


def _action(motion: np.ndarray) -> int:
    """Return the action label, 9 * move + turn, for a pose relative to the previous one."""
    distance = np.linalg.norm(motion[:3, 3])
    right, _, forward = motion[:3, 3] / distance if distance > LEAST_MOVE else np.zeros(3)
    yaw = -math.asin(np.clip(motion[2, 0], -1, 1))
    pitch = math.atan2(motion[2, 1], motion[2, 2])
    move = LABELS[_sign(forward, 0.5), _sign(right, 0.5)]
    turn = LABELS[_sign(yaw, LEAST_TURN), _sign(pitch, LEAST_TURN)]
    return len(LABELS) * move + turn


def _sign(value: float, least: float) -> int:
    return int(value > least) - int(value < -least)


STRIDE = 0.08
DEGREES = 3
# In OpenCV's axes: x is right, y down and z forward. Each name's axis, and its sign along or about that.
MOVES = {"w": (2, 1), "s": (2, -1), "d": (0, 1), "a": (0, -1)}
TURNS = {"right": (1, 1), "left": (1, -1), "up": (0, 1), "down": (0, -1)}
MAX_POSES = 4096
RANDOM_PART = 8  # moves


def poses_from_string(text: str) -> np.ndarray:
    """Return camera-to-world poses [1 + moves, 4, 4], one per latent frame. The first is the identity."""
    poses = [np.eye(4)]
    for part in [part.strip() for part in text.split(",") if part.strip()] or [""]:
        match = re.fullmatch(r"([a-z]+)\s*-\s*([0-9]{1,9})(\.[0-9]*)?", part.lower())  # a fraction is rounded down
        if not match or match[1] not in (*MOVES, *TURNS):
            known = ", ".join((*MOVES, *TURNS))
            raise ValueError(f"a part of a pose string must be like 'w-3' or 'right-8', from {known}; got {part!r}")
        if len(poses) + int(match[2]) > MAX_POSES:
            raise ValueError(f"a pose string must have under {MAX_POSES:,} moves; got more at {part!r}")
        motion = _move(match[1])
        for _ in range(int(match[2])):
            poses.append(poses[-1] @ motion)
    return np.stack(poses)


def _move(name: str) -> np.ndarray:
    axis, sign = (MOVES | TURNS)[name]
    if name in TURNS:
        return rotation(axis, sign * DEGREES)
    motion = np.eye(4)
    motion[axis, 3] = sign * STRIDE
    return motion


def random_pose_string(seed: int, moves: int) -> str:
    """Return a seeded pose string in parts of 8 moves, with no move twice in a row."""
    rng = random.Random(seed)
    parts = []
    name = None
    for done in range(0, min(moves, MAX_POSES), RANDOM_PART):
        name = rng.choice([other for other in (*MOVES, *TURNS) if other != name])
        parts.append(f"{name}-{min(RANDOM_PART, moves - done)}")
    return ", ".join(parts)


class PosedScene(Conditioning):
    """HY-WorldPlay's conditioning: an image and a camera path. A Pipeline makes one from `image=` and `camera=`.

    image:   the image's latent [B, C, 1, H, W], already scaled
    vision:  SigLIP's embeddings of the image, [B, V, vision_dim]
    """

    def __init__(self, image: Tensor, vision: Tensor, path: PosePath) -> None:
        check_type("path", path, PosePath, "a specforce.world.PosePath")
        sizes = {"1": 1}
        check_shape(sizes, "B C 1 H W", image=image)
        check_shape(sizes, "B V vision_dim", vision=vision)
        check_dtype(FLOATS, image=image, vision=vision)
        self.image = image
        self.vision = vision
        self.path = path
        self.frames = path.frames
        self.batch = sizes["B"]
        self.size = sizes["H"], sizes["W"]

    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Return the image channels and the camera for latent frames `first` to `end`.

        Only frame 0 has the image, and a mask of 1. The camera is each frame's matrix and its inverse.
        """
        channels = self.image.new_zeros((self.batch, self.image.shape[1] + 1, end - first, *self.size))
        if first == 0:
            channels[:, :-1, :1] = self.image
            channels[:, -1, :1] = 1
        return channels, self.path.matrices(first, end)


def join_prompt(text: Tensor, text_mask: Tensor, glyphs: Tensor, glyph_mask: Tensor) -> Tensor:
    """Return HY-WorldPlay's `prompt_embeds`, from Qwen's and ByT5's embeddings [B, L, width] and their masks [B, L].

    The two stand side by side. Each is zero where it is masked and past its end, and the model leaves those rows out.
    """
    sizes: dict[str, int] = {}
    check_shape(sizes, "B L text_width", text=text)
    check_shape(sizes, "B L", text_mask=text_mask)
    check_shape(sizes, "B G glyph_width", glyphs=glyphs)
    check_shape(sizes, "B G", glyph_mask=glyph_mask)
    check_same("device", text=text, text_mask=text_mask, glyphs=glyphs, glyph_mask=glyph_mask)
    rows = max(sizes["L"], sizes["G"])
    kept = [x.masked_fill(mask[..., None] == 0, 0) for x, mask in ((text, text_mask), (glyphs, glyph_mask))]
    return torch.cat([F.pad(x, (0, 0, 0, rows - x.shape[1])) for x in kept], 2)


POINTS = 50_000
REACH = 8
HALF_ANGLES = (math.radians(30), math.radians(17.5))  # of a view's azimuth and elevation


def overlaps(new_views: Tensor, old_views: Tensor) -> Tensor:
    """Return [new, old]: the share of each new view that each old one sees too.

    Views are world to camera, on the CPU.
    """
    old_poses = rigid_inverse(old_views)
    shares = []
    for view in new_views:
        cameras = (view @ old_poses).float()  # the old cameras, in the new one's coordinates
        seen = _sees(cameras[:, None, :3, 3], cameras[:, None, :3, 2], _points_in_view())
        shares.append(seen.double().mean(1))
    return torch.stack(shares)


@cache
def _points_in_view() -> Tensor:
    """Return points seen by a camera at the origin that looks along z. They are seeded, so near ties are repeatable."""
    generator = torch.Generator().manual_seed(0)
    radial, around, polar = (torch.rand(POINTS, generator=generator, dtype=torch.float32) for _ in range(3))
    angle = 2 * math.pi * around
    cos = 1 - 2 * polar
    sin = (1 - cos.square()).sqrt()
    points = REACH * radial[:, None] ** (1 / 3) * torch.stack([sin * angle.cos(), sin * angle.sin(), cos], 1)
    return points[_sees(torch.zeros(3), torch.tensor([0.0, 0.0, 1.0]), points)]


def _sees(centre: Tensor, direction: Tensor, points: Tensor) -> Tensor:
    offsets = points - centre
    seen = offsets.norm(dim=-1) < REACH
    for of_points, of_camera, limit in zip(_angles(offsets), _angles(direction), HALF_ANGLES, strict=True):
        seen &= ((of_points - of_camera + math.pi) % math.tau - math.pi).abs() < limit
    return seen


def _angles(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return each vector's azimuth and elevation."""
    x, y, z = vectors.unbind(-1)
    return torch.atan2(x, z), torch.atan2(y, torch.hypot(x, z))
