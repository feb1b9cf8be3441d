"""The GPU that kernels are launched on, as Triton's driver reports it. A mock driver can thus pose as any GPU."""

from functools import cache
from typing import NamedTuple

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


class Target(NamedTuple):
    """The properties of a GPU that launchers size their grids and tiles by."""

    arch: int  # 90 for sm_90
    sms: int
    row_tile: int  # values that one program of a row-wise kernel should hold

    @property
    def uses_tma(self) -> bool:
        """Whether the portable attention kernel reads the cache by TMA on this GPU.

        On sm_120, Triton before 3.7 compiles a TMA copy to a call that reserves up to 3.5 GB (NVIDIA/cccl#12081).
        """
        return 90 <= self.arch < 120 or (self.arch >= 120 and VERSION >= (3, 7))


# The interpreter takes Hopper's code paths. It pays per program, so it gets few and large ones.
INTERPRETER = Target(arch=90, sms=2, row_tile=1 << 17)


def current() -> Target:
    """Return the target of a launch made now, from this thread."""
    return INTERPRETER if INTERPRETED else _target_of(triton.runtime.driver.active.get_current_device())


@cache
def _target_of(device: int) -> Target:
    driver = triton.runtime.driver.active
    sms = driver.utils.get_device_properties(device)["multiprocessor_count"]
    return Target(int(driver.get_current_target().arch), sms, row_tile=2048)
