"""What the kernels are being launched on. Asks Triton's driver, so a stand-in driver can compile for any card."""

from functools import cache
from typing import NamedTuple

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


class Target(NamedTuple):
    arch: int  # 90 for sm_90
    sms: int
    row_tile: int  # values that one program of a row-wise kernel should hold

    @property
    def uses_tma(self) -> bool:
        """On sm_120, Triton before 3.7 compiles a TMA copy to a call that reserves up to 3.5 GB (NVIDIA/cccl#12081)."""
        return 90 <= self.arch < 120 or (self.arch >= 120 and VERSION >= (3, 7))


# The interpreter takes Hopper's code paths. It pays per program, so it gets few and large ones.
INTERPRETER = Target(arch=90, sms=2, row_tile=1 << 17)


def current() -> Target:
    """The target of a launch made now, from this thread."""
    return INTERPRETER if INTERPRETED else _card(triton.runtime.driver.active.get_current_device())


@cache
def _card(device: int) -> Target:
    driver = triton.runtime.driver.active
    sms = driver.utils.get_device_properties(device)["multiprocessor_count"]
    return Target(int(driver.get_current_target().arch), sms, row_tile=2048)
