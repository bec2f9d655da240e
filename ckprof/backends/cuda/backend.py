"""One GPU, one stream."""

from collections.abc import Mapping
from functools import partial

import cupy
import numpy as np
from cupy.cuda import runtime

from ckprof.backends import nvrtc
from ckprof.backends.arguments import pack
from ckprof.backends.base import Backend, Call, Compiled, Launcher, Memory, Place
from ckprof.backends.cuda import driver
from ckprof.backends.cuda.functions import Function, Relauncher, load_function
from ckprof.backends.cuda.timer import GraphTimer
from ckprof.core.device import HOPPER, Device
from ckprof.core.dtypes import Array
from ckprof.core.errors import InstanceError, MachineError, Status, UsageError
from ckprof.core.plan import Kernel, Launch

_CUDA_ERRORS = (cupy.cuda.driver.CUDADriverError, runtime.CUDARuntimeError)


class Cuda(Backend):
    name = "cuda"

    def __init__(self, index: int, *, line_info: bool) -> None:
        if index >= (count := runtime.getDeviceCount()):
            raise UsageError(f"--device {index} is outside 0..{count - 1}, this machine's GPUs")
        self._index, self._line_info = index, line_info
        self.device = _describe(index)
        self.gpu_id = driver.uuid(index)
        self.versions = {
            "driver": driver.version(),
            "nvrtc": nvrtc.version(),
            "cupy": cupy.__version__,
        }
        try:
            runtime.setDevice(index)
            self._stream = cupy.cuda.Stream(non_blocking=True)
        except _CUDA_ERRORS as error:
            raise MachineError(f"GPU {index} cannot be used ({error}); see nvidia-smi") from None
        self.stream = self._stream.ptr
        self.timer = GraphTimer(self, self._stream)

    def attach_thread(self) -> None:
        runtime.setDevice(self._index)

    def build(self, kernel: Kernel) -> Compiled:
        return nvrtc.compile_kernel(kernel, self.device.arch, line_info=self._line_info)

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0])

    def allocate(self, nbytes: int) -> Memory:
        # Not from CuPy's pool: compute-sanitizer must see where each tensor ends.
        try:
            memory: Memory = cupy.cuda.Memory(nbytes)
        except runtime.CUDARuntimeError as error:
            raise MachineError(
                f"the GPU has no room for {nbytes / 1e9:.3g} GB more ({error}); "
                "free its memory, or use a smaller problem"
            ) from None
        return memory

    def upload(self, address: int, values: Array) -> None:
        self.copy(address, values.ctypes.data, values.nbytes)  # returns once it has read them

    def download(self, address: int, into: Array) -> Array:
        self.copy(into.ctypes.data, address, into.nbytes)
        self.synchronize()
        return into

    def copy(self, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self.stream)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        runtime.memsetAsync(address, byte, nbytes, self.stream)

    def synchronize(self) -> None:
        try:
            self._stream.synchronize()
        except _CUDA_ERRORS as error:
            self.broken = True
            raise InstanceError(Status.CRASH, str(error)) from None

    def load(self, kernel: Kernel) -> Function:
        return load_function(self.build(kernel), self._index, self.device.arch)

    def launcher(self, launch: Launch, loaded: Function, nbytes: Mapping[str, int]) -> Launcher:
        return Relauncher(launch, loaded, self._index)

    def _bind_launch(
        self, launch: Launch, loaded: Function, places: Mapping[str, Place], sets: int
    ) -> list[Call]:
        start = loaded.starter(launch)
        columns = [pack(a, places, sets, driver.encode_tensor_maps) for a in launch.arguments]
        # A row of pointers to the arguments for each set. CuPy's own call would build one anew
        # at every launch, which takes longer than a small kernel runs.
        firsts, sizes = [c.ctypes.data for c in columns], [c.itemsize for c in columns]
        table = (np.outer(np.arange(sets), sizes) + firsts).astype(np.uint64)
        call = partial(self._launch, (loaded, columns, table), start)
        return [partial(call, table.ctypes.data + i * 8 * len(columns)) for i in range(sets)]

    def _launch(self, _kept_alive: object, start: driver.Starter, arguments: int) -> None:
        try:
            start(arguments, self.stream)
        except InstanceError:
            self.broken = True  # it may be the fault of a launch before this one
            raise


def _describe(index: int) -> Device:
    facts = runtime.getDeviceProperties(index)
    name, arch = facts["name"].decode(), f"sm_{facts['major']}{facts['minor']}"
    if facts["major"] < 8:
        raise MachineError(f"{name} is {arch}, and ckprof needs sm_80; use --backend emulator")
    kilohertz, bus_bits = (
        runtime.deviceGetAttribute(attribute, index)
        for attribute in (
            runtime.cudaDevAttrMemoryClockRate,
            runtime.cudaDevAttrGlobalMemoryBusWidth,
        )
    )
    return Device(
        name,
        HOPPER if arch == "sm_90" else arch,
        facts["multiProcessorCount"],
        facts["totalGlobalMem"],
        facts["l2CacheSize"],
        peak_gbps=round(2 * kilohertz * bus_bits / 8e6, 1),
    )
