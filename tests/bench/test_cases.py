"""The kernel cases that other suites import."""

import pytest
import torch
from support import DEVICE, python

from specforce.bench import kernel_cases


def test_cases_have_stable_ids_seeded_inputs_and_checks_that_fail():
    cases = {case.id: case for case in kernel_cases()}
    attention = cases["active_attention/wan-1.3b/100"]
    assert (len(cases), attention.flops, attention.bytes) == (99, 4 * 4680 * 18720 * 1536, 4 * 1536 * (4680 + 18720))
    for case in kernel_cases("small"):
        inputs, again = case.inputs(DEVICE), case.inputs(DEVICE)
        assert all(torch.equal(x, again[name]) for name, x in inputs.items() if torch.is_tensor(x))
        expected = case.reference(inputs)
        outputs = case.run(inputs, "torch")
        case.check(outputs, expected)
        with pytest.raises(AssertionError, match=case.id):
            case.check([torch.zeros_like(outputs[0]), *outputs[1:]], expected)


def test_cases_import_without_a_test_framework():
    script = "import sys; sys.modules.update(pytest=None, scipy=None); from specforce.bench import kernel_cases"
    assert python("-c", f"{script}; print(len(kernel_cases()))").stdout == "99\n"
