"""What several test files share."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import ndimage

from specforce.models import family_of
from specforce.models.wan.network import WanConfig
from specforce.ops.testing.cases import TOLERANCES, relative_error

ROOT = Path(__file__).resolve().parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
TINY = WanConfig(dim=96, ffn_dim=80, num_heads=3, num_layers=2, in_dim=3, out_dim=3, freq_dim=16, text_dim=10)
WORLD = replace(TINY, in_dim=8, camera=True)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def strided(x):
    """Return the values of x with no unit stride, off any alignment, and with NaN in the gaps."""
    fill = torch.nan if x.is_floating_point() else 1
    frame = torch.full([2 * n + 1 for n in reversed(x.shape)], fill, dtype=x.dtype, device=x.device)
    return frame[(slice(1, None, 2),) * x.ndim].permute(*reversed(range(x.ndim))).copy_(x)


def assert_near(got, want, tolerance=None):
    """Assert that `got` is within the dtype's tolerance as a whole, and that no single value is far off."""
    tolerance = tolerance or TOLERANCES[got.dtype]
    assert got.shape == want.shape
    assert relative_error(got, want.double()) <= tolerance
    if got.numel():
        assert (got.double() - want).abs().max() <= 4 * tolerance * want.abs().max()


def scipy_smooth(scores):
    spatial = ndimage.gaussian_filter(scores.double().cpu().numpy(), 1, mode="mirror", radius=4, axes=(2, 3))
    weights = np.exp(-(np.arange(scores.shape[1]) ** 2) / 2)
    frames = [np.average(spatial[:, f:], 1, weights[: len(weights) - f]) for f in range(len(weights))]
    return torch.from_numpy(np.stack(frames, 1)).to(scores.device)


def checkpoint_of(model):
    family = family_of(model)
    with family.checkpoint_views(model) as views:
        return {name: x.cpu().reshape(family.stored_shape(name, x)).clone().contiguous() for name, x in views.items()}


def save_folder(model, folder, tensors=None):
    config = {name: value for name, value in asdict(model.config).items() if name != "text_dim"}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_file(checkpoint_of(model) if tensors is None else tensors, folder / "diffusion_pytorch_model.safetensors")
    return folder


def thorough(*values, unless=False):
    return pytest.param(*values, marks=() if unless else pytest.mark.thorough)


def status(command, *more):
    """Run the command line in this process."""
    from specforce.cli import main

    try:
        return main([*command.split(), *map(str, more)])
    except SystemExit as stop:
        return stop.code


def python(*args, interpret=False, cwd=None, **environment):
    """Run Python in a fresh process, by default without the interpreter."""
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret)), **environment}
    return subprocess.run([sys.executable, *map(str, args)], env=environment, cwd=cwd, capture_output=True, text=True)
