"""How much of one camera's view another sees too, estimated with random points."""

import math
from functools import cache

import torch
from torch import Tensor

from .pose_path import rigid_inverse

POINTS = 50_000
REACH = 8
HALF_ANGLES = (math.radians(30), math.radians(17.5))  # of a view's azimuth and elevation


def overlaps(new_views: Tensor, old_views: Tensor) -> Tensor:
    """[new, old], for world-to-camera matrices [new, 4, 4] and [old, 4, 4] on the CPU."""
    old_poses = rigid_inverse(old_views)
    shares = []
    for view in new_views:
        cameras = (view @ old_poses).float()  # the old ones, in the new one's coordinates
        seen = _sees(cameras[:, None, :3, 3], cameras[:, None, :3, 2], _points_in_view())
        shares.append(seen.double().mean(1))
    return torch.stack(shares)


@cache
def _points_in_view() -> Tensor:
    """Of a camera at the origin that looks along z. They are seeded, so a near tie always falls the same way."""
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
    """The azimuth and the elevation."""
    x, y, z = vectors.unbind(-1)
    return torch.atan2(x, z), torch.atan2(y, torch.hypot(x, z))
