"""What this machine offers: its instruction sets, and its limits as measured now."""

from sennit.backends.cpu import CpuBackend
from sennit.backends.cpu.backend import available_isas
from sennit.backends.cpu.probes import peak_flops, read_bandwidth
from sennit.system import default_threads

__all__ = ["available_isas", "default_threads", "isa", "peak_flops", "read_bandwidth"]


def isa() -> str:
    return CpuBackend().name
