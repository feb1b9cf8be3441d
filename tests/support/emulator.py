"""Runs the Hopper kernel's source on a CPU, for its arithmetic and its indices: Triton's interpreter has no Gluon.

The producer runs first and then each consumer, so no race can show. tests/executed runs the compiled code for that.
"""

import ast
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from specforce.ops.attention import hopper

MODULES = [
    f"specforce.triton_kernels.{name}"
    for name in ("common", "attention.plan", "attention.merge", "attention.ranges", "attention.hopper")
]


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
        assert ((offsets >= 0) & (offsets < len(self.memory)))[mask].all(), "out of bounds"
        return offsets[mask], mask

    def load(self, mask: Tensor | bool = True, other: float = 0) -> Tensor:
        offsets, mask = self.inside(mask)
        values = self.memory.new_full(mask.shape, other)
        values[mask] = self.memory[offsets]
        return values

    def store(self, values: Tensor, mask: Tensor | bool = True) -> None:
        offsets, mask = self.inside(mask)
        self.memory[offsets] = values[mask].to(self.memory.dtype)


def new_tile(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tile = torch.full(shape, 99).to(dtype)
    tile.store = tile.copy_
    return tile


@dataclass
class Barrier:
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # all that the producer has asked for
    landed: int = 0  # for the consumer that is running

    def wait(self, parity: int) -> None:
        if self.copies:
            self.landed += self.landed % 2 == int(parity)
            tile, values = self.copies[self.landed - 1]
            tile.copy_(values)


def language(job: int) -> dict[str, Any]:
    """Stand-ins for the names that the kernel takes from Gluon. Layouts are the compiler's to check."""
    barriers: list[Barrier] = []

    def ignore(*_: Any) -> None:
        return None

    def allocate(dtype: torch.dtype, shape: Sequence[int], layout: None) -> SimpleNamespace:
        slots: list[Any] = [new_tile(shape[1:], dtype) for _ in range(shape[0])]
        if dtype == torch.int64:
            barriers.extend(slots := [Barrier() for _ in slots])
        return SimpleNamespace(index=slots.__getitem__, shape=shape, dtype=dtype)

    def copy(cache: SimpleNamespace, corner: Sequence[int], barrier: Barrier, tile: Tensor) -> None:
        places = torch.meshgrid(
            *(start + torch.arange(n) for start, n in zip(corner, tile.shape, strict=True)), indexing="ij"
        )
        inside = torch.stack([(x >= 0) & (x < size) for x, size in zip(places, cache.shape, strict=True)]).all(0)
        offsets = sum(x * stride for x, stride in zip(places, cache.strides, strict=True))
        barrier.copies.append((tile, (cache.base + offsets).load(inside)))

    def mma(a: Tensor, b: Tensor, acc: Tensor, *, is_async: bool, use_acc: bool = True) -> Tensor:
        return a.float() @ b.float() + (acc if use_acc else 0)

    def warp_specialize(partitions: Sequence[Any], warps: Sequence[int], registers: Sequence[int]) -> None:
        for function, arguments in reversed(partitions):
            for barrier in barriers:
                barrier.landed = 0
            function(*arguments)

    def describe(base: Pointer, shape: Any, strides: Any, block: Sequence[int], layout: None) -> SimpleNamespace:
        assert min(shape) > 0, "an empty descriptor"
        assert (base.offsets | strides[0]) * base.memory.itemsize % 16 == 0, "a descriptor off 16-byte bounds"
        block_type = SimpleNamespace(nbytes=math.prod(block) * base.memory.itemsize, shape=block)
        return SimpleNamespace(base=base, shape=shape, strides=strides, block_type=block_type)

    gl = SimpleNamespace(
        **{name: getattr(torch, name) for name in ("float32", "int8", "int32", "int64", "reshape", "permute")},
        **{name: getattr(torch, name) for name in ("where", "exp2", "log2", "sum", "abs", "floor")},
        uint32=torch.uint8,  # torch compares no wider unsigned numbers, and a tile's columns fit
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
        allocate_shared_memory=allocate,
        warp_specialize=warp_specialize,
    )
    return {
        "gl": gl,
        "tl": gl,
        "sync_warps": ignore,
        "describe": describe,
        "load_tile": copy,
        "hopper": SimpleNamespace(
            warpgroup_mma=mma,
            warpgroup_mma_wait=lambda outstanding, deps: deps if len(deps) > 1 else deps[0],
            fence_async_shared=ignore,
        ),
        "mbarrier": SimpleNamespace(
            MBarrierLayout=ignore, init=ignore, expect=ignore, arrive=ignore, wait=Barrier.wait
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


def is_jitted(node: ast.AST) -> bool:
    return any(".jit" in ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ()))


class Kernel:
    """In place of `hopper_attention_kernel`."""

    def __init__(self) -> None:
        self.launches: list[dict[str, Any]] = []
        self.constants = {}
        self.code = []
        for module in map(importlib.import_module, MODULES):
            self.constants |= {
                name: x.value for name, x in vars(module).items() if type(x) is triton.language.constexpr
            }
            self.constants |= {name: x for name, x in vars(module).items() if hasattr(x, "_fields")}  # named tuples
            tree = ast.parse(Path(module.__file__).read_text())
            tree.body = [node for node in tree.body if is_jitted(node)]
            self.code.append(compile(ast.fix_missing_locations(AsPython().visit(tree)), module.__file__, "exec"))

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        def launch(*args: Any, num_warps: int, enable_fp_fusion: bool, **constants: Any) -> None:
            self.launches.append(constants)
            constants = {name: as_argument(x) if name.islower() else x for name, x in constants.items()}
            for job in range(*grid):
                names = self.constants | language(job)
                for code in self.code:
                    exec(code, names)
                names["hopper_attention_kernel"](*map(as_argument, args), **constants)

        return launch


def install(monkeypatch: Any) -> Kernel:
    """Make the CPU pass for a Hopper card. The merge of the splits runs in Triton's interpreter."""
    kernel = Kernel()
    monkeypatch.setattr(f"{MODULES[-1]}.hopper_attention_kernel", kernel)
    monkeypatch.setattr(hopper, "device_problem", lambda device: None)
    return kernel
