"""What every op promises beside its values: registration, compilation, and refusing bad input before any write."""

import pytest
import torch
from support import DEVICE, ints, python, randn, thorough
from torch.utils._python_dispatch import TorchDispatchMode

from specforce import ops
from specforce.bench import kernel_cases
from specforce.ops.backends import IMPLEMENTATIONS
from specforce.ops.testing.cases import WRITTEN

SMALL = [case for case in reversed(kernel_cases("small")) if case.id.endswith(("/100", "/11"))]
CASES = {case.op: case for case in SMALL if case.op in ops.__all__}
ON_BACKENDS = [
    (op, name)
    for op, case in CASES.items()
    for name in case.backends
    if name == "torch" or (name == "triton" and "int8" not in op)  # which has no kernel for the interpreter
]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "specforce":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def unpoisoned(seeded_and_poisoned):
    seeded_and_poisoned.undo()  # the compiler cannot trace the patched allocators


def test_every_public_op_is_registered_and_has_a_case():
    assert (
        set(CASES)
        == {name for name in ops.__all__ if name.islower()} - {"attention_choice", "register_attention"}
        <= {*IMPLEMENTATIONS, "merged_attention"}  # which is a sequence of other ops
    )


@pytest.mark.parametrize("op, backend", [thorough(op, name, unless=name == "torch") for op, name in ON_BACKENDS])
def test_opcheck_and_fullgraph(unpoisoned, op, backend):
    case = CASES[op]
    inputs = case.inputs(DEVICE)
    with Calls() as seen:
        case.run(inputs, backend)
    operator, args = seen.calls[-1]
    assert len(seen.calls) == (4 if op == "merged_attention" else 1)
    if op == "int8_cached_attention":
        args = (*args[:2], args[2].view(torch.uint8), *args[3:])  # opcheck cannot compare e4m3
    if backend == "triton":  # the compiler sees only an operator's schema and its fake, whichever backend runs
        torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))
        return
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}

    torch.compiler.reset()
    inputs = case.inputs(DEVICE)
    expected, options = case.reference(inputs), {"backend": backend} if len(case.backends) > 1 else {}
    compiled = torch.compile(getattr(ops, op), fullgraph=True, backend="aot_eager")
    case.check(case.outputs(inputs, compiled(**inputs, **options)), expected)


def test_opcheck_of_the_engines_own_operators(unpoisoned, backend):
    packed = randn(1, 5, 2, 32), randn(2, 9, 2, 32), randn(2, 9, 2, 32), ints([9, 4]), ints([2, 3]), None, backend
    between = randn(8), None, randn(8), None, randn(1, 2, 2, 3, 8), randn(1, 4, 2, 3, 8)
    gelu = randn(5, 8), randn(16, 8), randn(16), randn(5, 16), backend
    for name, args in [
        ("segment_attention", (*packed, None, None, None)),
        ("segment_attention", (*packed, randn(1, 5, 2, 32), None, None)),
        ("cross_attention", (packed[0], randn(64), *packed[1:5], randn(2), 1e-6, randn(1, 5, 2, 32), backend)),
        ("causal_norm_silu", (list(randn(4, 1, 2, 3, 8)), *between, False, True, True, backend)),
        ("linear_gelu", gelu),
        ("compact", (randn(2, 9) > 0, backend)),
    ]:
        assert set(torch.library.opcheck(getattr(torch.ops.specforce, name).default, args).values()) == {"SUCCESS"}


def test_new_thresholds_counts_and_sigmas_compile_nothing(unpoisoned):
    def step(scores, x, draft, flow, level, count):
        ops.draft_update(x, draft, flow, ints([[0, 2]]), level, euler=True, next_sigma=level / 2)
        return ops.commit(scores, scores > -9, level).count, ops.commit_top_k(scores, scores > -9, count).count

    for wrap in (lambda x: x, lambda x: torch.tensor(x, device=DEVICE)):
        torch.compiler.reset()
        compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
        for count in range(2, 6):  # Python's numbers become dynamic at their second value
            arguments = randn(1, 1, 3, 4), *(randn(1, n, 4) for n in (3, 3, 2))
            copies = [x.clone() for x in arguments]
            with torch.compiler.set_stance("fail_on_recompile" if count > 3 else "default"):
                got = compiled(*arguments, wrap(count / 16), wrap(count))
            torch.testing.assert_close((got, *arguments), (step(*copies, count / 16, count), *copies))


