"""What the commands ask of a family."""

from typing import Any

import torch

from ..pipeline.units import HUNYUAN
from ..speculative import SpeculativeForcing
from ..warmup import warm_up
from ..world import Camera, PosedScene, PosePath, Scene, poses_from_actions, random_actions
from ..world.camera import INTRINSICS
from ..world.pose_strings import random_pose_string
from .hy_worldplay.benchmark import BENCHMARK as WORLDPLAY
from .traits import traits_of
from .wan.benchmark import BENCHMARK as WAN
from .wan.benchmark import LINGBOT

SHAPES = {**WAN.shapes, **LINGBOT.shapes, **WORLDPLAY.shapes}


def benchmark_of(config: Any) -> Any:
    return WORLDPLAY if traits_of(config).memory else LINGBOT if config.camera else WAN


def camera_of(pipe: Any, actions: Any, poses: Any, intrinsics: Any, size: Any, frames: Any, chunk: int) -> Any:
    units = pipe.preset.units
    camera: Any
    if units == HUNYUAN:
        if intrinsics:
            raise ValueError("HY-WorldPlay's intrinsics are in its pose file; got --intrinsics")
        camera = PosePath(poses or actions)
    else:
        length = frames and units.video_frames(frames)
        path = poses or poses_from_actions(actions)
        camera = Camera(path, intrinsics or INTRINSICS, video_frames=length, chunk=chunk, image_size=size)
    if frames and frames > camera.frames:
        raise ValueError(f"the camera path ends after {units.video_frames(camera.frames)} frames")
    return camera


def random_camera(pipe: Any, seed: int, frames: int) -> str:
    if traits_of(pipe.model).memory is not None:
        return random_pose_string(seed, frames - 1)
    return random_actions(seed, pipe.preset.units.video_frames(frames) - 1)


def stand_in_conditioning(model: Any, frames: int, size: Any, window: Any) -> Any:
    def random(*shape: int) -> Any:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.device)

    config = model.config
    if not config.camera:
        return None
    if traits_of(model).memory:
        vision = random(1, config.vision_len, config.vision_dim)
        return PosedScene(random(1, config.out_dim, 1, *size), vision, PosePath(random_pose_string(0, frames - 1)))
    image = random(1, config.in_dim - config.out_dim, frames, *size)
    return Scene(image, Camera(poses_from_actions(random_actions(0, 4 * frames - 4)), chunk=window.chunk))


def warm_up_for(model: Any, request: Any, method: Any, tune: bool) -> None:
    layout = request.layout
    warm_up(
        model,
        batch=layout.batch,
        frames=request.frames,
        size=layout.size,
        window=layout.window,
        backend=layout.kernels.asked_backend,
        attention=layout.kernels.asked_attention,
        graphs=layout.graphs,
        group=request.group,
        leading_frame=bool(layout.lead),
        refresh=method.refresh if isinstance(method, SpeculativeForcing) else None,
    )
