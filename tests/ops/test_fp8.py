"""The operators of FP8 linear layers, against float64 and against torch's own e4m3."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, assert_near, ints, randn, strided
from torch import nn

from specforce.ops.linear import Fp8Linear, Fp8Rows
from specforce.ops.testing import references
from specforce.ops.testing.cases import relative_error

pytestmark = pytest.mark.quick
OPS = torch.ops.specforce
ALL_VALUES = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()  # 0 to 448


def assert_quantised(values, scales, exact, slack=1e-5):
    """Each row's peak maps to 448, and each value is the nearest that e4m3 has, but for `slack`."""
    assert_near(scales, exact.abs().amax(-1, keepdim=True) / 448, max(slack, 1e-5))
    wanted = exact / scales.double()
    best = (wanted.abs()[..., None] - ALL_VALUES.to(DEVICE)).abs().amin(-1)
    assert ((values.double() - wanted).abs() <= best + slack * (wanted.abs() + 1)).all()


def test_every_value_and_every_tie_rounds_as_torch_does(backend):
    ties = (ALL_VALUES[1:] + ALL_VALUES[:-1]) / 2
    row = torch.cat([ALL_VALUES, ties, ties * 1.001, ties * 0.999]).float().to(DEVICE)
    x = torch.cat([row, -row]).view(1, 1, -1)
    values, scales = OPS.quantise_rows(x, False, backend)
    assert torch.equal(values.view(torch.uint8), x.to(torch.float8_e4m3fn).view(torch.uint8))
    assert scales.item() == pytest.approx(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gelu", [False, True])
def test_rows_of_any_size(backend, dtype, gelu):
    x = (randn(2, 5, 70) * torch.logspace(-2, 3, 5, device=DEVICE)[:, None]).to(dtype)
    exact = F.gelu(x.double(), approximate="tanh") if gelu else x.double()
    slack = 2 * torch.finfo(dtype).eps + 1e-5 if gelu else 1e-5
    assert_quantised(*OPS.quantise_rows(strided(x), gelu, backend), exact, slack)


def test_zeros_stay_zeros_and_nan_stays_in_its_row(backend):
    x = randn(1, 3, 32)
    x[0, 0], x[0, 1, 5] = 0, torch.nan
    layer = Fp8Linear(nn.Linear(32, 16, device=DEVICE).requires_grad_(False))
    out = layer.multiply(Fp8Rows(*OPS.quantise_rows(x, False, backend)), backend)[0]
    assert torch.equal(out[0], layer.bias) and out[1].isnan().all() and out[2].isfinite().all()
    assert layer(x[:, :0]).shape == (1, 0, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_norm(backend, dtype):
    x, update = randn(2, 1, 6, 48, dtype=dtype)
    tables, segments = randn(3, 2, 48), ints([[0, 0, 1, 1, 1, 1]])
    total, values, scales = OPS.residual_norm_fp8(x, update, *tables, segments, 1e-6, backend)
    expected_total, _ = references.residual_norm(x, update, *tables, segments=segments)
    _, normed = references.residual_norm(total, None, None, *tables[1:], segments=segments)
    assert_near(total, expected_total)
    assert_quantised(values, scales, normed, 2 * torch.finfo(dtype).eps + 1e-5)


def test_a_float32_stream_beside_narrow_branches(backend):
    x, update, tables = randn(1, 6, 48), randn(1, 6, 48, dtype=torch.bfloat16), randn(3, 2, 48)
    arguments = x, update, *tables, ints([[0, 0, 1, 1, 1, 1]])
    total, normed = OPS.residual_norm(*arguments, 1e-6, backend)
    assert (total.dtype, normed.dtype) == (torch.float32, torch.bfloat16)
    for got, want in zip((total, normed), references.residual_norm(*arguments), strict=True):
        assert_near(got, want)
    assert_quantised(*OPS.residual_norm_fp8(*arguments, 1e-6, backend)[1:], normed.double(), 1e-4)
    torch.library.opcheck(OPS.residual_norm.default, (*arguments, 1e-6, backend), test_utils="test_faketensor")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_product(dtype):
    native = nn.Linear(256, 48, device=DEVICE, dtype=dtype).requires_grad_(False)
    layer, x = Fp8Linear(native), randn(1, 40, 256, dtype=dtype)
    values, scales = OPS.quantise_rows(x, False, "auto")
    weight = layer.weight.double() * layer.weight_scale.double().T
    assert_near(layer(x), (values.double() * scales) @ weight.T + native.bias)
    assert 0.02 < relative_error(layer(x), native(x).double()) < 0.05  # e4m3 loses 3.7 % of a product


def test_a_row_does_not_depend_on_the_others(backend):
    x = randn(1, 9, 64)
    x[0, 0] *= 1e4
    layer = Fp8Linear(nn.Linear(64, 32, device=DEVICE).requires_grad_(False))
    together, alone = (Fp8Rows(*OPS.quantise_rows(rows, True, backend)) for rows in (x, x[:, 3:5]))
    assert torch.equal(together.values[:, 3:5].float(), alone.values.float())
    assert_near(layer.multiply(together, backend)[:, 3:5], layer.multiply(alone, backend), 1e-6)


def test_opcheck(seeded_and_poisoned, backend):
    seeded_and_poisoned.undo()
    x, table = randn(1, 5, 32), randn(1, 32)
    layer = Fp8Linear(nn.Linear(32, 16, device=DEVICE).requires_grad_(False))
    product = (*OPS.quantise_rows(x, False, backend), layer.weight, layer.weight_scale, layer.bias, backend)
    for operator, arguments in [
        (OPS.quantise_rows, (x, True, backend)),
        (OPS.residual_norm_fp8, (x, x, table, table, table, None, 1e-6, backend)),
        (OPS.scaled_linear, product),
    ]:
        assert torch.library.opcheck(operator.default, arguments, test_utils="test_faketensor")
