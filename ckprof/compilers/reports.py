"""Reads the logs of NVRTC and nvcc, for a kernel's resources or the reason that it failed."""

import math
import re

from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, Status, Unsupported
from ckprof.core.plan import Kernel

_PAST_A_LIMIT = re.compile(r"uses too much \w+ data.*")
_ASSERTION = re.compile(r"(?m)^(.*)\((\d+)\): error: static assertion failed(.*\n.*)")
_FIRST_ERROR = re.compile(r"^(.*)\(\d+\): (?:catastrophic )?error.*\n(.*)", re.MULTILINE)


def binary_of(kernel: Kernel, symbol: str, cubin: bytes, ptx: bytes, log: str) -> Binary:
    report = log.partition(f"entry function '{symbol}'")[2].partition("Compiling entry")[0]
    if not report:
        reason = f"{kernel.source.name} has no __global__ function {kernel.entry}"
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


def failure(kernel: Kernel, log: str) -> InstanceError:
    if limit := _PAST_A_LIMIT.search(log):
        return Unsupported(limit[0])
    asserted = _ASSERTION.findall(log) if kernel.foreign else []
    # ckprof's own assertions, on the arguments, are in a file of that name.
    if asserted and all(file != "arguments" for file, _, _ in asserted):
        file, line, text = asserted[0]
        message, _, code = text.partition("\n")
        said = message.removeprefix(" with").strip() or code.strip()
        return Unsupported(f"the static_assert at {file.rpartition('/')[2]}:{line} fails: {said}")
    first = _FIRST_ERROR.search(log)
    if first and first[1].startswith("/") and not first[1].startswith(str(kernel.source.parent)):
        words, header = re.findall(r"\w+", first[2]), first[1].rpartition("/")[2]
        for name in (name for name, _ in kernel.defines if name in words):
            log = f"the parameter {name} is a macro, and {header} has a {name} of its own; {log}"
    return InstanceError(Status.COMPILE_ERROR, log)
