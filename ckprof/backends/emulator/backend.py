"""Host memory as device memory, and launches through the fiber runtime."""

import ctypes
import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial

import numpy as np
import psutil

from ckprof.backends import nvrtc
from ckprof.backends.arguments import pack
from ckprof.backends.base import Backend, Call, Compiled, Launcher, Memory, Place
from ckprof.backends.emulator import compiler
from ckprof.core.device import Device, shared_memory_limit
from ckprof.core.dtypes import Array
from ckprof.core.errors import InstanceError, Status
from ckprof.core.plan import Kernel, Launch, TensorMap, round_up

_ALIGNMENT = 256  # as cudaMalloc gives


class _HostMemory:
    def __init__(self, nbytes: int) -> None:
        self._bytes = np.empty(nbytes + _ALIGNMENT, np.uint8)
        self.ptr = round_up(self._bytes.ctypes.data, _ALIGNMENT)


class Emulator(Backend):
    name = "emulator"

    def __init__(self, arch: str) -> None:
        self.device = Device.modelled(arch)
        self.versions = {"nvrtc": nvrtc.version(), "host_compiler": compiler.version()}
        self._runtime_build = ThreadPoolExecutor(1).submit(compiler.build_runtime)

    def attach_thread(self) -> None:
        """Its memory is the process's own."""

    def build(self, kernel: Kernel) -> Compiled:
        compiled = nvrtc.compile_kernel(kernel, self.device.arch)
        with suppress(InstanceError):  # binding tells of it, once NVRTC's figures are on record
            compiler.build_kernel(kernel)
        return compiled

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available

    def allocate(self, nbytes: int) -> Memory:
        return _HostMemory(nbytes)

    def upload(self, address: int, values: Array) -> None:
        self.copy(address, values.ctypes.data, values.nbytes)

    def download(self, address: int, into: Array) -> Array:
        self.copy(into.ctypes.data, address, into.nbytes)
        return into

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def synchronize(self) -> None:
        """Launches end before they return."""

    @cached_property
    def _runtime(self) -> ctypes.CDLL:
        runtime = _load(self._runtime_build.result(), mode=ctypes.RTLD_GLOBAL)
        runtime.emu_launch.restype = ctypes.c_char_p
        return runtime

    def load(self, kernel: Kernel) -> bytes:
        return compiler.build_kernel(kernel)

    def launcher(self, launch: Launch, loaded: bytes, nbytes: Mapping[str, int]) -> Launcher:
        def start(addresses: Mapping[str, int], stream: int) -> None:
            places = {name: Place([address], nbytes[name]) for name, address in addresses.items()}
            self._bind_launch(launch, loaded, places, 1)[0]()

        return start

    def _bind_launch(
        self, launch: Launch, library: bytes, places: Mapping[str, Place], sets: int
    ) -> list[Call]:
        if launch.grid[0] % launch.cluster:
            raise InstanceError(Status.UNSUPPORTED, "its grid is no whole number of clusters")
        columns = [
            pack(argument, places, sets, _encode_tensor_maps) for argument in launch.arguments
        ]
        orders = itertools.count()  # so that each repeat schedules the threads differently
        return [
            partial(self._run, launch, library, places, columns, i, orders) for i in range(sets)
        ]

    def _run(
        self,
        launch: Launch,
        library: bytes,
        places: Mapping[str, Place],
        columns: list[Array],
        which: int,
        orders: Iterator[int],
    ) -> None:
        """Lays out `Launch` of `state.h`."""
        runtime = self._runtime
        names = [ctypes.create_string_buffer(name.encode()) for name in places]
        copies = [_load(library, rank) for rank in range(launch.cluster)]
        tables = [
            np.array(rows, np.uint64)
            for rows in (
                [(_address(c.emu_entry), _address(c.emu_dynamic_shared)) for c in copies],
                [
                    (_address(name), place.addresses[which], place.nbytes)
                    for name, place in zip(names, places.values(), strict=True)
                ],
                [column[which:].ctypes.data for column in columns],
            )
        ]
        numbers = [
            *(*launch.grid, 1, 1)[:3],
            *(*launch.block, 1, 1)[:3],
            launch.cluster,
            len(names),
        ]
        numbers += [launch.shared_bytes, shared_memory_limit(self.device.arch), next(orders)]
        description = np.array([table.ctypes.data for table in tables], np.uint64).tobytes()
        failure = runtime.emu_launch(description + np.array(numbers, np.uint32).tobytes()).decode()
        if failure:
            status, _, reason = failure.partition(" ")
            reason = re.sub(r"@(\d+)", lambda pc: compiler.source_line(library, int(pc[1])), reason)
            raise InstanceError(Status(status), reason)


def _address(symbol: "ctypes._CData") -> int:
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0


@cache
def _load(library: bytes, rank: int = 0, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """A copy of its own for each rank in a cluster, since shared memory is the library's."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        try:
            return ctypes.CDLL(file.name, mode)
        except OSError as error:
            raise InstanceError(Status.COMPILE_ERROR, f"the emulator cannot load {error}") from None


def _encode_tensor_maps(description: TensorMap, addresses: tuple[int, ...]) -> bytes:
    """`Map` of `state.h`, under the rules of cuTensorMapEncodeTiled."""
    _, element_bytes, extents, stride_bytes, box, _ = description
    aligned = all(value % 16 == 0 for value in (*addresses, *stride_bytes))
    if (
        not aligned
        or max(stride_bytes) >= 1 << 40
        or max(box) > 256
        or box[0] * element_bytes not in (16, 32, 64, 128)
    ):
        raise InstanceError(Status.UNSUPPORTED, f"the driver would refuse {description}")
    fields = np.array([element_bytes, *extents, *stride_bytes, *box], np.uint64).tobytes()
    return b"".join((np.uint64(a).tobytes() + fields).ljust(128, b"\0") for a in addresses)
