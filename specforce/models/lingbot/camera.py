"""LingBot-World's camera: from a few words to poses, and from poses to the rays that the model reads."""

import copy
import math
import os
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.checks import check_int
from ...utils.checks import VIDEO, need
from ..poses import checked_poses, read_array, rotation

# In OpenCV's axes: x is right and z forward. A move's direction, or the sign of a turn about y.
MOVES = {"forward": (0, 1), "backward": (0, -1), "left": (-1, 0), "right": (1, 0), "stop": (0, 0)}
TURNS = {"yaw-left": -1, "yaw-right": 1}
# The paper's ranges of distance and of degrees a frame. Their middles are the defaults.
SPEEDS = (0.2, 1.0)
DEGREES = (0.6, 2.0)
SEGMENT = 50
MAX_MOVES = 1_000_000
KEYS = re.compile(r"(none|[wasdijkl]+)-(\d{1,9})")
KEY_STRIDE = 0.05  # the original's distance per frame; its degrees per frame follow
KEY_DEGREES = 2
MAX_PITCH = 85
REFERENCE = (480, 832)  # the image in whose pixels intrinsics are given
INTRINSICS = (415.53, 415.69, 415.78, 239.78)  # from an example that comes with the model
OFF_CENTRE = 0.05  # a principal point this far from the image's centre, relatively, suggests another image size


def poses_from_actions(actions: str) -> np.ndarray:
    """Return camera-to-world poses [1 + frames, 4, 4] for text such as "forward 50, yaw-left 50 1.5".

    Each part is an action, its video frames, and optionally its speed: distance or degrees a frame. The
    original's keys, such as "w-6,none-2,il-4", are read too.
    """
    unspaced = "".join(actions.lower().split())
    keys = [KEYS.fullmatch(part) for part in re.split("[,\uff0c]", unspaced)]
    if all(keys):
        return _poses_from_keys([(match[1], int(match[2])) for match in keys if match])
    steps: list[np.ndarray] = []
    for part in [part for part in re.split(r"[,;\n]", actions.lower()) if part.strip()] or [""]:
        match = re.fullmatch(r"\s*(?:strafe[-_ ])?([a-z][-_a-z ]*?)\s+(\d+)(?:\s+(\d+\.?\d*|\.\d+))?\s*", part)
        name = re.sub(r"[_ ]+", "-", match[1]) if match else ""
        if not match or name not in (*MOVES, *TURNS):
            known = ", ".join((*MOVES, *TURNS))
            raise ValueError(f"an action must be like 'yaw-left 50 1.5', from {known}; got {part.strip()!r}")
        if len(steps) + int(match[2]) > MAX_MOVES:
            raise ValueError(f"actions must last at most {MAX_MOVES:,} frames; got more at {part.strip()!r}")
        speed = float(match[3] or sum(SPEEDS if name in MOVES else DEGREES) / 2)
        steps += [_motion(name, speed)] * int(match[2])
    poses = [np.eye(4)]
    for step in steps:
        poses.append(poses[-1] @ step)
    return np.stack(poses)


def _poses_from_keys(parts: list[tuple[str, int]]) -> np.ndarray:
    """Return poses for key presses: w, a, s and d move along the ground, j and l turn, and i and k look up and down."""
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
    """Return one frame's change of pose, [4, 4]."""
    if name in TURNS:
        return rotation(1, TURNS[name] * speed)
    motion = np.eye(4)
    motion[[0, 2], 3] = speed * np.array(MOVES[name])
    return motion


def random_actions(seed: int, moves: int = 252) -> str:
    """Return a seeded camera path like the paper's benchmark, as text for `poses_from_actions`.

    It has parts of 50 video frames, the last taking the rest of `moves`, and no action twice in a row.
    """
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