@pytest.mark.thorough
def test_inductor_keeps_the_cache_write_for_any_row_count(unpoisoned):
    def layer(q, k, v, k_cache, v_cache, slots, positions, kv_len):
        q = ops.qk_rope_kv_write(q, k, v, k_cache, v_cache, slots, *ops.rope_angles(positions, 32))
        return ops.active_attention(q, k_cache, v_cache, kv_len)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for N in (3, 5):
        rows, where = [randn(1, N, 2, 32) for _ in "qkv"], (ints([range(N)]), ints([[[1, 2, 3]] * N]), N + 2)
        caches = [randn(1, 9, 2, 32) for _ in "kv"]
        copies = [cache.clone() for cache in caches]
        assert torch.equal(compiled(*rows, *caches, *where), layer(*rows, *copies, *where))
        assert all(map(torch.equal, caches, copies))


@pytest.mark.parametrize("op", sorted(set(CASES) - {"commit", "commit_top_k", "compact", "rope_angles", "spec_verify"}))
def test_a_backward_pass_raises(op):
    inputs = CASES[op].inputs(DEVICE)
    source = inputs[{"draft_update": "flow", "project_heads": "matrices"}.get(op, next(iter(inputs)))]
    (source[-1] if op == "merge_attention" else source).requires_grad_()
    raising = "(active_attention|qk_rope_kv_write)" if op == "merged_attention" else op
    for output in CASES[op].run(inputs):
        with pytest.raises(RuntimeError, match=f"{raising} is for inference"):
            output.sum().backward()


FAULTS = {
    "rank": lambda x: x[None],
    "dtype": lambda x: x.to(torch.complex64),
    "device": lambda x: x.to("meta"),
    "batch": lambda x: torch.cat([x, x]),
    "type": lambda x: x.tolist() if x.numel() < 9 else "text",
}


@pytest.mark.quick
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("op", sorted(set(CASES) - {"merge_attention"}))  # its lists have a test of their own
def test_each_bad_argument_is_refused_before_any_work(op, fault):
    inputs = CASES[op].inputs(DEVICE)
    tensors = [name for name, x in inputs.items() if torch.is_tensor(x)]
    harmless = {
        ("gather_rows", "x", "dtype"),
        ("gather_rows", "x", "rank"),
        ("rms_norm", "x", "batch"),
        ("rotate_keys", "k", "batch"),
        ("kv_refresh", "index", "batch"),
        ("varlen_attention", "cu_seqlens_q", "type"),
    }
    for name in tensors:
        if (op, name, fault) in harmless or (len(inputs.keys() - {"head_dim"}) == 1 and fault in ("device", "batch")):
            assert CASES[op].run({**inputs, name: FAULTS[fault](inputs[name])})
            continue
        if (op, name, fault) == ("varlen_attention", "q", "batch"):
            continue  # only the offsets' values show it, and the operator checks those
        with Calls() as seen, pytest.raises((ValueError, TypeError)) as error:
            CASES[op].run({**inputs, name: FAULTS[fault](inputs[name])})
        assert not seen.calls and "got" in str(error.value)
        # Sizes are learnt from the first arguments, so a fault in one of those shows in the next.
        assert name in str(error.value) or (
            fault in ("batch", "rank") and name in (*tensors[:2], "q", "k_cache", "out")
        )


OUTS = {"active_attention": "out", "masked_attention": "out", "varlen_attention": "out", "scatter_rows": "out"}
WRITES = [
    *OUTS.items(),
    *((op, "out") for op in ("draft_scores", "norm_silu", "clamp_pixels")),
    *((op, name) for op, names in WRITTEN.items() if op in CASES for name in names),
]


