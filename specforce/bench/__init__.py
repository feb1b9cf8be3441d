"""Each kernel's cases, for self-checks and for any microbenchmark suite. Importing them needs no test framework."""

from .cases import Case, kernel_cases

__all__ = ["Case", "kernel_cases"]