class Camera:
    """A camera path, as its motion from each latent frame to the next.

    poses:         camera to world in OpenCV's axes, [N, 4, 4] with one a video frame, or a .npy file, ViPE's
                   .npz or a folder with poses.npy. For an endless or a live path, a function from a latent frame to
                   its pose, which needs `divisor`
    intrinsics:    fx, fy, cx, cy for an image of 832x480: [4] or [N, 4], of which the first counts, or a file. By
                   default those beside the poses' file, or else a shipped example's
    video_frames:  use at most so many poses
    chunk:         the latent frames are rounded down to a multiple of it, and the whole path is squeezed into them
    divisor:       divides the translations; by default the longest one, so that the path's unit does not matter
    image_size:    (height, width) of the picture that the intrinsics are for, if that is not 480x832
    """

    def __init__(
        self,
        poses: Any,
        intrinsics: Any = None,
        *,
        video_frames: int | None = None,
        chunk: int = 4,
        divisor: float | None = None,
        image_size: tuple[int, int] | None = None,
    ) -> None:
        if isinstance(poses, str | os.PathLike):
            poses, companion = _pose_files(Path(poses).expanduser())
            intrinsics = companion if intrinsics is None else intrinsics
        values = read_array("intrinsics", INTRINSICS if intrinsics is None else intrinsics)
        if values.shape[-1:] != (4,) or values.ndim > 2 or not values.size or values.flat[:2].min() <= 0:
            raise ValueError(f"intrinsics must be fx, fy, cx, cy as [4] or [N, 4], with fx, fy > 0; got {values.shape}")
        needs_divisor = divisor is not None or callable(poses)
        if needs_divisor and not 0 < (divisor or 0) < math.inf:
            raise ValueError(f"divisor must be a positive number, and a function of poses needs one; got {divisor}")
        self.intrinsics = values.flat[:4].tolist()
        self._is_size_known = False
        if image_size is not None:
            self._rescale(*(check_int("image_size", side, 1) for side in image_size))
        self.divisor = 1.0
        self.frames: int | None = None
        self._pose: Callable[[int], Any] = poses
        if not callable(poses):
            most = video_frames and check_int("video_frames", video_frames, 1)
            kept = checked_poses(read_array("poses", poses))[:most]
            latent_frames = (len(kept) + 3) // 4
            self.frames = latent_frames - latent_frames % check_int("chunk", chunk, 1)
            if not self.frames:
                raise ValueError(f"a chunk of {chunk} latent frames needs {4 * chunk - 3} poses; got {len(kept)}")
            self._pose = _resample(kept[: 4 * latent_frames - 3], self.frames).__getitem__
        self.divisor = divisor or float(self.motions(0, self.frames or 0)[:, :3, 3].norm(dim=1).max()) or 1.0

    def for_picture(self, height: int, width: int) -> "Camera":
        """Return the camera with its intrinsics rescaled, if their principal point shows they are for this size."""
        if self._is_size_known or self._is_centred(*REFERENCE) or not self._is_centred(height, width):
            return self
        camera = copy.copy(self)
        camera._rescale(height, width)
        return camera

    def check_size_is_known(self) -> None:
        """Raise if the intrinsics seem to be for another size than 480x832, and no `image_size` was given."""
        if not (self._is_size_known or self._is_centred(*REFERENCE)):
            _, _, cx, cy = self.intrinsics
            doubt = f"the intrinsics are read for a picture of 480x832, but suit one of {2 * cy:.0f}x{2 * cx:.0f}"
            raise ValueError(f"{doubt}; give their image_size (--intrinsics-size)")

    def described(self) -> dict[str, Any]:
        """Return the values that identify this camera. A live path's motions are None, as they are not known yet."""
        motions = self.motions(0, self.frames) - torch.eye(4) if self.frames else None
        return {"intrinsics": self.intrinsics, "divisor": f"{self.divisor:.6g}", "motions": motions}

    def _is_centred(self, height: int, width: int) -> bool:
        _, _, cx, cy = self.intrinsics
        return max(abs(2 * cx / width - 1), abs(2 * cy / height - 1)) <= OFF_CENTRE

    def _rescale(self, height: int, width: int) -> None:
        scales = 2 * (REFERENCE[1] / width, REFERENCE[0] / height)
        self.intrinsics = [value * scale for value, scale in zip(self.intrinsics, scales, strict=True)]
        self._is_size_known = True

    def motions(self, first: int, end: int) -> Tensor:
        """Return each latent frame's pose relative to the previous one: float64 [F, 4, 4].

        Translations are divided by `divisor`.
        """
        given = [np.asarray(self._pose(max(frame, 0))) for frame in range(first - 1, end)]
        poses = checked_poses(read_array("poses", given))
        before = poses[:-1].copy()
        after = poses[1:].copy()
        # Subtracting first keeps a camera that only turns at exactly zero; rounding would be scaled up to length 1.
        after[:, :3, 3] = (after[:, :3, 3] - before[:, :3, 3]) / self.divisor
        before[:, :3, 3] = 0
        return torch.from_numpy(np.linalg.solve(before, after))

    def rays(self, first: int, end: int, size: tuple[int, int], device: torch.device | str = "cpu") -> Tensor:
        """Return float32 [1, 384, F, H, W] for latents of `size`: each pixel's ray origin and direction, folded 8x8."""
        fx, fy, cx, cy = self.intrinsics
        motions = self.motions(first, end).to(device, torch.float32)
        height, width = (8 * side for side in size)
        y = (torch.arange(height, device=device) + 0.5) * (REFERENCE[0] / height)
        x = (torch.arange(width, device=device) + 0.5) * (REFERENCE[1] / width)
        x, y = torch.meshgrid((x - cx) / fx, (y - cy) / fy, indexing="xy")
        directions = F.normalize(torch.stack([x, y, torch.ones_like(x)]), dim=0)
        rotated = (motions[:, :3, :3, None, None] * directions).sum(2)
        rays = torch.cat([motions[:, :3, 3, None, None].expand_as(rotated), rotated], 1)
        return F.pixel_unshuffle(rays, 8).transpose(0, 1)[None]


def _pose_files(path: Path) -> tuple[Path, Path | None]:
    """Return the file of poses, and the file of intrinsics that LingBot-World or ViPE saved with it, if any."""
    poses = path / "poses.npy" if path.is_dir() else path
    companions = poses.with_name("intrinsics.npy"), poses.absolute().parent.parent / "intrinsics" / poses.name
    return poses, next((file for file in companions if file.is_file()), None)


def _resample(poses: np.ndarray, frames: int) -> np.ndarray:
    if len(poses) == 1:
        return poses
    transform = need("scipy.spatial.transform", VIDEO)
    known = np.arange(len(poses))
    wanted = np.linspace(0, len(poses) - 1, frames)
    result = np.tile(np.eye(4), (frames, 1, 1))
    result[:, :3, :3] = transform.Slerp(known, transform.Rotation.from_matrix(poses[:, :3, :3]))(wanted).as_matrix()
    result[:, :3, 3] = np.stack([np.interp(wanted, known, poses[:, axis, 3]) for axis in range(3)], 1)
    return result
