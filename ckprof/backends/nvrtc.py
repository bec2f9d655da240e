"""Source to cubin. It needs no GPU and no toolkit, and threads compile in parallel.

CuPy's own compiler would add -ftz, and leave the headers out of its cache key.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import nvrtc

from ckprof.backends.base import Compiled
from ckprof.backends.cache import cached
from ckprof.backends.sources import NVRTC_OPTIONS, kernel_text
from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.plan import Kernel

_PAST_A_LIMIT = re.compile(r"uses too much \w+ data.*")


@cache
def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise MachineError(f"NVRTC did not load ({cause}); pip install nvidia-cuda-nvrtc") from None
    return f"{major}.{minor}"


def compile_kernel(kernel: Kernel, arch: str, *, line_info: bool = False) -> Compiled:
    options = (f"--gpu-architecture={arch}", *NVRTC_OPTIONS, *["-lineinfo"] * line_info)
    compiled = _compile(kernel_text(kernel), options)
    if f"'{kernel.entry}'" not in compiled.log:
        reason = f'{kernel.source.name} has no extern "C" __global__ function {kernel.entry}'
        raise InstanceError(Status.COMPILE_ERROR, reason)
    return compiled


def resources(compiled: Compiled, entry: str) -> tuple[int, int]:
    """Registers a thread and bytes spilled, as ptxas reports them."""
    report = compiled.log.partition(f"'{entry}'")[2]
    registers, spilled = (re.findall(rf"(\d+) {what}", report) for what in ("reg", "bytes spill"))
    return int(registers[0]), int(spilled[0])


@lru_cache(512)
def _compile(text: str, options: tuple[str, ...]) -> Compiled:
    files = cached(("nvrtc", version(), *options, text), lambda: _run(text, options))
    return Compiled(files["cubin"], files["ptx"], files["log"].decode())


def _run(text: str, options: tuple[str, ...]) -> dict[str, bytes]:
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])

    def fetch(size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        content = bytearray(size(program)[1])
        get(program, content)
        return bytes(content)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
        if failed:
            message = log.decode(errors="replace").strip() or failed.name
            if limit := _PAST_A_LIMIT.search(message):
                raise InstanceError(Status.UNSUPPORTED, limit[0])
            raise InstanceError(Status.COMPILE_ERROR, message)
        return {
            "cubin": fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            "ptx": fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0"),
            "log": log,
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)
