"""Runs plans on one GPU, whose context opens when it is first used."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import cupy
from cupy.cuda import runtime

from ckprof import compilers
from ckprof.backends.base import Backend, Memory, Timer
from ckprof.backends.cuda import driver, launchers, launching
from ckprof.backends.cuda.timer import GraphTimer
from ckprof.compilers import auto, nvrtc
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, MachineError, Status, Unsupported
from ckprof.core.plan import Call, Kernel, KernelLaunch, LauncherCall, Plan
from ckprof.core.target import Machine, Target
from ckprof.core.tensor import Tensor
from ckprof.disk import temporary_file

_CUDA_ERRORS = (cupy.cuda.driver.CUDADriverError, runtime.CUDARuntimeError)
_current_context = cupy.cuda.driver.ctxGetCurrent


class Cuda(Backend):
    def __init__(self, index: int, arch: str | None = None, *, line_info: bool = False) -> None:
        self._index, self.line_info = index, line_info
        self.target = driver.describe(index, arch)
        self._on_gpu = driver.OnGpu(index)

    @cached_property
    def _stream(self) -> Any:
        self.attach_thread()
        return cupy.cuda.Stream(non_blocking=True)

    @property
    def stream(self) -> int:
        return int(self._stream.ptr)

    @cached_property
    def timer(self) -> Timer:
        return GraphTimer(self, self._stream, driver.uuid(self._index))

    def machine(self) -> Machine:
        driver.require_release_of(nvrtc.version())
        if self.target.runs_on:
            driver.require_ptx_of(nvrtc.version())
        versions = {"driver": driver.version(), **auto.versions(), "cupy": cupy.__version__}
        return Machine("cuda", self.target, versions, driver.uuid(self._index))

    def attach_thread(self) -> None:
        try:
            runtime.setDevice(self._index)
        except _CUDA_ERRORS as error:
            reason = f"GPU {self._index} cannot be used ({error}); see nvidia-smi"
            raise MachineError(reason) from None

    def build(self, kernel: Kernel) -> Binary:
        return compilers.build(kernel, self.target.arch, line_info=self.line_info)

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

    def copy(self, target: int, source: int, nbytes: int, stream: int | None = None) -> None:
        stream = self.stream if stream is None else stream
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream)

    def fill(self, address: int, byte: int, nbytes: int, stream: int | None = None) -> None:
        runtime.memsetAsync(address, byte, nbytes, self.stream if stream is None else stream)

    def synchronize(self) -> None:
        try:
            self._stream.synchronize()
        except _CUDA_ERRORS as error:
            self.broken = True
            raise InstanceError(Status.CRASH, str(error)) from None

    def _launcher(
        self, launch: KernelLaunch, binary: Binary, tensors: Mapping[str, Tensor]
    ) -> Call:
        return self._open_launcher(launch, binary)(0)

    def _open_launcher(self, launch: KernelLaunch, binary: Binary) -> Callable[[int], Call]:
        with self._on_gpu:
            function, most_threads = _load(binary, self._index, self.target)
            if math.prod(launch.block) > most_threads:
                raise Unsupported(f"its registers limit a block to {most_threads} threads")
            return launching.launcher(function, launch)

    def bind_open(
        self, plan: Plan, tensors: Iterable[Tensor], binaries: Mapping[Kernel, Binary]
    ) -> Callable[[int], Call]:
        """Does all but the arithmetic now, where the plan only launches kernels."""
        launches = [step for step in plan.all_steps if isinstance(step, KernelLaunch)]
        if len(launches) < len(plan.all_steps):
            return super().bind_open(plan, tensors, binaries)
        for launch in launches:
            self._check_limits(launch, binaries[launch.kernel])
        opened = [self._open_launcher(launch, binaries[launch.kernel]) for launch in launches]
        return lambda size: partial(self._run, [each(size) for each in opened])

    def _host_launcher(
        self, step: LauncherCall, binary: Binary, tensors: Mapping[str, Tensor]
    ) -> Sequence[Call]:
        if not step.kernel.takes_tensors:
            return [launchers.bind(step, binary)]
        from ckprof.backends.cuda.extensions import Extension

        extension = Extension(step, binary, tensors)
        return extension.call, extension.collect

    def reset_launchers(self) -> None:
        launchers.load.cache_clear()

    def _run(self, calls: Sequence[Call], addresses: Mapping[str, int], stream: int) -> None:
        if _current_context() != self._on_gpu.context:
            with self._on_gpu:
                return self._run(calls, addresses, stream)
        try:
            for call in calls:
                call(addresses, stream)
        except (InstanceError, *_CUDA_ERRORS) as error:
            if getattr(error, "status", None) in (Status.UNSUPPORTED, Status.WRONG):
                raise
            self.broken = True  # it may be the fault of a launch before this one
            raise InstanceError(Status.CRASH, str(error)) from None


@lru_cache(1024)
def _load(binary: Binary, device: int, target: Target) -> tuple[Any, int]:
    """Loads a kernel on the current device, and returns it with its limit of threads a block."""
    code = (binary.ptx, ".ptx") if target.runs_on else (binary.cubin, ".cubin")
    with temporary_file(*code) as path:
        kernel = cupy.RawModule(path=path).get_function(binary.symbol)
        kernel.max_dynamic_shared_size_bytes = target.shared_bytes - kernel.shared_size_bytes
        return kernel.kernel, kernel.max_threads_per_block
