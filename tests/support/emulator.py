"""Runs a Gluon kernel's own source on a CPU, with every asynchronous operation as late as the hardware allows.

Each warp-specialised partition is a thread. One runs at a time, and `choose` says which at every barrier operation.
"""

import ast
import functools
import importlib
import itertools
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from specforce.ops.attention import hopper

MODULES = [f"specforce.triton_kernels.attention.{name}" for name in ("hopper_rings", "hopper_loop", "hopper")]

# Each order of priority lets one partition run as far ahead as its barriers allow.
SCHEDULES = {
    **{"".join(map(str, order)): functools.partial(min, key=order.index) for order in itertools.permutations(range(3))},
    "random": random.Random(0).choice,
}
PARTITION = threading.local()  # its index, its wgmmas in flight, and its stores that are not yet visible


class Hazard(Exception):
    """Something that could give a wrong answer, or hang, on a card."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Hazard(problem)


@dataclass
class Pointer:
    memory: Tensor  # a whole storage, flat
    offsets: Tensor

    @property
    def dtype(self) -> SimpleNamespace:
        return SimpleNamespace(element_ty=self.memory.dtype)

    def __add__(self, offsets: Tensor) -> "Pointer":
        return Pointer(self.memory, self.offsets + offsets)

    def inside(self, mask: Tensor | bool) -> tuple[Tensor, Tensor]:
        offsets, mask = torch.broadcast_tensors(self.offsets, torch.as_tensor(mask))
        require(((offsets >= 0) & (offsets < len(self.memory)))[mask].all(), "out of bounds")
        return offsets[mask], mask

    def load(self, mask: Tensor | bool = True, other: float = 0) -> Tensor:
        offsets, mask = self.inside(mask)
        values = self.memory.new_full(mask.shape, other)
        values[mask] = self.memory[offsets]
        return values

    def store(self, values: Tensor, mask: Tensor | bool = True) -> None:
        offsets, mask = self.inside(mask)
        self.memory[offsets] = values[mask].to(self.memory.dtype)


@dataclass
class Tile:
    data: Tensor
    state: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(readers=0, problem="never written"))

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    def permute(self, order: Sequence[int]) -> "Tile":
        return Tile(self.data.permute(order), self.state)

    def overwrite(self, problem: str) -> None:
        require(not self.state.readers, "a tile is overwritten while a wgmma reads it")
        self.state.problem = problem

    def store(self, values: Tensor) -> None:
        self.overwrite("stored, but not fenced and synchronised")
        self.data.copy_(values)
        PARTITION.stored.append(self)


@dataclass
class Barrier:
    arrivals: int = 0
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    copies: list[tuple[Tile, Tensor]] = field(default_factory=list)

    def arrive(self, awaited_bytes: int = 0) -> None:
        self.arrived, self.awaited_bytes = self.arrived + 1, self.awaited_bytes + awaited_bytes
        require(self.arrived <= self.arrivals, "too many arrivals in one phase")
        self.settle()

    def settle(self) -> None:
        if self.arrived == self.arrivals and self.awaited_bytes == 0:
            self.arrived, self.phase = 0, self.phase + 1

    def passes(self, parity: int) -> bool:
        """A copy lands only when a wait needs it."""
        while self.phase % 2 == parity and self.copies:
            tile, values = self.copies.pop(0)
            tile.data.copy_(values)
            tile.state.problem, self.awaited_bytes = "", self.awaited_bytes - values.nbytes
            self.settle()
        return self.phase % 2 != parity


@dataclass(eq=False)
class Product:
    """A wgmma in flight. It is no tensor, so any use of it before its wait fails."""

    a: Tile | Tensor
    b: Tile
    value: Tensor | None


class Program:
    """One thread block."""

    def __init__(self, choose: Callable[[list[int]], int]) -> None:
        self.choose, self.running, self.changed = choose, 0, threading.Condition()
        self.ready: dict[int, Callable[[], bool]] = {}
        self.failure: Exception | None = None
        self.barriers: list[Barrier] = []

    def allocate(self, dtype: torch.dtype, shape: Sequence[int], layout: None) -> SimpleNamespace:
        slots: list[Any]
        if dtype == torch.int64:
            slots = [Barrier() for _ in range(shape[0])]
            self.barriers += slots
        else:
            slots = [Tile(data) for data in torch.full(shape, torch.nan if dtype.is_floating_point else 99).to(dtype)]
        return SimpleNamespace(index=slots.__getitem__, shape=shape, dtype=dtype)

    def fence(self) -> None:
        PARTITION.fenced, PARTITION.stored = PARTITION.fenced + PARTITION.stored, []

    def sync_warps(self) -> None:
        while PARTITION.fenced:
            PARTITION.fenced.pop().state.problem = ""

    def copy(self, cache: SimpleNamespace, corner: Sequence[int], barrier: Barrier, tile: Tile) -> None:
        rows, columns = (start + torch.arange(n) for start, n in zip(corner, tile.data.shape, strict=True))
        inside = ((rows >= 0) & (rows < cache.shape[0]))[:, None] & (columns < cache.shape[1])
        tile.overwrite("still being copied")
        barrier.copies.append((tile, (cache.base + rows[:, None] * cache.strides[0] + columns).load(inside)))

    def mma(self, a: Tile | Tensor, b: Tile, acc: Tensor, *, is_async: bool, use_acc: bool = True) -> Product:
        for tile in (x for x in (a, b) if isinstance(x, Tile)):
            require(not tile.state.problem, f"a wgmma reads a tile that is {tile.state.problem}")
            tile.state.readers += 1
        PARTITION.products.append(Product(a, b, acc if use_acc else None))
        return PARTITION.products[-1]

    def mma_wait(self, outstanding: int, deps: Sequence[Product | Tensor]) -> Any:
        while len(PARTITION.products) > outstanding:
            done = PARTITION.products.pop(0)
            is_alive = any(done.a is x for x in deps) or done.a.dtype.itemsize == 1  # sass.py checks 8-bit operands
            require(isinstance(done.a, Tile) or is_alive, "a register operand is not kept alive")
            product = done.a.data.float() @ done.b.data.float()
            done.value = product if done.value is None else done.value + product
            for tile in (x for x in (done.a, done.b) if isinstance(x, Tile)):
                tile.state.readers -= 1
        require(not any(x is y for x in deps for y in PARTITION.products), "a wgmma's result is read in flight")
        values = [x.value if isinstance(x, Product) else x for x in deps]
        return values if len(values) > 1 else values[0]

    def arrive(self, barrier: Barrier) -> None:
        barrier.arrive()
        self.pause(lambda: True)

    def wait(self, barrier: Barrier, parity: int) -> None:
        self.pause(lambda: barrier.phase % 2 != parity or bool(barrier.copies))
        while not barrier.passes(int(parity)):
            self.pause(lambda: barrier.phase % 2 != parity or bool(barrier.copies))

    def pause(self, ready: Callable[[], bool]) -> None:
        self.ready[PARTITION.index] = ready
        self.hand_over()
        self.await_turn()

    def hand_over(self) -> None:
        runnable = [i for i, ready in self.ready.items() if ready()]
        require(runnable or not self.ready, "deadlock")
        self.running = self.choose(runnable) if runnable else -1
        self.changed.notify_all()

    def await_turn(self) -> None:
        self.changed.wait_for(lambda: self.failure or self.running == PARTITION.index)
        require(not self.failure, "another partition failed")

    def run_partition(self, index: int, function: Callable[..., None], args: Sequence[Any]) -> None:
        vars(PARTITION).update(index=index, products=[], stored=[], fenced=[])
        with self.changed, torch.inference_mode():
            try:
                self.await_turn()
                function(*args)
                require(not PARTITION.products, "a wgmma is in flight at the end")
                del self.ready[index]
                self.hand_over()
            except Exception as error:
                self.failure = self.failure or error
                self.changed.notify_all()

    def warp_specialize(self, partitions: Sequence[Any], warps: Sequence[int], registers: Sequence[int]) -> None:
        self.ready = dict.fromkeys(range(len(partitions)), lambda: True)
        self.running = self.choose(list(self.ready))
        with ThreadPoolExecutor(len(partitions)) as pool:
            for index, (function, args) in enumerate(partitions):
                pool.submit(self.run_partition, index, function, args)
        if self.failure:
            raise self.failure
        require(not any(barrier.copies for barrier in self.barriers), "a copy is in flight at the end")


def language(program: Program, job: int) -> dict[str, Any]:
    """Stand-ins for the names that the kernel takes from Gluon. Layouts are the compiler's to check."""

    def ignore(*_: Any) -> None:
        return None

    def describe(base: Pointer, shape: Any, strides: Any, block: Sequence[int], layout: None) -> SimpleNamespace:
        require(min(shape) > 0, "an empty descriptor")
        require((base.offsets | strides[0]) * base.memory.itemsize % 16 == 0, "a descriptor off 16-byte bounds")
        block_type = SimpleNamespace(nbytes=block[0] * block[1] * base.memory.itemsize)
        return SimpleNamespace(base=base, shape=shape, strides=strides, block_type=block_type)

    gl = SimpleNamespace(
        **{name: getattr(torch, name) for name in ("float32", "int8", "int32", "int64", "reshape", "permute")},
        **{name: getattr(torch, name) for name in ("where", "exp2", "log2", "sum", "abs", "floor")},
        float8e4nv=torch.float8_e4m3fn,
        **dict.fromkeys(("NVMMADistributedLayout", "DotOperandLayout", "SliceLayout", "BlockedLayout"), ignore),
        NVMMASharedLayout=SimpleNamespace(get_default_for=ignore),
        program_id=lambda axis: as_argument(job),
        to_tensor=as_argument,
        static_range=range,
        cdiv=lambda a, b: (a + b - 1) // b,
        arange=lambda start, end, layout: torch.arange(start, end),
        zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
        full=lambda shape, value, dtype, layout: torch.full(shape, value, dtype=dtype),
        cast=lambda x, dtype, bitcast: x.view(dtype),
        convert_layout=lambda x, layout, assert_trivial=False: x,
        max=torch.amax,
        min=torch.amin,
        maximum=lambda a, b: a.clamp(min=b),
        minimum=lambda a, b: a.clamp(max=b),
        load=Pointer.load,
        store=Pointer.store,
        allocate_shared_memory=program.allocate,
        warp_specialize=program.warp_specialize,
    )
    return {
        "gl": gl,
        "sync_warps": program.sync_warps,
        "tma": SimpleNamespace(make_tensor_descriptor=describe),
        "load_tile": program.copy,
        "hopper": SimpleNamespace(
            warpgroup_mma=program.mma, warpgroup_mma_wait=program.mma_wait, fence_async_shared=program.fence
        ),
        "mbarrier": SimpleNamespace(
            MBarrierLayout=ignore,
            init=lambda barrier, arrivals: setattr(barrier, "arrivals", arrivals),
            expect=Barrier.arrive,
            arrive=program.arrive,
            wait=program.wait,
        ),
    }


