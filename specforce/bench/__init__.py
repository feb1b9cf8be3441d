"""Each kernel's cases, for self-checks and for any microbenchmark suite. Importing them needs no test framework."""

from ..ops.testing.cases import Case, kernel_cases

__all__ = ["Case", "kernel_cases"]
