"""Options and results of the benchmark suites: `pytest benchmarks`."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from measure import DEVICE, ON_GPU

import specforce
from specforce.jobs.environment import device_name
from specforce.models.families import random_model
from specforce.models.wan.network import Wan, WanConfig
from specforce.ops.testing.cases import SHAPES
from specforce.utils.report import titled_table

ROWS: dict[str, list[dict[str, Any]]] = defaultdict(list)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, help="add each result to this file as a line of JSON, as it comes")
    parser.addoption(
        "--shape", choices=SHAPES, help="the kernel cases' shape (default: wan-1.3b on a GPU, and small on a CPU)"
    )
    parser.addoption("--batch", type=int, default=1, help="videos in each kernel case")
    parser.addoption("--rows", type=int, help="active rows in each kernel case (default: from one row to a chunk)")
    parser.addoption(
        "--rehearse", action="store_true", help="run every code path at toy sizes; the figures mean nothing"
    )


def pytest_configure() -> None:
    """Refuse to measure another copy of specforce, which would pass on a kernel that is broken here."""
    checkout = Path(__file__).resolve().parents[1]
    imported = Path(specforce.__file__).resolve().parent
    if imported != checkout / "specforce":
        raise pytest.UsageError(f"specforce comes from {imported}; run `python -m pytest benchmarks` in {checkout}")


@pytest.fixture
def rehearse(request: pytest.FixtureRequest) -> bool:
    return request.config.getoption("rehearse")


@pytest.fixture
def model(rehearse: bool) -> Wan:
    config = WanConfig(num_layers=30 if ON_GPU else 2)
    config = replace(config, dim=64, ffn_dim=64, num_heads=2, num_layers=1) if rehearse else config
    return random_model(config, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else torch.float32)


@pytest.fixture
def report(request: pytest.FixtureRequest, benchmark: Any) -> Callable[..., None]:
    """Record a row of the table `kind`. It also goes into pytest-benchmark's own JSON."""

    def record(kind: str, **row: Any) -> None:
        ROWS[kind].append(row)
        benchmark.extra_info.update(row)
        if path := request.config.getoption("results"):
            with path.open("a") as file:
                print(json.dumps({"version": 1, "kind": kind, "device": device_name(DEVICE), **row}), file=file)

    return record


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for kind, rows in ROWS.items():
        terminalreporter.section(f"{kind} on {device_name(DEVICE)}")
        terminalreporter.line(titled_table("", [("", row) for row in rows]))
