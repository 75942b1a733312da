"""The CPU back end: programs lowered to plans of the native module."""

from sennit.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
