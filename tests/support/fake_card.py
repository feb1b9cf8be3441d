"""The launcher that runs Python with a simulated H100."""

import pytest
import torch

from support import ROOT

FAKE_CARD = ROOT / "tests/tools/fake-cuda/run"
needs_fake_card = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13."), reason="fake-cuda needs a CUDA 13 build of torch"
)
