"""Camera poses, as both world models read them."""

import math
import os
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from torch import Tensor

from ..utils.files import check_no_pointer
from .units import Units

MAX_FILE_BYTES = 256 << 20


def read_array(name: str, value: Any) -> np.ndarray:
    origin = name
    file = Path(value).expanduser() if isinstance(value, str | os.PathLike) else None
    if file is not None:
        origin = f"{name} ({value})"
        if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
            raise ValueError(f"{origin} must be a file of at most {MAX_FILE_BYTES >> 20} MiB")
        check_no_pointer(file)
    try:
        if file is not None:
            value = np.load(file, mmap_mode="r", allow_pickle=False)
            value = _unzipped(value) if isinstance(value, np.lib.npyio.NpzFile) else value
        array = np.array(value.cpu().numpy() if isinstance(value, Tensor) else value, dtype=np.float64)
    except (ValueError, TypeError, KeyError, EOFError, BadZipFile, OverflowError):
        forms = "an array of numbers, a whole .npy file of one, or ViPE's .npz with every frame"
        raise ValueError(f"{origin} must be {forms}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{origin} must be finite; got NaN or infinity")
    return array


def _unzipped(file: Any) -> np.ndarray:
    """Return the data in ViPE's .npz, after checking that the frame numbers saved beside it are consecutive."""
    with file:
        if sum(entry.file_size for entry in file.zip.infolist()) > MAX_FILE_BYTES or (np.diff(file["inds"]) != 1).any():
            raise ValueError
        return file["data"]


def checked_poses(poses: np.ndarray) -> np.ndarray:
    if poses.ndim != 3 or poses.shape[1:] != (4, 4):
        raise ValueError(f"poses must be [N, 4, 4]; got {list(poses.shape)}")
    rotations = poses[:, :3, :3]
    rotation_errors = np.abs(rotations @ rotations.transpose(0, 2, 1) - np.eye(3)).max((1, 2))
    last_row_errors = np.abs(poses[:, 3] - (0, 0, 0, 1)).max(1)
    errors = np.maximum(rotation_errors, last_row_errors)
    if (bad := (errors > 1e-2) | (np.linalg.det(rotations) < 0)).any():
        raise ValueError(f"each pose must be a rotation and a translation above 0, 0, 0, 1; pose {bad.argmax()} is not")
    return poses


def check_covers(covered: int | None, frames: int | None, units: Units) -> None:
    """Raise if a camera path covers fewer frames than were asked for. Both count latent frames."""
    if covered and frames and covered < frames:
        has, asked = map(units.video_frames, (covered, frames))
        raise ValueError(f"the camera path ends after {has} frames; got {asked}")


def rotation(axis: int, degrees: float) -> np.ndarray:
    """Return the [4, 4] rotation about axis 0, 1 or 2 (x, y or z)."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    plane = [(axis + 1) % 3, (axis + 2) % 3]
    motion = np.eye(4)
    motion[np.ix_(plane, plane)] = [[cos, -sin], [sin, cos]]
    return motion
