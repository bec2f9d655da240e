"""Source to cubin. It needs no GPU and no toolkit, and threads compile in parallel.

CuPy's own compiler would add -ftz, and leave the headers out of its cache key.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from ckprof.compilers.base import Binary
from ckprof.compilers.sources import kernel_text
from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.plan import Kernel

# A user's kernel may use the toolkit's headers, and nothing that nvcc would refuse.
_FOREIGN_OPTIONS = ("--std=c++17", "--no-cache", "--ptxas-options=-v")
_OWN_OPTIONS = (*_FOREIGN_OPTIONS, "--minimal", "-default-device")
_PAST_A_LIMIT = re.compile(r"uses too much \w+ data.*")

# NVRTC has none of the host's headers. Kernels include them for little more than these hold.
_STAND_INS = {path.stem: path.read_text() for path in Path(__file__).with_name("libc").iterdir()}
_STAND_INS |= dict.fromkeys(["stdio", "stdlib", "stddef", "assert"], "")
_HOST_HEADERS = {h: text for k, text in sorted(_STAND_INS.items()) for h in (f"{k}.h", f"c{k}")}


@cache
def version() -> str:
    """To the patch, which only the head of its output tells."""
    try:
        ptx = _run("", ["--minimal", "--no-cache"], "")[1]
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise MachineError(f"NVRTC did not load ({cause}); pip install nvidia-cuda-nvrtc") from None
    return str(re.findall(r", V([\d.]+)", ptx.decode())[0])


def inputs(kernel: Kernel) -> list[str]:
    headers = _HOST_HEADERS.values() if kernel.foreign else ()
    return [*_options(kernel), *headers, kernel.entry, kernel_text(kernel)]


def compile(kernel: Kernel, arch: str, *, line_info: bool) -> Binary:
    options, expression = [f"--gpu-architecture={arch}", *_options(kernel)], ""
    if line_info:
        options.append("-lineinfo")
    if kernel.foreign:
        options += (f"-I{folder}" for folder in _toolkit_headers())
        expression = kernel.entry
    cubin, ptx, log, mangled = _run(kernel_text(kernel), options, expression)
    symbol = mangled or kernel.entry
    report = log.partition(f"'{symbol}'")[2].partition("Compiling entry")[0]
    if not report:
        reason = f'{kernel.source.name} has no extern "C" __global__ function {kernel.entry}'
        raise InstanceError(Status.COMPILE_ERROR, reason)

    def reported(what: str) -> int:
        return int(next(iter(re.findall(rf"(\d+) {what}", report)), 0))

    head = ptx.decode(errors="replace").partition(f".entry {symbol}(")[2].partition("{")[0]
    bounds = re.search(r"\.maxntid ([\d, ]+)", head)
    return Binary(
        symbol=symbol,
        cubin=cubin,
        ptx=ptx,
        registers=reported("reg"),
        spill_bytes=reported("bytes spill"),
        static_shared_bytes=reported("bytes smem"),
        most_threads=math.prod(map(int, bounds[1].split(","))) if bounds else 1024,
    )


def _options(kernel: Kernel) -> tuple[str, ...]:
    return _FOREIGN_OPTIONS if kernel.foreign else _OWN_OPTIONS


@cache
def _toolkit_headers() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    return list(filter(None, map(find_nvidia_header_directory, ("cudart", "cccl"))))


def _run(text: str, options: list[str], expression: str) -> tuple[bytes, bytes, str, str]:
    """The cubin, the PTX, the log, and the mangled name of the entry that `expression` names."""
    from cuda.bindings import nvrtc

    headers = [[x.encode() for x in each] for each in (_HOST_HEADERS.values(), _HOST_HEADERS)]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", len(_HOST_HEADERS), *headers)
    if name := expression.encode():
        nvrtc.nvrtcAddNameExpression(program, name)

    def fetch(size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        content = bytearray(size(program)[1])
        get(program, content)
        return bytes(content)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if failed:
            message = log.strip("\0 \n") or failed.name
            if limit := _PAST_A_LIMIT.search(message):
                raise InstanceError(Status.UNSUPPORTED, limit[0])
            raise InstanceError(Status.COMPILE_ERROR, message)
        cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        return cubin, ptx, log, nvrtc.nvrtcGetLoweredName(program, name)[1].decode() if name else ""
    finally:
        nvrtc.nvrtcDestroyProgram(program)
