"""Every public name and flag of the release is still there."""

import importlib
import json
import re

import pytest
from stored import THIRD
from support import status

RELEASED = json.loads((THIRD / "surface.json").read_text())


@pytest.mark.parametrize("module", RELEASED["names"])
def test_the_names(module):
    today = importlib.import_module(module)
    for name in RELEASED["names"][module].split():
        assert name in today.__all__ and hasattr(today, name), name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_the_flags(command, capsys):
    assert status(command, "--help") == 0
    assert set(RELEASED["flags"][command].split()) <= set(re.findall(r"--?[a-z][-a-z0-9]*", capsys.readouterr().out))
