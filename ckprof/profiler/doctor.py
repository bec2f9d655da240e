"""What this machine has of the things that ckprof uses."""

import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckprof import ops
from ckprof.backends import open_backend
from ckprof.backends.cuda import driver
from ckprof.compilers import cache, host, nvrtc
from ckprof.core.errors import CkprofError, InstanceError, MachineError
from ckprof.core.settings import Settings


class Finding(NamedTuple):
    part: str
    works: bool
    detail: str  # what it is, or how to mend it


def examine() -> Iterator[Finding]:
    baselines = (baseline for name in ops.built_in() for baseline in ops.find(name).baselines)
    parts: dict[str, Callable[[], object]] = {
        "GPU": _gpu,
        "driver": _driver,
        "NVRTC": nvrtc.version,
        **{baseline.name: baseline.version for baseline in baselines if baseline.version},
        "host compiler": host.version,
        "cache": _cache,
    }
    for part, describe in parts.items():
        try:
            yield Finding(part, True, str(describe()))
        except (CkprofError, InstanceError) as error:
            yield Finding(part, False, str(error))


def can_run(findings: list[Finding]) -> bool:
    works = {finding.part: finding.works for finding in findings}
    return works["NVRTC"] and (works["GPU"] or works["host compiler"])


def _gpu() -> str:
    if absence := driver.why_no_gpu():
        raise MachineError(f"{absence}; kernels are checked on the emulator, and not timed")
    backend = open_backend(Settings(backend="cuda"))
    backend.machine()  # which refuses a driver that is too old
    backend.attach_thread()
    device = backend.target
    return (
        f"{device.name}, {device.arch}, {device.multiprocessors} multiprocessors, "
        f"{backend.free_bytes() / 1e9:.1f} of {device.memory_bytes / 1e9:.1f} GB free"
    )


def _driver() -> str:
    if driver.why_no_gpu():
        raise MachineError("timing needs an NVIDIA GPU with driver 580 or later")
    return f"for CUDA {driver.version()}"


def _cache() -> str:
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        raise MachineError(
            f"{cache.folder()}: {error.strerror}, so every run compiles; set CKPROF_CACHE_DIR"
        ) from None
    return str(cache.folder())
