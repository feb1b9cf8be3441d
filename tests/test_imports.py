"""The core needs little. `lint-imports` checks the layers."""

from support import python

EXTRAS = "av PIL diffusers transformers scipy matplotlib huggingface_hub safetensors specforce.specdec"
SCRIPT = f"""
import sys
hidden = dict.fromkeys(["numpy", "tqdm", "safetensors", "PIL"])
import torch
numpy = sys.modules["numpy"]
sys.modules.update(hidden)
import specforce.ops
print(sorted({{name.split(".")[1] for name in sys.modules if name.startswith("specforce.")}} - {{"triton_kernels"}}))
for name in hidden:
    del sys.modules[name]
sys.modules["numpy"] = numpy
import specforce.cli
print([name for name in {EXTRAS.split()} if name in sys.modules])
"""


def test_the_ops_load_nothing_else_of_ours_and_the_commands_no_extra():
    result = python("-c", SCRIPT)
    assert result.stdout.splitlines() == ["['ops', 'utils']", "[]"], result.stderr
