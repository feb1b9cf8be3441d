"""The kernel cases that other suites import."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, python, thorough

from specforce import ops
from specforce.bench import kernel_cases, time_kernel
from specforce.ops.testing import cold_timer

SMALL = kernel_cases("small")


def test_ids_and_work_are_stable():
    cases = {case.id: case for case in kernel_cases()}
    attention = cases["active_attention/wan-1.3b/100"]
    assert (len(cases), attention.flops, attention.bytes) == (148, 4 * 4680 * 18720 * 1536, 4 * 1536 * (4680 + 18720))
    assert cases["active_attention.ranges/wan-1.3b/100"].flops == 4 * 4680 * 8580 * 1536
    assert "hopper" in cases["segment_attention/wan-1.3b/11"].backends
    assert pickle.loads(pickle.dumps(attention)) == attention and kernel_cases(heads=12) == kernel_cases()


def faults(output, changed):
    """The output without one row, head or frame of those that the op should have changed."""
    place = changed.nonzero()[-1].tolist()
    axes = range(1, max(output.ndim - 1, 2)) if output.ndim > 1 else [0]
    for axis in axes:
        yield (slice(None),) * axis + (place[axis],)
    if output.ndim > 2:
        yield tuple(place[:-1])


def assert_fails_wrong_kernels(case):
    inputs, before = case.inputs(DEVICE), pickle.loads(pickle.dumps(case)).inputs(DEVICE)
    assert all(torch.equal(x.float(), before[name].float()) for name, x in inputs.items() if torch.is_tensor(x))
    expected = case.reference(inputs)
    outputs = case.run(inputs, "torch")
    case.check(outputs, expected)

    wrong = [outputs[:-1]]
    for i, output in enumerate(outputs):
        written = [before[name] for name, x in inputs.items() if x is output]
        output = output.double() if output.is_floating_point() else output
        undone = written[0].double() if written else torch.zeros_like(output)
        if (output != undone).any():
            for place in faults(output, output != undone):
                dropped = output.clone()
                dropped[place] = undone[place]
                wrong.append((*outputs[:i], dropped, *outputs[i + 1 :]))
    if case.op.endswith("attention") and case.op != "merge_attention":
        wrong.append(without_a_block(case, before))
    assert len(wrong) > 1
    for outputs in wrong:
        with pytest.raises(AssertionError, match=case.id):
            case.check(outputs, expected)


def without_a_block(case, inputs):
    """Return the output of a kernel that skips the last 128 keys."""
    if case.op == "cross_attention":  # which has fewer
        return case.run(inputs | {"kv_len": inputs["kv_len"] - 16}, "torch")
    if case.op == "merged_attention":
        return case.run(inputs | {"kv_len": inputs["k_cache"].shape[1] - 128}, "torch")
    if "cache" in inputs:
        return case.run(inputs | {"kv_len": inputs["cache"].keys[0].shape[1] - 128}, "torch")
    return case.run(inputs | {x: inputs[x][:, :-128] for x in ("k", "v", "k_cache", "v_cache") if x in inputs}, "torch")


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.id)
def test_a_dropped_head_row_block_or_output_fails(case):
    assert_fails_wrong_kernels(case)


LEAST_VISIBLE = ("kv_write/0", "active_attention/0", "int8_cached_attention/11")
FULL = [case for case in kernel_cases() if case.id.replace("/wan-1.3b", "") in LEAST_VISIBLE]


@pytest.mark.parametrize("case", [*map(thorough, FULL)], ids=lambda case: case.id)
def test_the_same_at_full_size(case):
    assert_fails_wrong_kernels(case)


def test_unwritten_heads_of_a_single_row_fail_in_a_full_cache():
    (case,) = (case for case in kernel_cases(head_dim=16) if case.op == "kv_write" and case.id.endswith("/0"))
    inputs = case.inputs(DEVICE)
    expected = case.reference(inputs)
    ops.kv_write(**{name: x[:, :, 3:] if x.ndim == 4 else x for name, x in inputs.items()})
    with pytest.raises(AssertionError):
        case.check(case.outputs(inputs, None), expected)


@pytest.mark.parametrize(
    "changes, name",
    [
        (
            {"heads": 5, "dtype": torch.float16, "keys": 77, "chunk": [2, 3, 5]},
            "chunk=2x3x5,keys=77,heads=5,dtype=float16",
        ),
        (
            {"heads": 1, "head_dim": 8, "chunk": (1, 1, 2), "dtype": torch.float32},
            "chunk=1x1x2,heads=1,head_dim=8,dtype=float32",
        ),
    ],
)
def test_other_shapes_and_dtypes(changes, name):
    cases = [case for case in kernel_cases("small", **changes) if case.id.endswith(f"/small,{name}/100")]
    assert {case.op for case in cases} == {case.op for case in SMALL}
    for case in cases:
        inputs = case.inputs(DEVICE)
        expected = case.reference(inputs)
        case.check(case.run(inputs), expected)


@pytest.mark.parametrize("case", [case for case in SMALL if case.id.endswith("/100")], ids=lambda case: case.id)
def test_a_case_names_what_it_mutates_and_passes_after_a_reset(case):
    inputs, first = case.inputs(DEVICE), case.inputs(DEVICE)
    expected = case.reference(inputs)
    case.run(inputs, "torch")
    changed = {name for name, x in inputs.items() if torch.is_tensor(x) and not x.double().equal(first[name].double())}
    assert changed == set(case.mutates) - {"scales", "extremes"}  # which have settled
    case.run(inputs, "torch")
    case.reset(inputs)
    assert all(inputs[name].double().equal(first[name].double()) for name in case.mutates)
    case.check(case.run(inputs, "torch"), expected)


@pytest.mark.parametrize("changes", [{"batch": 3}, {"rows": 200, "batch": 2}])
def test_a_batch_and_a_count_of_rows(changes):
    cases = [case for case in kernel_cases("small", keys=300, **changes) if "rows" in changes or case.id[-4:] == "/100"]
    assert "rows" in changes or {case.name for case in cases} == {case.name for case in SMALL}
    for case in cases:
        inputs = case.inputs(DEVICE)
        expected = case.reference(inputs)
        case.check(case.run(inputs), expected)
    (attention,) = (case for case in cases if case.name == "active_attention")
    batch, rows = changes["batch"], changes.get("rows", 180)
    assert attention.inputs()["q"].shape == (batch, rows, 3, 64) and attention.flops == 4 * batch * rows * 300 * 192


def test_the_14b_shape():
    cases = {case.id: case for case in kernel_cases("wan-14b")}
    assert cases["gemm.down/wan-14b/100"].flops == 2 * 4680 * 13824 * 5120


@pytest.mark.parametrize("name", ["active_attention", "commit", "int8_cached_attention", "int8_write", "gemm"])
def test_the_available_backends_run_and_the_others_raise(name):
    case = next(case for case in SMALL if case.id == f"{name}/small/100")
    for backend in case.backends:
        inputs = case.inputs(DEVICE)
        expected = case.reference(inputs)
        if backend in case.available(DEVICE):
            case.check(case.run(inputs, backend), expected)
        else:
            with pytest.raises(RuntimeError):
                case.run(inputs, backend)


def test_time_kernel_gives_the_median_without_the_first_call(monkeypatch):
    clock = [0]
    costs = iter([100, 1, 50, 2])
    monkeypatch.setattr(cold_timer, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    assert time_kernel(lambda: clock.append(next(costs)), "cpu", rounds=3) == 2


@pytest.mark.parametrize(
    "changes",
    [
        {"batch": 0},
        {"rows": 0},
        {"rows": 1 << 30},
        {"head": 4},
        {"heads": 0},
        {"head_dim": 7},
        {"chunk": (3, 3)},
        {"dtype": "half"},
    ],
)
def test_a_bad_shape_is_named(changes):
    with pytest.raises((ValueError, TypeError), match=next(iter(changes))):
        kernel_cases(**changes)


@pytest.mark.thorough
def test_cases_import_without_a_test_framework():
    script = "import sys; sys.modules.update(pytest=None, scipy=None); from specforce.bench import kernel_cases"
    assert python("-c", f"{script}; print(len(kernel_cases()))").stdout == "148\n"
