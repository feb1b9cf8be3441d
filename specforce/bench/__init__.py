"""The profiler, the cold-L2 timer, and each kernel's cases. Importing them needs no test framework."""

from ..ops.testing.cases import Case, kernel_cases
from ..ops.testing.cold_timer import time_kernel
from .comparing import compare
from .profiler.chunk import profile
from .profiler.one_op import profile_op

__all__ = ["Case", "compare", "kernel_cases", "profile", "profile_op", "time_kernel"]
