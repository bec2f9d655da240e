"""Uses host memory as device memory, and launches kernels through the fiber runtime."""

import ctypes
import itertools
import re
import struct
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import psutil

from ckprof import compilers
from ckprof.backends.arguments import Arguments
from ckprof.backends.base import Backend, Memory
from ckprof.compilers import auto, host
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, Status, Unsupported
from ckprof.core.plan import Call, Kernel, KernelLaunch, TensorMap, round_up
from ckprof.core.target import Machine, Target
from ckprof.core.tensor import Role, Tensor
from ckprof.disk import temporary_file

_RUNTIME = Path(__file__).with_name("runtime")
_ALIGNMENT = 256  # as cudaMalloc gives
_TURN = threading.RLock()  # the runtime's state is the process's


class _HostMemory:
    def __init__(self, nbytes: int) -> None:
        self._bytes = np.empty(nbytes + _ALIGNMENT, np.uint8)
        self.ptr = round_up(self._bytes.ctypes.data, _ALIGNMENT)


class Emulator(Backend):
    def __init__(self, arch: str) -> None:
        self.target = Target.emulating(arch)
        self._runtime_build = ThreadPoolExecutor(1).submit(host.build_runtime, _RUNTIME)

    def machine(self) -> Machine:
        versions = {**auto.versions(), "host_compiler": host.version()}
        return Machine("emulator", self.target, versions)

    def attach_thread(self) -> None:
        """Does nothing, since every thread can use the process's own memory."""

    def build(self, kernel: Kernel) -> Binary:
        """Also compiles the kernel for the modelled GPU, which gives its registers and limits."""
        binary = compilers.build(kernel, self.target.arch, line_info=self.line_info)
        if kernel.is_launcher or kernel.compiler == "triton":
            return binary
        arch = self.target.arch if kernel.foreign else ""  # ours never ask for __CUDA_ARCH__
        try:
            twin = replace(kernel, compiler="host")
            library = compilers.build(twin, arch, line_info=self.line_info).library
        except Unsupported as error:
            return replace(binary, unsupported=str(error))
        return replace(binary, library=library)

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available

    def allocate(self, nbytes: int) -> Memory:
        return _HostMemory(nbytes)

    def copy(self, target: int, source: int, nbytes: int, stream: int | None = None) -> None:
        ctypes.memmove(target, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int, stream: int | None = None) -> None:
        ctypes.memset(address, byte, nbytes)

    def synchronize(self) -> None:
        """Does nothing, since a launch has ended when it returns."""

    @cached_property
    def _runtime(self) -> ctypes.CDLL:
        runtime = _load(self._runtime_build.result(), mode=ctypes.RTLD_GLOBAL)
        runtime.emu_launch.restype = ctypes.c_char_p
        return runtime

    def _run(self, calls: Sequence[Call], addresses: Mapping[str, int], stream: int) -> None:
        with _TURN:
            for call in calls:
                call(addresses, stream)

    def _launcher(
        self, launch: KernelLaunch, binary: Binary, tensors: Mapping[str, Tensor]
    ) -> Call:
        if launch.kernel.compiler == "triton":
            from ckprof.compilers import triton

            return triton.interpreted(launch, tensors)
        table_for = Arguments(launch.arguments, _encoded_map).at_size()
        names = {name: ctypes.create_string_buffer(name.encode()) for name in tensors}
        orders = itertools.count()  # so that each repeat schedules the threads differently

        def call(addresses: Mapping[str, int], stream: int) -> None:
            """Packs the struct `Launch` of `state.h`, and runs the kernel."""
            runtime = self._runtime
            copies = [_load(binary.library, rank) for rank in range(launch.cluster)]
            libraries = [(_address(c.emu_entry), _address(c.emu_dynamic_shared)) for c in copies]
            regions = [
                (_address(names[k]), addresses[k], t.span_bytes, t.role is Role.INPUT)
                for k, t in tensors.items()
            ]
            tables = [np.array(rows, np.uint64) for rows in (libraries, regions)]
            arguments = ctypes.addressof(table_for(addresses))
            pointers = [*(table.ctypes.data for table in tables), arguments]
            numbers = [*(*launch.grid, 1, 1)[:3], *(*launch.block, 1, 1)[:3], launch.cluster]
            numbers += [len(regions), launch.shared_bytes, self.target.shared_bytes, next(orders)]
            if failure := runtime.emu_launch(struct.pack("3Q11I", *pointers, *numbers)).decode():
                status, _, reason = failure.partition(" ")
                if status == "memory":
                    raise MemoryError(reason)
                raise InstanceError(Status(status), _with_lines(reason, binary.library))

        return call


def _with_lines(reason: str, library: bytes) -> str:
    return re.sub(r"@(\d+)", lambda pc: host.source_line(library, int(pc[1])), reason)


def _address(symbol: "ctypes._CData") -> int:
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0


@cache
def _load(library: bytes, rank: int = 0, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Loads a copy for each rank of a cluster, since a block's shared memory is in the library."""
    with temporary_file(library, ".so") as path:
        try:
            return ctypes.CDLL(path, mode)
        except OSError as error:
            raise InstanceError(Status.COMPILE_ERROR, f"the emulator cannot load {error}") from None


def _encoded_map(description: TensorMap, address: int) -> bytes:
    """Encodes `Map` of `state.h`, and keeps the rules of cuTensorMapEncodeTiled."""
    _, element_bytes, extents, stride_bytes, box, offset, *_ = description
    address += offset
    if (
        any(value % 16 for value in (address, *stride_bytes))
        or max(stride_bytes) >= 1 << 40
        or max(box) > 256
        or box[0] * element_bytes not in (16, 32, 64, 128)
    ):
        raise Unsupported(f"the driver would refuse {description}")
    return struct.pack("9Q56x", address, element_bytes, *extents, *stride_bytes, *box)
