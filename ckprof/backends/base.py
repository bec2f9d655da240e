"""Defines what a backend supplies: memory, a timer, and a way to make a plan executable."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

from ckprof.compilers.base import Binary
from ckprof.core.dtypes import Array
from ckprof.core.errors import Unsupported, Untested
from ckprof.core.plan import (
    Call,
    Copy,
    HostCall,
    Kernel,
    KernelLaunch,
    LauncherCall,
    Memset,
    Plan,
)
from ckprof.core.symbols import example, filler
from ckprof.core.target import Machine, Target
from ckprof.core.tensor import Tensor

Work: TypeAlias = Callable[[], None]  # queues something on the backend's own stream


@dataclass(frozen=True)
class Executable:
    """Holds a plan that is ready to run. The profiler checks and times it, and `Tuned` calls it."""

    setup: Call
    steps: Call
    collect: Call
    whole: Call  # those three in turn


class Memory(Protocol):
    """The device memory is freed together with this object."""

    @property
    def ptr(self) -> int: ...


class Timer(Protocol):
    def capture(self, work: Sequence[Work], *, strict: bool = False) -> Work:
        """Returns a graph that replays `work`. `strict` refuses work that allocates or frees."""

    def seconds(self, work: Sequence[Work], *, flush: bool = False, waits: bool = False) -> float:
        """Returns the device's time for `work`. `flush` empties the L2 first.

        The host's time is hidden, unless the work itself `waits` for the device.
        """

    def launches(self, work: Sequence[Work]) -> list[tuple[KernelLaunch, Binary]]:
        """Returns the kernels that `work` launches, or none if a graph cannot show them."""

    def power(self, burst: Callable[[], float]) -> dict[str, float | str]:
        """Repeats a burst, which gives its seconds a launch, and returns energy and clocks."""

    def prime(self) -> None:
        """Brings the device into the state that is timed, so that the first bursts count too."""

    def is_shared(self) -> bool:
        """Says whether another process is running kernels on the device just now."""


class Backend(ABC):
    """Queues work in order.

    A kernel's fault raises InstanceError, at the latest in `synchronize`.
    """

    target: Target
    line_info = False  # its binaries know the source's lines
    broken = False  # a fault has made the device useless to this process

    @property
    def stream(self) -> int:
        return 0

    @property
    def timer(self) -> Timer | None:
        return None

    @abstractmethod
    def machine(self) -> Machine:
        """Describes the device and its software.

        It loads the compilers to ask for their versions.
        """

    @abstractmethod
    def attach_thread(self) -> None:
        """Lets the calling thread use the device."""

    @abstractmethod
    def build(self, kernel: Kernel) -> Binary:
        """Compiles a kernel. It is thread-safe, and quick the second time."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int | None = None) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int, stream: int | None = None) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def _launcher(
        self, launch: KernelLaunch, binary: Binary, tensors: Mapping[str, Tensor]
    ) -> Call: ...

    def _host_launcher(
        self, step: LauncherCall, binary: Binary, tensors: Mapping[str, Tensor]
    ) -> Sequence[Call]:
        """Returns its call, and then any call that collects the tensors that it returns."""
        raise Untested("nvcc compiles it, but a host launcher needs a GPU")

    def reset_launchers(self) -> None:  # noqa: B027
        """Has launchers loaded afresh when they are next bound, with new static variables."""

    @abstractmethod
    def _run(self, calls: Sequence[Call], addresses: Mapping[str, int], stream: int) -> None:
        """Makes the calls in order. Any thread may use it."""

    def upload(self, address: int, values: Array) -> None:
        """Copies a contiguous array, which has been read on return. It is thread-safe."""
        self.copy(address, values.ctypes.data, values.nbytes)

    def download(self, address: int, into: Array) -> Array:
        self.copy(into.ctypes.data, address, into.nbytes)
        self.synchronize()
        return into

    def bind(
        self, plan: Plan, tensors: Iterable[Tensor], binaries: Mapping[Kernel, Binary] | None = None
    ) -> Executable:
        """Makes a plan ready to run. Without `binaries`, it compiles the plan's kernels itself."""
        binaries = binaries or {kernel: self.build(kernel) for kernel in plan.kernels}
        named = {tensor.name: tensor for tensor in (*tensors, *plan.scratch)}
        setup, steps, collect = list[Call](), list[Call](), list[Call]()
        for calls, part in (setup, plan.setup), (steps, plan.steps), (collect, plan.collect):
            for step in part:
                if isinstance(step, LauncherCall):
                    call, *collectors = self._host_launcher(step, binaries[step.kernel], named)
                    calls.append(call)
                    collect += collectors
                else:
                    calls.append(self._bind_step(step, named, binaries))
        parts = setup, steps, collect, setup + steps + collect
        return Executable(*(partial(self._run, calls) for calls in parts))

    def bind_open(
        self, plan: Plan, tensors: Iterable[Tensor], binaries: Mapping[Kernel, Binary]
    ) -> Callable[[int], Call]:
        """Returns a function that binds a whole plan at a value of the size that it leaves open."""
        filled = filler((plan, tuple(tensors)))
        return lambda size: self.bind(*filled(size), binaries).whole

    def bind_own(self, launch: KernelLaunch) -> Work:
        """Binds one of ckprof's own helper kernels, whose arguments are plain addresses."""
        return partial(self.bind(Plan((launch,)), ()).whole, {}, self.stream)

    def _bind_step(
        self,
        step: KernelLaunch | Copy | Memset | HostCall,
        tensors: Mapping[str, Tensor],
        binaries: Mapping[Kernel, Binary],
    ) -> Call:
        match step:
            case KernelLaunch():
                binary = binaries[step.kernel]
                self._check_limits(step, binary)
                if binary.unsupported:
                    raise Untested(binary.unsupported)
                return self._launcher(step, binary, tensors)
            case Copy(target, source):
                nbytes = tensors[source].span_bytes
                return lambda at, stream: self.copy(at[target], at[source], nbytes, stream)
            case Memset(target, byte):
                nbytes = tensors[target].span_bytes
                return lambda at, stream: self.fill(at[target], byte, nbytes, stream)
            case HostCall(function):
                return function

    def _check_limits(self, launch: KernelLaunch, binary: Binary) -> None:
        """Raises if the launch is past one of the limits that only the compiler knows."""
        most_shared = self.target.shared_bytes - binary.static_shared_bytes
        if math.prod(launch.block) > binary.most_threads:
            raise Unsupported(f"its launch bounds limit a block to {binary.most_threads} threads")
        if launch.shared_bytes > most_shared:
            raise Unsupported(f"its static shared memory limits the dynamic to {most_shared} bytes")
        if example(launch.grid[0]) % launch.cluster:
            raise Unsupported("its grid is no whole number of clusters")
