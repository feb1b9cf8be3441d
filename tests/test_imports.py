"""Imports point one way, and the core needs little."""

import ast
import importlib.util
import tomllib

from support import ROOT, python

# A part may import from itself and from later lines.
LAYERS = """
__main__
cli
learning tuner
evaluation
bench
jobs
integrations
pipeline
methods serving
generation custom_sampler warmup
dense_oracle rollout
speculative parallel
method
world verifiers refresh specdec
engine
models
ops
utils triton_kernels _cuda
"""
LEVEL = {name: level for level, line in enumerate(reversed(LAYERS.split("\n"))) for name in line.split()}


def imports():
    for path in (ROOT / "specforce").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and parts[1] != "__init__":
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for name in (f"{base}.{alias.name}".split(".") for alias in node.names):
                    if name[0] == "specforce" and name[1] not in (parts[1], "__version__"):
                        yield parts[1], name[1]


def test_imports_point_one_way():
    edges = set(imports())
    assert len(edges) > 50 and not {(a, b) for a, b in edges if LEVEL.get(b, 99) >= LEVEL[a] or b == "specdec"}


def test_importing_loads_no_extra():
    extras = "av PIL diffusers transformers scipy matplotlib huggingface_hub safetensors specforce.specdec"
    result = python(
        "-c", f"import sys, specforce.cli; print([name for name in {extras.split()} if name in sys.modules])"
    )
    assert result.stdout.strip() == "[]", result.stderr


def test_the_kernels_need_only_torch_and_triton():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['numpy', 'tqdm', 'safetensors', 'PIL']))"
    result = python("-c", f"{hidden}; import specforce.ops")
    assert result.returncode == 0, result.stderr


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "specforce").rglob("__init__.py")}
    assert set(listed) == found | {"specforce.triton_kernels"}
