"""`auto` between our kernel and cuDNN, and the FLOP counts of both."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_near, ints, randn
from torch.backends import cuda
from torch.utils.flop_counter import FlopCounterMode

from specforce import ops
from specforce.ops import tuning
from specforce.ops.attention import cudnn
from specforce.ops.testing import references
from specforce.utils.arithmetic import cdiv, round_up

pytestmark = pytest.mark.quick
ENTRY = {"rows": 128, "heads": 2, "head_dim": 64, "keys": 600, "backend": "cudnn", "splits": 3}
TABLE = {**tuning.TABLE_FORMAT, "card": "a card", "entries": [ENTRY]}


def inputs(N, S, B=1, H=2):
    return [randn(B, n, H, 64, dtype=torch.bfloat16) for n in (N, S, S)]


@pytest.fixture
def table(tmp_path, monkeypatch, as_a_gpu):
    def write(content):
        (tmp_path / "table.json").write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")
        monkeypatch.setenv("SPECFORCE_ATTENTION_TABLE", str(tmp_path / "table.json"))

    return write


@pytest.mark.parametrize("B, N, splits", [(1, 128, 1), (2, 70, 1), (1, 1, 2), (1, 130, 5)])
def test_cudnn_with_padded_rows_and_split_keys(as_a_gpu, B, N, splits):
    q, k, v = inputs(N, 700, B)
    k[:, :100] *= 4  # so that the splits weigh very differently
    got = cudnn.attend_copies(cudnn.padded_copies(q, splits), k[:, :600], v[:, :600], 0.125, N)
    assert got.is_contiguous() and as_a_gpu == [(B * splits, round_up(N, 128), 600 // splits)]
    assert_near(got, *references.active_attention(q, k, v, 600))


def test_the_rule(as_a_gpu):
    q, k, v = inputs(1100, 2048, H=12)
    k[:, 2000:] = v[:, 2000:] = torch.nan
    assert ops.attention_choice(q, k, v, 2000).backend == "cudnn"
    assert_near(ops.active_attention(q, k, v, 2000), *references.active_attention(q, k, v, 2000))
    assert len(as_a_gpu) == 1
    for choice in (
        ops.attention_choice(q[:, :300], k, v),
        ops.attention_choice(q, k, v, 512),
        ops.attention_choice(q, k, v, ints([2000])),
        ops.attention_choice(q, k, v, q_len=ints([5])),
        ops.attention_choice(q, k, v, last_key_bias=1.0),
    ):
        assert choice.backend == "triton"


@pytest.mark.parametrize("rows, uneven", [(4680, True), (1536, True), (1408, False), (2816, False)])
def test_an_h100_splits_only_uneven_waves(rows, uneven):
    tiles = 12 * cdiv(rows, 128)
    splits = cudnn.rank_splits(tiles, 18720, 132)[0]
    waves = tiles * splits / 132
    assert (splits > 1) == uneven
    assert waves / math.ceil(waves) > 0.9


def test_a_measured_table_overrides_the_rule(as_a_gpu, table):
    table(TABLE)
    q, k, v = inputs(100, 600)
    assert ops.attention_choice(q, k, v) == ("cudnn", 3, "measured: table.json")
    assert_near(ops.active_attention(q, k, v), *references.active_attention(q, k, v))
    assert as_a_gpu == [(3, 128, 200)]
    assert ops.attention_choice(q[:, :64], k, v).backend == ops.attention_choice(q, k, v, 599).backend == "triton"


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 2}, "must be an attention table"),
        ({"card": "another"}, "a table of this GPU, a card; got one of another"),
        ({"entries": [ENTRY | {"splits": 7}]}, "splits that divide the keys"),
        ({"entries": [5]}, "each entry of"),
    ],
)
def test_a_bad_table_is_refused(table, change, message):
    table(TABLE | change)
    with pytest.raises(ValueError, match=message):
        ops.active_attention(*inputs(100, 600))


def test_cudnn_by_name_runs_or_raises():
    q, k, v = inputs(5, 600)
    with pytest.raises(ValueError, match="needs lengths on the host"):
        ops.active_attention(q, k, v, ints([3]), backend="cudnn")
    with pytest.raises(ValueError, match="needs lengths on the host"):
        ops.masked_attention(q, k, v, q[..., 0, 0] > 0, backend="cudnn")
    with pytest.raises(RuntimeError, match="backend='cudnn' cannot run"):
        ops.active_attention(q.float(), k.float(), v.float(), backend="cudnn")
    if DEVICE == "cuda":
        assert_near(ops.active_attention(q, k, v, backend="cudnn"), *references.active_attention(q, k, v))


def test_flops_count_real_rows_and_live_keys():
    def pairs(op, *args, **kwargs):
        with FlopCounterMode(display=False) as counter:
            op(*args, **kwargs)
        return counter.get_total_flops() / (4 * 2 * 64)

    q, k, v = inputs(5, 40, B=2)
    active = ints([[1, 0, 1, 0, 0], [0, 0, 0, 0, 1]]).bool()
    assert pairs(ops.active_attention, q, k, v, 30) == 2 * 5 * 30
    assert pairs(ops.active_attention, q, k, v, ints([40, 7]), q_len=ints([2, 3])) == 2 * 40 + 3 * 7
    assert pairs(ops.masked_attention, q, k, v, active, ints([10, 20])) == 2 * 10 + 20
    assert pairs(ops.masked_attention, *(x.to("meta") for x in (q, k, v, active))) == 2 * 5 * 40


def test_the_torch_backend_stays_off_cudnn(monkeypatch):
    """cuDNN would build a new cuDNN plan for every row count."""
    seen, sdpa = [], F.scaled_dot_product_attention
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: seen.append(cuda.cudnn_sdp_enabled()) or sdpa(*a, **k)
    )
    ops.active_attention(*inputs(5, 40), backend="torch")
    assert seen == [False] and cuda.cudnn_sdp_enabled()
