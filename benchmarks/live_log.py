"""A pytest plugin that logs each test as it starts, ends or fails, so that the log of a killed run names them."""

import re
from typing import Any

import pytest


class LiveLog:
    def __init__(self, terminal: Any) -> None:
        self.terminal = terminal

    def write(self, text: str) -> None:
        self.terminal.write(f"\n{text}\n", flush=True)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write(f"[started] {nodeid}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.write(f"[failed] {report.nodeid}\n{report.longreprtext}")

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.write(f"[ended] {nodeid}")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to their controller
        config.pluginmanager.register(LiveLog(config.pluginmanager.get_plugin("terminalreporter")))


def troubled_tests(log: str) -> dict[str, list[str]]:
    """Return the tests in a log that failed, and those that started and never ended."""
    started, ended, failed = (
        set(re.findall(rf"^\[{event}\] (.+)$", log, re.MULTILINE)) for event in ("started", "ended", "failed")
    )
    return {"failed": sorted(failed), "running": sorted(started - ended - failed)}
