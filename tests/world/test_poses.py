"""HY-WorldPlay's camera: pose strings and files, actions, matrices and the choice of memory."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation
from support import assert_near
from support.worldplay import BAR, GOLDEN, golden_case, random_scene

from specforce.models.hy_worldplay.memory import candidate_overlaps, recall
from specforce.models.hy_worldplay.scene import poses_from_string, random_pose_string
from specforce.world import PosePath

K = [[500, 0, 320], [0, 400, 240], [0, 0, 1]]


def assert_is_the_originals(scene, golden):
    path = scene.path
    assert_near(path.views.float(), golden["viewmats"].cpu(), BAR)
    assert_near(path.focal_lengths.float(), golden["intrinsics"].cpu().diagonal(dim1=1, dim2=2)[:, :2], BAR)
    assert path.actions == golden["actions"].tolist()
    chosen = [recall(scene, start) for start in range(0, path.frames, 4)]
    assert chosen == [[frame for frame in frames if frame >= 0] for frames in golden["memory"].tolist()]


def test_the_originals_pose_string():
    case, _, scene = golden_case()
    assert_is_the_originals(scene, case)


def test_the_originals_pose_file(tmp_path):
    golden = load_file(GOLDEN / "path.safetensors")
    pairs = zip(golden["poses"].tolist(), golden["pixel_intrinsics"].tolist(), strict=True)
    entries = {str(100 + i): {"extrinsic": pose, "K": k} for i, (pose, k) in enumerate(pairs)}
    (file := tmp_path / "Path.JSON").write_text(json.dumps(entries, indent=1), "utf-8-sig", newline="\r\n")
    scene = random_scene(str(file))
    assert_is_the_originals(scene, golden)
    for start, want in zip(range(24, 64, 4), golden["overlaps"], strict=True):
        assert (candidate_overlaps(scene, start) - want[want >= 0]).abs().max() < 1e-3


@pytest.mark.parametrize("numbers, x, message", [("3210", 0, "rising order"), ("0123", 10**400, "array of numbers")])
def test_descending_entries_and_huge_numbers_are_refused(tmp_path, numbers, x, message):
    pose = np.eye(4).tolist()
    pose[0][3] = x
    (file := tmp_path / "pose.json").write_text(
        json.dumps({n: {"extrinsic": pose, "K": np.eye(3).tolist()} for n in numbers})
    )
    with pytest.raises(ValueError, match=message):
        PosePath(file)


def test_a_still_camera_recalls_the_earliest_chunk_and_a_walk_the_latest():
    still = random_scene(np.tile(np.eye(4), (40, 1, 1)))
    assert recall(still, 20) == list(range(20))
    assert recall(still, 36) == [*range(8), *range(24, 36)]
    assert recall(random_scene("w-31"), 28) == [*range(4), *range(12, 28)]
    assert recall(random_scene("right-24, left-15"), 36)[4:8] == [8, 9, 10, 11]  # it looks that way again


def test_moves_and_their_actions():
    path = PosePath(" W-1,, s-1.9 ,d - 1,a-1, right-1,left-1,up-1,down-1, w-0, w-3,")
    assert path.actions == [0, 9, 18, 27, 36, 1, 2, 3, 4, 9, 9, 9]
    turned = poses_from_string("right-30, w-2, up-10")[-1]
    assert np.allclose(turned[:3, :3], Rotation.from_euler("YX", [90, 30], degrees=True).as_matrix())
    assert np.allclose(turned[:3, 3], [0.16, 0, 0])


@pytest.mark.parametrize("seed", range(3))
def test_a_matrix_and_its_inverse(seed):
    poses = poses_from_string(random_pose_string(seed, 27))
    matrices, inverses = PosePath(poses, K).matrices(3, 28).unbind(1)
    assert np.allclose(matrices, np.diag([500 / 640, 400 / 480, 1, 1]) @ np.linalg.inv(poses[3:]), atol=1e-6)
    assert np.allclose(matrices @ inverses, np.eye(4), atol=1e-6)


@pytest.mark.parametrize("part", ["x-3", "w", "w-", "w--3", "w-3-1", "w 3", "w-1e3", "w-nan", "forward 50", "w-4096"])
def test_a_bad_part_is_named(part):
    with pytest.raises(ValueError, match=re.escape(repr(part))):
        PosePath(f"a-2, {part}, d-1")


@pytest.mark.parametrize(
    "poses, message",
    [
        ("w-8", "such as 7 or 11; got 9 poses"),
        ("w-0", "such as 3; got 1 poses"),
        (" , ", "must be like 'w-3'"),
        (np.zeros((4, 4, 4)), "pose 0 is not"),
        (np.tile(np.eye(4), (4100, 1, 1)), "at most 4,096 poses"),
    ],
)
def test_a_bad_path_is_refused(poses, message):
    with pytest.raises(ValueError, match=message):
        PosePath(poses)


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"K": K}, "missing: extrinsic of entry 'last'"),
        ([], "missing: extrinsic of entry 'last'"),
        ({"extrinsic": K, "K": K}, "extrinsic of entry 'last' .* must be 4x4"),
        ({"extrinsic": torch.eye(4).tolist(), "K": [["a"]]}, "K of entry 'last' .* array of numbers"),
        ({"extrinsic": torch.eye(4).tolist(), "K": torch.eye(3).tolist()}, "K 3 has not"),
    ],
)
def test_a_bad_entry_of_a_file_is_named(tmp_path, entry, message):
    good = {"extrinsic": np.eye(4).tolist(), "K": K}
    (file := tmp_path / "poses").write_text(json.dumps({"a": good, "b": good, "c": good, "last": entry}))
    with pytest.raises(ValueError, match=message):
        PosePath(file)
