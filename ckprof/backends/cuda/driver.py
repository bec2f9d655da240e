"""Calls the CUDA driver, to find and describe GPUs."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from ckprof.compilers.releases import command_for
from ckprof.core.errors import MachineError, UsageError
from ckprof.core.gpus import gpu_named
from ckprof.core.target import Target, capability_of

_LAST_PORTABLE = 89  # later architectures are compiled with instructions that they alone have
# A driver runs what any compiler of its own major release makes.
_LEAST_DRIVERS = {12: 525, 13: 580}


def why_no_gpu() -> str | None:
    """Returns the reason that there is no GPU, or None if there is one.

    A GPU that is present but unusable is an error, because emulating instead would hide it.
    """
    try:
        (result,) = driver.cuInit(0)
    except RuntimeError:
        result = driver.CUresult.CUDA_ERROR_STUB_LIBRARY
    if result == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return "the driver sees none"
    if result == driver.CUresult.CUDA_ERROR_STUB_LIBRARY and not any(Path("/dev").glob("nvidia?")):
        return "no NVIDIA driver is installed"
    if result:
        raise MachineError(
            f"the NVIDIA driver did not start ({result.name}); "
            "see what nvidia-smi says, or use --backend emulator"
        )
    return None


def require_release_of(compiler_version: str) -> None:
    needed = int(compiler_version.split(".")[0])
    if driver.cuDriverGetVersion()[1] < 1000 * needed:
        raise MachineError(
            f"the driver is for CUDA {version()}, and the installed packages are for {needed}.0; "
            f"install driver {_LEAST_DRIVERS.get(needed, 'of that release')} or later, or the "
            "packages for CUDA 12 that `ckprof doctor` names, or use --backend emulator"
        )


def require_ptx_of(compiler_version: str) -> None:
    """A driver runs the cubins of later minor releases, but not their PTX."""
    major, minor = map(int, compiler_version.split(".")[:2])
    if driver.cuDriverGetVersion()[1] < 1000 * major + 10 * minor:
        raise MachineError(
            f"--arch: the driver is for CUDA {version()}, and cannot read the PTX of "
            f"{major}.{minor}; {command_for(version())}"
        )


@cache
def _primary_context(index: int) -> Any:
    failed, context = driver.cuDevicePrimaryCtxRetain(index)
    if failed:
        raise MachineError(f"GPU {index} cannot be used ({failed.name}); see nvidia-smi")
    return context


class OnGpu:
    """Makes a GPU current for a block. Going back by `cudaSetDevice` would open the other one."""

    def __init__(self, index: int) -> None:
        self._index = index

    @cached_property
    def context(self) -> int:
        return int(_primary_context(self._index))

    def __enter__(self) -> None:
        driver.cuCtxPushCurrent(_primary_context(self._index))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


def count_gpus() -> int:
    return 0 if why_no_gpu() else int(driver.cuDeviceGetCount()[1])


def current_gpu() -> int:
    """Returns the calling thread's GPU, or else 0.

    It does not start the driver, because the process could then no longer fork.
    """
    try:
        failed, device = driver.cuCtxGetDevice()
    except RuntimeError:  # there is no driver
        return 0
    return 0 if failed else int(device)


def describe(index: int, arch: str | None = None) -> Target:
    """Describes a GPU, with the limits of any older `arch` whose PTX it is to run."""
    own = _described(index)
    if arch is None or arch == own.arch:
        return own
    if capability_of(arch) > min(capability_of(own.arch), _LAST_PORTABLE):
        raise UsageError(
            f"this GPU is {own.arch}, and cannot run the PTX of {arch}; "
            "--backend emulator models it"
        )
    return own.running_ptx_of(arch)


def _described(index: int) -> Target:
    if index >= (count := count_gpus()):
        raise UsageError(f"--device {index} is outside 0..{count - 1}, this machine's GPUs")

    def fact(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.cuDeviceGetAttribute(attribute, index)[1])

    name = driver.cuDeviceGetName(256, index)[1].partition(b"\0")[0].decode()
    major, minor = fact("COMPUTE_CAPABILITY_MAJOR"), fact("COMPUTE_CAPABILITY_MINOR")
    if (major, minor) < (7, 5):
        raise MachineError(
            f"{name} is sm_{major}{minor}, and ckprof needs sm_75; use --backend emulator"
        )
    arch, gpu = "sm_90a" if major == 9 else f"sm_{major}{minor}", gpu_named(name)
    make: Callable[..., Target] = partial(Target.of, arch, knows_peaks=False)
    if gpu and gpu.arch == arch:
        make = partial(Target.of_gpu, gpu)
    return make(
        name=name,
        multiprocessors=fact("MULTIPROCESSOR_COUNT"),
        memory_bytes=int(driver.cuDeviceTotalMem(index)[1]),
        l2_bytes=fact("L2_CACHE_SIZE"),
        shared_bytes=fact("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        resident_warps=fact("MAX_THREADS_PER_MULTIPROCESSOR") // 32,
        resident_blocks=fact("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        peak_gbps=round(2 * fact("MEMORY_CLOCK_RATE") * fact("GLOBAL_MEMORY_BUS_WIDTH") / 8e6, 1),
        ghz=fact("CLOCK_RATE") / 1e6,
    )


def uuid(index: int) -> str:
    return bytes(driver.cuDeviceGetUuid(driver.cuDeviceGet(index)[1])[1].bytes).hex()


def version() -> str:
    major, rest = divmod(driver.cuDriverGetVersion()[1], 1000)
    return f"{major}.{rest // 10}"
