"""Defines what a compiler supplies."""

from dataclasses import dataclass
from typing import Protocol

from ckprof.core.plan import Kernel


@dataclass(frozen=True, kw_only=True)
class Binary:
    """Holds a compiled kernel, and what its launch needs."""

    symbol: str = ""  # the entry's name in the cubin, or in a launcher's library
    cubin: bytes = b""
    ptx: bytes = b""
    library: bytes = b""  # for the emulator, or with a launcher
    unsupported: str = ""  # why the emulator has no library
    registers: int = 0  # a thread
    spill_bytes: int = 0
    static_shared_bytes: int = 0
    most_threads: int = 1024  # in a block, by its launch bounds
    metadata: str = ""  # JSON, from a compiler that decides more of the launch


class Compiler(Protocol):
    def version(self) -> str: ...

    def inputs(self, kernel: Kernel) -> list[str]:
        """Returns all else that the binary depends on, in the same words on every machine."""

    def compile(self, kernel: Kernel, arch: str, *, line_info: bool) -> Binary:
        """Compiles the kernel, or raises InstanceError with the compiler's message."""
