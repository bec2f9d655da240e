"""Kernels that are loaded on a GPU, and their launch on tensors that move from call to call."""

import ctypes
import math
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from ckprof.backends.arguments import moving_parts, pack
from ckprof.backends.base import Compiled, Place
from ckprof.backends.cuda import driver
from ckprof.core.device import shared_memory_limit
from ckprof.core.errors import InstanceError, Status
from ckprof.core.plan import Launch, TensorMap

_PORTABLE_CLUSTER = 8
_THIS_THREAD = threading.local()


class Function(NamedTuple):
    handle: Any
    most_threads: int
    most_shared: int  # dynamic

    def starter(self, launch: Launch) -> driver.Starter:
        if math.prod(launch.block) > self.most_threads:
            reason = f"its registers or launch bounds limit a block to {self.most_threads} threads"
            raise InstanceError(Status.UNSUPPORTED, reason)
        if launch.shared_bytes > self.most_shared:
            reason = f"its static shared memory limits the dynamic to {self.most_shared} bytes"
            raise InstanceError(Status.UNSUPPORTED, reason)
        if launch.cluster > _PORTABLE_CLUSTER:
            driver.allow_large_clusters(self.handle.ptr)
        return driver.starter(self.handle.ptr, launch)


@lru_cache(1024)
def load_function(compiled: Compiled, device: int, arch: str) -> Function:
    with cupy.cuda.Device(device), tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.cubin)
        file.flush()
        kernel = cupy.RawModule(path=file.name).get_function(compiled.symbol)
        most_shared = shared_memory_limit(arch) - kernel.shared_size_bytes
        kernel.max_dynamic_shared_size_bytes = most_shared
        return Function(kernel.kernel, kernel.max_threads_per_block, most_shared)


class Relauncher:
    """Packs the arguments once. A later call rewrites only the addresses that have changed."""

    def __init__(self, launch: Launch, function: Function, device: int) -> None:
        self._launch, self._function, self._device = launch, function, device
        self._start = function.starter(launch)
        self._turn = threading.Lock()
        self._addresses: Mapping[str, int] = {}

    def __call__(self, addresses: Mapping[str, int], stream: int) -> None:
        current = runtime.getDevice()
        if current != self._device or not hasattr(_THIS_THREAD, "has_context"):
            _THIS_THREAD.has_context = True
            runtime.setDevice(self._device)
        try:
            with self._turn:
                if not self._addresses:
                    self._pack(addresses)
                elif addresses is not self._addresses:
                    for name, offset, encode, target in self._moving:
                        if addresses[name] != self._addresses[name]:
                            target[:] = encode(addresses[name] + offset)
                self._addresses = addresses
                self._start(self._table_address, stream)
        finally:
            if current != self._device:
                runtime.setDevice(current)

    def _pack(self, addresses: Mapping[str, int]) -> None:
        places = {name: Place([address], 0) for name, address in addresses.items()}
        arguments = self._launch.arguments
        self._packed = [pack(a, places, 1, driver.encode_tensor_maps) for a in arguments]
        self._table = np.array([packed.ctypes.data for packed in self._packed], np.uint64)
        self._table_address = self._table.ctypes.data
        self._moving: list[tuple[str, int, Callable[[int], bytes], memoryview]] = []
        for pair in zip(arguments, self._packed, strict=True):
            for part, view in moving_parts(*pair):
                name, encode = part.tensor or "", _pointer_bytes
                if isinstance(part, TensorMap):
                    encode = driver.tensor_map_encoder(part, addresses[name] + part.offset)
                target = (ctypes.c_ubyte * view.itemsize).from_address(view.ctypes.data)
                self._moving.append((name, part.offset, encode, memoryview(target).cast("B")))


def _pointer_bytes(address: int, /) -> bytes:
    return address.to_bytes(8, "little")
