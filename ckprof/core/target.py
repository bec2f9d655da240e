"""A target describes a real or modelled GPU. Code asks it for a feature, never for its name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckprof.core.gpus import Gpu
from ckprof.core.values import Choice

DEFAULT_ARCH = "sm_90a"

_EMULATED_PERSISTENT_BLOCKS = 4  # few, so that they go round their loops on small problems
_LAUNCH_US = 2.0
_SHARE_IN_CLUSTERS = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 8: 0.91}  # of an H100's SMs


class _Model(NamedTuple):
    """Describes an architecture's largest GPU."""

    multiprocessors: int
    shared_kib: int
    largest_cluster: int
    tensor_flops: int  # of one SM in a cycle, on dense 16-bit operands
    ghz: float
    gbps: float
    resident_warps: int = 48
    resident_blocks: int = 24
    fp32_flops: int = 256


_MODELS = {
    "sm_75": _Model(72, 64, 1, 1024, 1.77, 672, 32, 16, 128),
    "sm_80": _Model(108, 163, 1, 2048, 1.41, 2039, 64, 32, 128),
    "sm_86": _Model(84, 99, 1, 1024, 1.86, 1008, 48, 16),
    "sm_87": _Model(16, 163, 1, 4096, 1.3, 205, 48, 16),
    "sm_89": _Model(142, 99, 1, 1024, 2.52, 1008),
    "sm_90a": _Model(132, 227, 16, 4096, 1.98, 3352, 64, 32),
    "sm_100": _Model(148, 227, 16, 8192, 1.97, 8000, 64, 32),
    "sm_103": _Model(148, 227, 16, 8192, 2.03, 8000, 64, 32),
    "sm_110": _Model(20, 227, 8, 8192, 1.58, 273),
    "sm_120": _Model(188, 99, 8, 1024, 2.62, 1792),
    "sm_121": _Model(48, 99, 8, 1024, 2.42, 273),
}
_ALIASES = {"sm_90": "sm_90a"} | {f"{arch}a": arch for arch in _MODELS if arch.startswith("sm_1")}
ARCH = Choice(_MODELS, _ALIASES)


def capability_of(arch: str) -> int:
    return int("".join(filter(str.isdecimal, arch)) or 0)


