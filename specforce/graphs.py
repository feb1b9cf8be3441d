"""CUDA graphs for passes too small to hide their own launches."""

import gc
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .models.wan import Wan
from .ops.attention import KERNEL_HEADS
from .ops.backends import kernels, pick_backend

MAX_ROWS = 2048  # a larger pass of the 1.3B model should keep an H100 busy for longer than Python takes to launch it
Outputs = tuple[Tensor, ...]
_capturing = threading.Lock()  # torch allows one capture at a time


def graph_problem(model: Wan, backend: str) -> str | None:
    """Why the model's passes cannot be captured; None if they can."""
    if model.device.type != "cuda":
        return f"the model is on {model.device}"
    if pick_backend(backend, model.device) != "triton" or model.config.head_dim not in KERNEL_HEADS:
        return "the torch backend reads back to the host"
    return "Triton's interpreter runs on the host" if kernels().INTERPRETED else None


class Recorder:
    """Captures graphs into one memory pool. They share its memory, so a replay overwrites all earlier outputs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, function: Callable[[], Outputs]) -> tuple[Any, Outputs]:
        """The graph, and the tensors that its `replay` fills. Running `function` twice must be harmless."""
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(self.device):
            # A first run compiles kernels, plans cuDNN and makes cuBLAS's workspace, which a capture could not.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                function()
            torch.cuda.current_stream().wait_stream(self.stream)

            if torch.__version__ < "2.13":
                # The first graph allocates random state that all later ones update. As inference tensors, it
                # would break the caller's own captures.
                with torch.inference_mode(False):
                    graph.register_generator_state(torch.cuda.default_generators[torch.cuda.current_device()])

            collecting = gc.isenabled()
            gc.disable()  # freeing another workspace's graphs would spoil the capture
            try:
                with torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"):
                    return graph, function()
            finally:
                if collecting:
                    gc.enable()


class Graphs:
    """A workspace's graphs, and the static inputs that they all read."""

    def __init__(self, device: torch.device) -> None:
        self.recorder = Recorder(device)
        self.inputs: list[Tensor] = []
        self.recorded: dict[Hashable, tuple[Any, Outputs]] = {}

    def run(self, key: Hashable, function: Callable[..., Outputs], *inputs: Tensor) -> Outputs:
        """`function(*inputs)`, valid until the next call. All that varies must be in `inputs`, or named by `key`."""
        self.inputs = self.inputs or [x.new_empty(x.shape) for x in inputs]
        for static, x in zip(self.inputs, inputs, strict=True):
            static.copy_(x)
        if key not in self.recorded:
            self.recorded[key] = self.recorder.record(lambda: function(*self.inputs))
        graph, outputs = self.recorded[key]
        graph.replay()
        return outputs