def as_argument(x: Any) -> Any:
    if isinstance(x, int):
        return torch.tensor(x, dtype=torch.int32)
    if not isinstance(x, Tensor):
        return x
    return Pointer(x.new_empty(0).set_(x.untyped_storage()), torch.tensor(x.storage_offset()))


class AsPython(ast.NodeTransformer):
    """Gluon's functions as plain ones. There `x += y` makes a new value, where torch would change the old."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = []
        for argument in node.args.args:
            argument.annotation = None
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], value), node)


class Kernel:
    """In place of `hopper_attention_kernel`. A `bug` is a piece of its source, and what to put there."""

    def __init__(self, choose: Callable[[list[int]], int], bug: tuple[str, str] | None) -> None:
        self.choose = choose
        self.launches: list[dict[str, Any]] = []
        self.constants = {}
        self.code = []
        modules = [importlib.import_module(name) for name in MODULES]
        sources = [Path(module.__file__).read_text() for module in modules]
        assert bug is None or bug[0] in "".join(sources)
        for module, source in zip(modules, sources, strict=True):
            self.constants |= {
                name: x.value for name, x in vars(module).items() if type(x) is triton.language.constexpr
            }
            tree = ast.parse(source.replace(*bug) if bug else source)
            tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list]
            self.code.append(compile(ast.fix_missing_locations(AsPython().visit(tree)), module.__file__, "exec"))

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        def launch(*args: Any, num_warps: int, enable_fp_fusion: bool, **constants: Any) -> None:
            self.launches.append(constants)
            for job in range(*grid):
                names = self.constants | language(Program(self.choose), job)
                for code in self.code:
                    exec(code, names)
                names["hopper_attention_kernel"](*map(as_argument, args), **constants)

        return launch


def install(monkeypatch: Any, schedule: str = "random", bug: tuple[str, str] | None = None) -> Kernel:
    """Make the CPU pass for a Hopper card. The merge of the splits runs in Triton's interpreter."""
    kernel = Kernel(SCHEDULES[schedule], bug)
    monkeypatch.setattr(f"{MODULES[-1]}.hopper_attention_kernel", kernel)
    monkeypatch.setattr(hopper, "device_problem", lambda device: None)
    return kernel
