"""What is known of a GPU, real or modelled."""

from dataclasses import dataclass

from ckprof.core.values import Choice

# The most shared memory that one block may opt in to, in KiB.
_SHARED_KIB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_87": 163,
    "sm_89": 99,
    "sm_90a": 227,
    "sm_100": 227,
    "sm_103": 227,
    "sm_120": 99,
    "sm_121": 99,
}
ARCH = Choice(_SHARED_KIB, {"sm_90": "sm_90a"})
HOPPER = "sm_90a"
# Of each architecture's largest GPU.
_MULTIPROCESSORS = {
    "sm_80": 108,
    "sm_86": 84,
    "sm_87": 16,
    "sm_89": 142,
    HOPPER: 132,
    "sm_120": 188,
}


def shared_memory_limit(arch: str) -> int:
    """Architectures newer than the table get the least that any in it has."""
    return 1024 * _SHARED_KIB.get(arch, min(_SHARED_KIB.values()))


def most_multiprocessors(arch: str) -> int:
    return _MULTIPROCESSORS.get(arch, 148)


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int
    emulated: bool = False
    peak_gbps: float | None = None  # from the memory's clock and width

    @classmethod
    def modelled(cls, arch: str) -> "Device":
        # Few multiprocessors, so that persistent kernels go round their loops on small problems.
        return cls(f"emulated {arch}", arch, 4, 80 << 30, 0, emulated=True)
