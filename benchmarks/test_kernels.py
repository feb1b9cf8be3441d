"""Each kernel beside its baselines, from one row to 100 % active: the 1.3B shapes on a GPU, small ones on a CPU."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import peers
import pytest
import torch
from measure import DEVICE, ON_GPU, peaks

from specforce import ops
from specforce.bench import Case, kernel_cases
from specforce.jobs.environment import backend_name
from specforce.ops.attention import cudnn, int8
from specforce.ops.attention.cudnn import rank_splits
from specforce.ops.testing.cases import INT8_TOLERANCE, ON_CUBLAS, PLAIN_PYTORCH
from specforce.ops.testing.cold_timer import time_call
from specforce.ops.testing.timing import standard_error
from specforce.ops.tuning import BUCKET, bucket, tuning_for

OTHERS = {"active_attention": ("int8",), **dict.fromkeys(ON_CUBLAS, ("auto",))}


class DeviceClock:
    """pytest-benchmark's timer. It moves only by the device time of the timed calls."""

    seconds = 0.0

    @classmethod
    def read(cls) -> float:
        cls.seconds += 1e-9  # pytest-benchmark finds a timer's precision by waiting for it to tick
        return cls.seconds


def choice_text(choice: Any) -> str | None:
    if choice is None:
        return None
    return f"{choice.backend}, {choice.splits} splits" if choice.splits else choice.backend


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    rehearse = metafunc.config.getoption("rehearse")
    option = metafunc.config.getoption
    shape = option("shape") or ("wan-1.3b" if ON_GPU and not rehearse else "small")
    cases = kernel_cases(shape, batch=option("batch"), rows=option("rows"))
    cases = [case for case in cases if not rehearse or case.id.endswith("/100") or case.op == "active_attention"]
    pairs = []
    for case in cases:
        if case.form:  # the baselines take only an op's usual arguments
            names = (*case.backends, "auto") if case.op in ON_CUBLAS else case.backends
            pairs += [(case, name) for name in names if not rehearse or case.id.endswith("/100")]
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
    problems = {name: case.problem(name, DEVICE) for name in case.backends}
    if ON_GPU:  # a CPU runs the reference implementation
        problems["int8"] = int8.device_problem(DEVICE)
    if rehearse and ON_GPU:  # the GPU may be a stand-in that runs only operators
        problems |= dict.fromkeys(("cudnn", "flex"), "it launches kernels outside any operator")
    if problem := problems.get(name):
        pytest.skip(problem)
    original, expected = prepared(case)
    inputs = {key: x.clone() if torch.is_tensor(x) else x for key, x in original.items()}
    if name in ("int8", "sage"):
        case = replace(case, tolerance=INT8_TOLERANCE)
    if name == "int8":
        cache = ops.Int8KV(inputs["k_cache"], inputs["v_cache"])
        call = partial(ops.int8_cached_attention, inputs["q"], cache, backend="triton" if ON_GPU else "torch")
    elif name == "cudnn":  # q as the engine's cache write leaves it, so that no copy is timed
        q, k, v = inputs["q"], inputs["k_cache"], inputs["v_cache"]
        tiles = q.shape[2] * bucket(q.shape[1]) // BUCKET
        by_rule = rank_splits(tiles, k.shape[1], tuning_for(DEVICE).sms)[0] if len(q) == 1 else 1
        splits = ops.attention_choice(**inputs).splits or by_rule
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

    def timed() -> None:
        case.reset(inputs)
        results.clear()
        times.append(time_call(lambda: results.append(call()), DEVICE))
        DeviceClock.seconds += times[-1][0]

    benchmark.group = case.id
    if rehearse:
        benchmark.pedantic(timed)
    else:
        benchmark(timed)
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
        device_us_error=standard_error([1e6 * device for device, _ in times]),
        host_us=1e6 * host,
        tflops=tflops or None,
        of_matmul_peak=tflops / peaks(rehearse).tflops or None,
        gbps=gbps,
        of_copy_peak=gbps / 1e3 / peaks(rehearse).terabytes_a_second,
        error=error,
    )
