"""Holding signals back."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = signal.valid_signals()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, SIGTERM and every Python signal handler until the block ends, so nothing is half written."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    numbers = [number for number in SIGNALS if callable(signal.getsignal(number))]
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        numbers.append(signal.SIGTERM)
    handlers = {number: signal.signal(number, lambda number, frame: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for held in dict.fromkeys(caught):
            signal.raise_signal(held)