@pytest.mark.quick
@pytest.mark.parametrize("op, name", WRITES)
def test_what_is_written_overlaps_neither_itself_nor_an_input(op, name):
    inputs = CASES[op].inputs(DEVICE)
    like = inputs[name] if name in inputs else CASES[op].run(inputs)[0]
    windows = like.new_zeros(like.numel()).as_strided(like.shape, [1] * like.ndim)
    with pytest.raises(ValueError, match=f"{name} is written in place, so it must not be expanded or overlap itself"):
        CASES[op].run(inputs | {name: windows})

    other, x = next((key, x) for key, x in inputs.items() if key != name and x.is_floating_point())
    memory = torch.zeros(x.nbytes + like.nbytes, dtype=torch.uint8, device=DEVICE)
    shared = {key: memory[: y.nbytes].view(y.dtype).view(y.shape) for key, y in ((name, like), (other, x))}
    with pytest.raises(ValueError, match="must share no memory with"):
        CASES[op].run(inputs | shared)


@pytest.mark.parametrize(
    "op, change, message",
    [
        ("active_attention", {"kv_len": 1441}, r"kv_len must be in \[0, S=1440\]; got 1441"),
        ("active_attention", {"kv_len": 2.0}, "kv_len must be an integer; got 2.0"),
        ("active_attention", {"softmax_scale": torch.nan}, "softmax_scale must be finite"),
        (
            "active_attention",
            {"v_cache": randn(1, 3, 1440, 64)},
            r"v_cache must be \[B=1, S=1440, Hkv=3, D=64\]; got \[1, 3,",
        ),
        (
            "kv_write",
            {"v_cache": randn(1, 1440, 3, 64)},
            "v_cache must have the dtype of k, k_cache, torch.bfloat16",
        ),
        ("kv_write", {"k_cache": randn(1, 1, 3, 64).bfloat16().expand(1, 1440, 3, 64)}, "must not be expanded"),
        ("draft_scores", {"draft": randn(1, 16, 3, 11, 20)}, "even height and width"),
        ("draft_scores", {"radius": -1}, "radius must be at least 0"),
        ("draft_update", {"noise": None}, "noise and next_sigma go together"),
        ("residual_norm", {"update": None}, "gate scales update"),
        ("rms_norm", {"x": randn(1, 1, 16385), "weight": randn(16385)}, "1 to 16384 values"),
        ("commit", {"threshold": torch.nan}, "threshold must be a number"),
        ("rope_angles", {"head_dim": 7}, "head_dim must be a positive even integer"),
    ],
)
def test_errors_say_what_came_and_what_was_expected(op, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[op].run(CASES[op].inputs(DEVICE) | change)


@pytest.mark.parametrize("op", [op for op, backend in ON_BACKENDS if backend == "triton"])
def test_an_unknown_backend_is_refused(op):
    with pytest.raises(ValueError, match=r"backend must be one of auto, triton, torch.*got 'flash'"):
        getattr(ops, op)(**CASES[op].inputs(DEVICE), backend="flash")


@pytest.mark.parametrize(
    "setup, cause",
    [thorough("", "TRITON_INTERPRET=1"), ("sys.modules['triton'] = None", "Triton does not import")],
)
def test_a_named_backend_never_falls_back(setup, cause):
    script = f"""
import sys
{setup}
sys.modules.update(safetensors=None, tqdm=None)
import torch
from specforce import ops
assert {{name.split('.')[1] for name in sys.modules if name.startswith('specforce.')}} <= {{'ops', 'utils'}}
print(ops.smooth_scores(torch.ones(1, 1, 1, 1)).round().item())
ops.smooth_scores(torch.ones(1, 1, 1, 1), backend="triton")
"""
    result = python("-c", script)
    assert result.stdout == "1.0\n"
    assert "backend='triton' cannot run" in result.stderr and cause in result.stderr
