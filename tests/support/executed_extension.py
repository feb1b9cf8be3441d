"""A stand-in for `specforce._cuda` that executes the PTX of `csrc/`, as nvcc compiles it, with ptx-run."""

import os
import shutil
import subprocess
import sys
import tempfile
from ctypes import Structure, c_bool, c_float, c_int32, c_uint64
from functools import cache
from pathlib import Path

import torch

from support import ROOT

SHARED_TOKENS = 6112  # as in commit.cuh
THREADS = 1024
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=os.path.join(os.environ.get("CUDA_HOME", ""), "bin"))
launches = []  # each one's top_k


class CommitArgs(Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("scores", "active", "scratch", "kept", "index", "count")),
        *((name, c_int32) for name in ("frames", "height", "width")),
        ("threshold", c_float),
        ("smooth", c_bool),
        ("thresholds", c_uint64),
        ("top_k", c_int32),
        ("largest", c_float),
        ("top_ks", c_uint64),
    ]


@cache
def kernel():
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "commit.ptx")
        flags = ["-std=c++17", "-O3", "-arch=sm_90", "-lineinfo", "-ptx"]
        environment = os.environ | {"LD_PRELOAD": ""}
        subprocess.run([NVCC, *flags, ROOT / "csrc/launch.cu", "-o", ptx], check=True, env=environment)
        return sys.modules["ptx_run"].Kernel(ptx.read_text())


def memory(address, size):
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def commit(*arguments):
    *pointers, videos, frames, height, width, threshold, top_k, largest, smooth, _stream = arguments
    tokens = videos * frames * height * width
    sizes = 4 * tokens, tokens, 8 * tokens, tokens, 4 * tokens, 4 * videos, 4 * videos * frames, 4 * videos
    reaches = [memory(address, size) for address, size in zip(pointers, sizes, strict=True) if address]
    *tensors, thresholds, top_ks = pointers
    packed = CommitArgs(*tensors, frames, height, width, threshold, smooth, thresholds, top_k, largest, top_ks)
    launches.append(top_k)
    kernel()(videos, THREADS, packed, reaches=reaches)
