"""Source to cubin. It needs no GPU and no toolkit, and threads compile in parallel.

CuPy's own compiler would add -ftz, and leave the headers out of its cache key.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from ckprof.backends.base import Compiled
from ckprof.backends.cache import cached
from ckprof.backends.sources import NVRTC_OPTIONS, kernel_text
from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.plan import Kernel

_PAST_A_LIMIT = re.compile(r"uses too much \w+ data.*")

# NVRTC has none of the host's headers. Kernels include these for little more than this.
_INTEGERS = "".join(
    f"typedef signed {name} int{bits}_t; typedef unsigned {name} uint{bits}_t;\n"
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"), ("ptr", "long"))
)
_CONSTANTS = {
    "float": "FLT_MAX=3.402823466e38f FLT_MIN=1.175494351e-38f FLT_EPSILON=1.192092896e-7f "
    "DBL_MAX=1.7976931348623157e308 DBL_MIN=2.2250738585072014e-308 DBL_EPSILON=0x1p-52",
    "limits": "INT_MAX=2147483647 INT_MIN=(-2147483647-1) UINT_MAX=4294967295u",
    "math": "INFINITY=__int_as_float(0x7f800000) NAN=__int_as_float(-1) M_PI=3.141592653589793",
    **dict.fromkeys(["stdint", "stdio", "stdlib", "stddef", "assert"], ""),
}
_HOST_HEADERS = {
    header: _INTEGERS * (name == "stdint")
    + "".join(f"#define {each.replace('=', ' ')}\n" for each in constants.split())
    for name, constants in _CONSTANTS.items()
    for header in (f"{name}.h", f"c{name}")
}


@cache
def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise MachineError(f"NVRTC did not load ({cause}); pip install nvidia-cuda-nvrtc") from None
    return f"{major}.{minor}"


def compile_kernel(kernel: Kernel, arch: str, *, line_info: bool = False) -> Compiled:
    usual = _foreign_options() if kernel.foreign else NVRTC_OPTIONS
    options = (f"--gpu-architecture={arch}", *usual, *["-lineinfo"] * line_info)
    files = _compile(kernel_text(kernel), options, kernel.entry * kernel.foreign)
    symbol = files.get("symbol", b"").decode() or kernel.entry
    compiled = Compiled(files["cubin"], files["ptx"], files["log"].decode(errors="replace"), symbol)
    if f"'{symbol}'" not in compiled.log:
        reason = f'{kernel.source.name} has no extern "C" __global__ function {kernel.entry}'
        raise InstanceError(Status.COMPILE_ERROR, reason)
    return compiled


@cache
def _foreign_options() -> tuple[str, ...]:
    """They admit the toolkit's headers, and nothing that nvcc would refuse."""
    folders = filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))
    strict = (option for option in NVRTC_OPTIONS if option not in ("--minimal", "-default-device"))
    return (*strict, *(f"-I{folder}" for folder in folders))


def resources(compiled: Compiled) -> tuple[int, int]:
    """Registers a thread and bytes spilled, as ptxas reports them."""
    report = compiled.log.partition(f"'{compiled.symbol}'")[2]
    registers, spilled = (re.findall(rf"(\d+) {what}", report) for what in ("reg", "bytes spill"))
    return int(registers[0]), int(spilled[0])


@lru_cache(512)
def _compile(text: str, options: tuple[str, ...], name: str) -> dict[str, bytes]:
    """`name` is an entry to be instantiated and mangled, or empty."""
    key = "nvrtc", version(), *options, name, *_HOST_HEADERS.values(), text
    return cached(key, lambda: _run(text, options, name.encode()))


def _run(text: str, options: tuple[str, ...], name: bytes) -> dict[str, bytes]:
    headers = [[x.encode() for x in each] for each in (_HOST_HEADERS.values(), _HOST_HEADERS)]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", len(_HOST_HEADERS), *headers)
    if name:
        nvrtc.nvrtcAddNameExpression(program, name)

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
            "symbol": name and nvrtc.nvrtcGetLoweredName(program, name)[1],
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)
