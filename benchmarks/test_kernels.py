"""Each kernel beside its peers, from one row to 100 % active: the 1.3B shapes on a GPU, small ones on a CPU."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import peers
import pytest
import torch
from measure import DEVICE, ON_CARD, peaks

from specforce import ops
from specforce.bench import Case, kernel_cases
from specforce.jobs.environment import backend_name
from specforce.ops.attention import cudnn, int8
from specforce.ops.attention.cudnn import rank_splits
from specforce.ops.attention.hopper import device_problem
from specforce.ops.backends import extension_problem, triton_problem
from specforce.ops.testing.cases import INT8_TOLERANCE, PLAIN_PYTORCH
from specforce.ops.testing.timing import time_call
from specforce.ops.tuning import BUCKET, bucket, tuning_for

OTHERS = {"active_attention": ("int8",), "scaled_linear": ("auto",)}


class DeviceClock:
    """pytest-benchmark's timer. It moves only by the device time of the timed calls."""

    seconds = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.seconds


def choice_text(choice: Any) -> str | None:
    if choice is None:
        return None
    return f"{choice.backend}, {choice.splits} splits" if choice.splits else choice.backend


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    rehearse = metafunc.config.getoption("rehearse")
    cases = kernel_cases("wan-1.3b" if ON_CARD and not rehearse else "small")
    cases = [case for case in cases if not rehearse or case.id.endswith("/100") or case.op == "active_attention"]
    pairs = []
    for case in cases:
        if case.form:  # the peers take only an op's usual arguments
            pairs += [(case, name) for name in case.backends if not rehearse or case.id.endswith("/100")]
            continue
        if case.op == "active_attention":
            pairs.append((case, "auto"))
        names = (*case.backends, *peers.names(case.op), *OTHERS.get(case.op, ()))
        is_repeat = rehearse and not case.id.endswith("/100")  # then only what the targets need
        pairs += [(case, name) for name in (("triton", "sdpa-flash") if is_repeat else names)]
    pairs.sort(key=lambda pair: pair[1] in ("compiled", "flex"))  # compiling is slow: a run cut short keeps the rest
    metafunc.parametrize("case, name", pairs, ids=[f"{case.id}-{name}" for case, name in pairs])


@lru_cache(maxsize=1)
def prepared(case: Case) -> tuple[dict[str, Any], tuple[torch.Tensor, ...]]:
    inputs = case.inputs(DEVICE)
    return inputs, case.reference(inputs)


@pytest.mark.benchmark(timer=DeviceClock.read)
@torch.inference_mode()
def test_kernel(benchmark: Any, report: Callable[..., None], rehearse: bool, case: Case, name: str) -> None:
    problems = {
        "triton": int8.device_problem(DEVICE) if "int8" in case.op else triton_problem(DEVICE),
        "cuda": extension_problem(DEVICE),
        "cudnn": not ON_CARD and "needs a GPU",
        "hopper": device_problem(DEVICE),
        "int8": ON_CARD and int8.device_problem(DEVICE),  # a CPU runs its definition
    }
    if rehearse and ON_CARD:  # which may be a stand-in that runs only operators
        problems |= dict.fromkeys(("cudnn", "flex"), "it launches kernels outside any operator")
    if problem := problems.get(name):
        pytest.skip(problem)
    original, expected = prepared(case)
    inputs = {key: x.clone() if torch.is_tensor(x) else x for key, x in original.items()}
    if name in ("int8", "sage"):
        case = replace(case, tolerance=INT8_TOLERANCE)
    if name == "int8":
        cache = ops.Int8KV(inputs["k_cache"], inputs["v_cache"])
        call = partial(ops.int8_cached_attention, inputs["q"], cache, backend="triton" if ON_CARD else "torch")
    elif name == "cudnn":  # q as the engine's cache write leaves it, so that no copy is timed
        q, k, v = inputs["q"], inputs["k_cache"], inputs["v_cache"]
        tiles = q.shape[2] * bucket(q.shape[1]) // BUCKET
        splits = ops.attention_choice(**inputs).splits or rank_splits(tiles, k.shape[1], tuning_for(DEVICE).sms)[0]
        call = partial(cudnn.attend_copies, cudnn.padded_copies(q, splits), k, v, q.shape[3] ** -0.5, q.shape[1])
    elif name in ("auto", *case.backends):
        op = getattr(ops, case.op)
        options = {} if case.op in PLAIN_PYTORCH else {"backend": name}

        def call() -> Any:
            return op(**inputs, **options)
    else:
        try:
            call = peers.peer(case.op, name, inputs, "eager" if rehearse else "inductor")
        except peers.UnavailableError as error:
            pytest.skip(str(error))

    results = [call()]
    times = []

    def restore() -> None:
        for key, x in original.items():
            if torch.is_tensor(x):
                inputs[key].copy_(x)

    def timed() -> None:
        results.clear()
        times.append(time_call(lambda: results.append(call()), DEVICE))
        DeviceClock.seconds += times[-1][0]

    benchmark.group = case.id
    rounds = 20 if ON_CARD else 5
    benchmark.pedantic(timed, setup=restore, rounds=1 if rehearse else rounds)
    error = case.check(case.outputs(inputs, results[0]), expected)

    seconds, host = (statistics.median(column) for column in zip(*times, strict=True))
    tflops = case.flops / seconds / 1e12
    gbps = case.bytes / seconds / 1e9
    picked = ops.attention_choice(**inputs) if name == "auto" and case.op == "active_attention" else None
    report(
        "kernels",
        case=case.id,
        implementation=backend_name(name),
        picked=choice_text(picked),
        device_us=1e6 * seconds,
        host_us=1e6 * host,
        tflops=tflops or None,
        of_matmul_peak=tflops / peaks(rehearse)["tflops"] or None,
        gbps=gbps,
        of_copy_peak=gbps / peaks(rehearse)["gbps"],
        error=error,
    )
