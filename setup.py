"""Builds the optional CUDA extension with ninja. Everything else is declared in pyproject.toml.

SPECFORCE_CUDA=0 leaves the extension out; SPECFORCE_CUDA=1 makes a missing or failing nvcc an error.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ARCHS = (80, 89, 90, 100, 120)  # sm_86 runs sm_80's code; later GPUs compile the PTX of the last
CSRC = Path(__file__).resolve().parent / "csrc"
WANTED = os.environ.get("SPECFORCE_CUDA", "")


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return (home and shutil.which("nvcc", path=str(Path(home, "bin")))) or shutil.which("nvcc")


def gencode(nvcc: str) -> list[str]:
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True).stdout.split()
    archs = [arch for arch in ARCHS if f"sm_{arch}" in known]
    if not archs:
        raise CompileError(f"{nvcc} knows no architecture from sm_80 on; CUDA 11.1 or later is needed")
    codes = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    return [*codes, f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}"]


def ninja_file(nvcc: str) -> str:
    import pybind11

    def command(*words: str) -> str:
        return shlex.join([nvcc, *words]).replace("$", "$$")

    def source(name: str) -> str:
        return str(CSRC / name).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    lines = [
        "rule cuda",
        f"  command = {command(*flags, *gencode(nvcc))} -c $in -o $out",
        "rule binding",
        f"  command = {command(*flags, *includes)} -c $in -o $out",
        "rule link",  # with a static runtime, the module imports without CUDA's libraries or a driver
        f"  command = {command('-shared', '-cudart=static')} $in -o $out",
        f"build launch.o: cuda {source('launch.cu')} | {source('commit.cuh')} {source('launch.h')}",
        f"build binding.o: binding {source('binding.cpp')} | {source('launch.h')}",
        "build extension.so: link launch.o binding.o",
    ]
    return "\n".join(lines) + "\n"


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        target = Path(self.get_ext_fullpath(ext.name))
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / "build.ninja").write_text(ninja_file(str(NVCC)))
            subprocess.run(["ninja", "-C", str(folder)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"the CUDA extension did not build: {error}") from error
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "extension.so", target)


if WANTED not in ("", "0", "1"):
    sys.exit(f"SPECFORCE_CUDA must be 0 or 1; got {WANTED!r}")
NVCC = find_nvcc() if WANTED != "0" and sys.platform == "linux" else None
if WANTED == "1" and NVCC is None:
    sys.exit("SPECFORCE_CUDA=1 needs Linux, and nvcc on PATH or under CUDA_HOME")

extension = Extension("specforce._cuda", ["csrc/binding.cpp", "csrc/launch.cu"], optional=WANTED != "1")
setup(ext_modules=[extension] if NVCC else [], cmdclass={"build_ext": BuildWithNinja})