def with_all_features(arch: str) -> str:
    """Returns the name under which compilers allow the instructions of that architecture alone."""
    return f"sm_{capability_of(arch)}a" if capability_of(arch) >= 90 else arch


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    arch: str  # for compilers and records
    multiprocessors: int
    memory_bytes: int = 80 << 30
    l2_bytes: int = 0
    emulated: bool = False
    runs_on: str | None = None  # the GPU's own architecture, where it runs an older one's PTX
    knows_peaks: bool = True  # otherwise they are those of its architecture, for estimates alone
    halves_fp32_sums: bool = False  # so int8, and fp16 accumulators, run at twice the usual rate
    peak_gbps: float  # from the memory's clock and width
    peak_tflops: float  # of the tensor cores at the highest clock, on dense 16-bit operands
    peak_fp32_tflops: float  # without them
    resident_warps: int  # on one SM
    resident_blocks: int
    shared_bytes: int  # the most that one block may opt in to
    largest_cluster: int  # blocks
    tma: bool
    wgmma: bool
    fp8: bool
    fp4: bool
    bf16: bool  # its tensor cores take bf16, tf32 and 2:4 sparse operands

    @classmethod
    def of(cls, arch: str, *, ghz: float | None = None, **facts: Any) -> "Target":
        """Returns the architecture's largest GPU, or the newest known, with `facts` replaced."""
        model = _MODELS.get(arch, _MODELS["sm_120"])
        count = facts.setdefault("multiprocessors", model.multiprocessors)
        modelled = cls(
            name=arch,
            arch=arch,
            multiprocessors=count,
            peak_gbps=float(model.gbps),
            peak_tflops=round(count * model.tensor_flops * (ghz or model.ghz) / 1e3, 1),
            peak_fp32_tflops=round(count * model.fp32_flops * (ghz or model.ghz) / 1e3, 1),
            resident_warps=model.resident_warps,
            resident_blocks=model.resident_blocks,
            shared_bytes=1024 * model.shared_kib,
            largest_cluster=min(model.largest_cluster, count),
            tma=model.largest_cluster > 1,
            wgmma=arch == "sm_90a",
            fp8=capability_of(arch) >= 89,
            fp4=capability_of(arch) >= 100,
            bf16=capability_of(arch) >= 80,
        )
        return replace(modelled, **facts)

    @classmethod
    def of_gpu(cls, gpu: Gpu, *, ghz: float | None = None, **facts: Any) -> "Target":
        """Returns a listed GPU. `facts` and `ghz` are what its driver says, as of a part of it."""
        ghz, gbps = ghz or gpu.ghz, facts.pop("peak_gbps", 0)
        count = facts.setdefault("multiprocessors", gpu.multiprocessors)
        published = {
            "name": gpu.name,
            "memory_bytes": gpu.memory_gib << 30,
            "l2_bytes": gpu.l2_mib << 20,
            # Some drivers give a memory's rate of transfers as its clock, which doubles the figure.
            "peak_gbps": gbps if 0 < gbps < 1.5 * gpu.gbps else float(gpu.gbps),
            "peak_tflops": round(gpu.tflops * count / gpu.multiprocessors * ghz / gpu.ghz, 1),
            "halves_fp32_sums": gpu.halves_fp32_sums,
        }
        return cls.of(gpu.arch, ghz=ghz, **published | facts)

    def running_ptx_of(self, arch: str) -> "Target":
        """Returns this GPU with the features and limits of an older architecture."""
        older = Target.of(arch)
        limits = "shared_bytes", "largest_cluster", "tma", "wgmma", "fp8", "fp4", "bf16"
        least = {name: min(getattr(self, name), getattr(older, name)) for name in limits}
        name = f"{self.name} running older PTX"
        return replace(self, name=name, arch=arch, runs_on=self.arch, **least)

    @classmethod
    def emulating(cls, arch: str) -> "Target":
        return cls.of(arch, name=f"emulated {arch}", emulated=True)

    @property
    def whole_gpu(self) -> "Target":
        """Returns the GPU that an emulator models, whose persistent kernels have full grids."""
        return replace(self, emulated=False)

    @classmethod
    def recorded(cls, device: Mapping[str, Any]) -> "Target":
        """Makes one from a record's `device`, which may lack facts or hold nonsense."""
        usual = vars(cls.of(device["arch"]))
        facts = {k: v for k, v in device.items() if type(v) is type(usual.get(k)) and v}
        return cls.of(**facts)

    def resident_clusters(self, blocks: int) -> int:
        """Returns how many clusters fit at one block an SM.

        Large ones leave some SMs of a GPC idle.
        """
        share = _SHARE_IN_CLUSTERS.get(blocks, 0.8)
        return max(1, int(self.multiprocessors * share) // blocks)

    def persistent_clusters(self, blocks: int = 1) -> int:
        """Returns the number of clusters in the grid of a persistent kernel."""
        if self.emulated:
            return max(1, _EMULATED_PERSISTENT_BLOCKS // blocks)
        return self.resident_clusters(blocks)

    @property
    def ghz(self) -> float:
        """Returns the SMs' highest clock."""
        flops = _MODELS.get(self.runs_on or self.arch, _MODELS["sm_120"]).fp32_flops
        return 1e3 * self.peak_fp32_tflops / (self.multiprocessors * flops)

    def copy_us(self, nbytes: int) -> float:
        """Returns the least time of a launch that moves so many bytes."""
        return _LAUNCH_US + nbytes / self.peak_gbps / 1e3


@dataclass(frozen=True)
class Machine:
    """Holds a target, and the versions of the software that builds and runs kernels for it."""

    backend: str
    target: Target
    versions: Mapping[str, str]  # a compiler's is under its name
    gpu_id: str | None = None  # the same in every process that uses this GPU
