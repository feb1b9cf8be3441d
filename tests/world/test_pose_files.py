"""Camera paths as their own projects save and spell them."""

import json

import numpy as np
import pytest
import torch

from specforce import Pipeline
from specforce.models.hy_worldplay.scene import poses_from_string
from specforce.world import Camera, PosePath, poses_from_actions

pytestmark = pytest.mark.quick
POSES = poses_from_actions("forward 6, yaw-left 6")
INTRINSICS = np.tile([500.0, 510, 416, 240], (len(POSES), 1))


def assert_is_the_saved_camera(path):
    torch.testing.assert_close(Camera(path).rays(0, 4, (2, 4)), Camera(POSES, INTRINSICS).rays(0, 4, (2, 4)))


def test_lingbots_folder_and_its_poses_bring_their_intrinsics(tmp_path):
    np.save(tmp_path / "poses.npy", POSES)
    np.save(tmp_path / "intrinsics.npy", INTRINSICS)
    assert_is_the_saved_camera(tmp_path)
    assert_is_the_saved_camera(str(tmp_path / "poses.npy"))


def test_vipes_results(tmp_path):
    for kind, data in (("pose", POSES), ("intrinsics", INTRINSICS)):
        (tmp_path / kind).mkdir()
        np.savez(tmp_path / kind / "clip.npz", data=data, inds=np.arange(len(data)))
    assert_is_the_saved_camera(tmp_path / "pose" / "clip.npz")
    np.savez(tmp_path / "gaps.npz", data=POSES, inds=2 * np.arange(len(POSES)))
    with pytest.raises(ValueError, match="with every frame"):
        Camera(tmp_path / "gaps.npz")


def test_lingbots_keys():
    np.testing.assert_allclose(
        poses_from_actions("W-6, none-2,l-4,a-3"),
        poses_from_actions("forward 6 .05, stop 2, yaw-right 4 2, left 3 .05"),
    )
    looking_up = poses_from_actions("iw-60")[-1]  # it stops at 84 degrees, and walks on along the ground
    np.testing.assert_allclose(looking_up[:3, 2], [0, -np.sin(np.radians(84)), np.cos(np.radians(84))])
    np.testing.assert_allclose(looking_up[:3, 3], [0, 0, 3])


@pytest.mark.parametrize("moves", [11, 12])
def test_a_pose_file_with_sorted_keys_or_a_spare_pose(tmp_path, moves):
    poses = poses_from_string(f"w-5, right-{moves - 5}")
    entries = {str(i): {"extrinsic": pose.tolist(), "K": np.ones((3, 3)).tolist()} for i, pose in enumerate(poses)}
    (tmp_path / "pose.json").write_text(json.dumps(entries, sort_keys=True))
    torch.testing.assert_close(PosePath(tmp_path / "pose.json").views, PosePath(poses[:12]).views)


def test_a_path_that_ends_too_soon_is_refused(hub):
    pipe = Pipeline.from_pretrained("lingbot-world")
    with pytest.raises(ValueError, match="ends after 13 frames; got 29"):
        pipe("a", image=torch.zeros(16, 16, 3).byte(), camera="forward 12", frames=8, verifier=None)
