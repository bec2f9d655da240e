"""What is known of a GPU, real or modelled. Code asks it for a feature, never for its name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckprof.core.values import Choice

DEFAULT_ARCH = "sm_90a"

_EMULATED_PERSISTENT_BLOCKS = 4  # few, so that they go round their loops on small problems
_LAUNCH_US = 2.0


class _Model(NamedTuple):
    """An architecture's largest GPU."""

    multiprocessors: int
    shared_kib: int
    largest_cluster: int
    tensor_flops: int  # of one multiprocessor in a cycle, on dense 16-bit operands
    ghz: float
    gbps: float


_MODELS = {
    "sm_80": _Model(108, 163, 1, 2048, 1.41, 2039),
    "sm_86": _Model(84, 99, 1, 1024, 1.86, 1008),
    "sm_87": _Model(16, 163, 1, 4096, 1.3, 205),
    "sm_89": _Model(142, 99, 1, 1024, 2.52, 1008),
    "sm_90a": _Model(132, 227, 16, 4096, 1.98, 3352),
    "sm_100": _Model(148, 227, 16, 8192, 1.97, 8000),
    "sm_103": _Model(148, 227, 16, 8192, 2.03, 8000),
    "sm_110": _Model(20, 227, 8, 8192, 1.58, 273),
    "sm_120": _Model(188, 99, 8, 1024, 2.62, 1792),
    "sm_121": _Model(48, 99, 8, 1024, 2.42, 273),
}
ARCH = Choice(_MODELS, {"sm_90": "sm_90a"})


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    arch: str  # for compilers and records
    multiprocessors: int
    memory_bytes: int = 80 << 30
    l2_bytes: int = 0
    emulated: bool = False
    peak_gbps: float  # from the memory's clock and width
    peak_tflops: float  # of the tensor cores at the highest clock, on dense 16-bit operands
    shared_bytes: int  # the most that one block may opt in to
    largest_cluster: int  # blocks
    tma: bool
    wgmma: bool
    fp8: bool

    @classmethod
    def of(cls, arch: str, *, ghz: float | None = None, **facts: Any) -> "Target":
        """`facts` replace those of the architecture's largest GPU, or of the newest one known."""
        model = _MODELS.get(arch, _MODELS["sm_120"])
        count = facts.setdefault("multiprocessors", model.multiprocessors)
        modelled = cls(
            name=arch,
            arch=arch,
            multiprocessors=count,
            peak_gbps=model.gbps,
            peak_tflops=round(count * model.tensor_flops * (ghz or model.ghz) / 1e3, 1),
            shared_bytes=1024 * model.shared_kib,
            largest_cluster=min(model.largest_cluster, count),
            tma=model.largest_cluster > 1,
            wgmma=arch == "sm_90a",
            fp8=arch not in ("sm_80", "sm_86", "sm_87"),
        )
        return replace(modelled, **facts)

    @classmethod
    def emulating(cls, arch: str) -> "Target":
        return cls.of(arch, name=f"emulated {arch}", emulated=True)

    @classmethod
    def recorded(cls, device: Mapping[str, Any]) -> "Target":
        """From a record's `device`, which may lack facts or hold nonsense."""
        usual = vars(cls.of(device["arch"]))
        facts = {k: v for k, v in device.items() if type(v) is type(usual.get(k)) and v}
        return cls.of(**facts)

    @property
    def persistent_blocks(self) -> int:
        """The grid of a kernel that keeps one block on each multiprocessor."""
        return _EMULATED_PERSISTENT_BLOCKS if self.emulated else self.multiprocessors

    def copy_us(self, nbytes: int) -> float:
        """The least time of a launch that moves so many bytes."""
        return _LAUNCH_US + nbytes / self.peak_gbps / 1e3


@dataclass(frozen=True)
class Machine:
    """A target, and the software that builds and runs kernels for it."""

    backend: str
    target: Target
    versions: Mapping[str, str]  # a compiler's is under its name
    gpu_id: str | None = None  # the same in every process that uses this GPU
