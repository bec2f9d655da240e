"""What the profiler asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from ckprof.core.device import Device
from ckprof.core.dtypes import Array
from ckprof.core.plan import Copy, HostCall, Kernel, Launch, Step

Call: TypeAlias = Callable[[], None]
Launcher: TypeAlias = Callable[[Mapping[str, int], int], None]  # takes addresses, and a stream


@dataclass(frozen=True)
class Compiled:
    """What NVRTC made of a source."""

    cubin: bytes
    ptx: bytes
    log: str
    symbol: str  # the entry's name in them


class Memory(Protocol):
    """Device memory that lives as long as this object."""

    @property
    def ptr(self) -> int: ...


class Place(NamedTuple):
    """Where a tensor lies in each set of buffers."""

    addresses: Sequence[int]
    nbytes: int


class Timer(Protocol):
    def capture(self, calls: Sequence[Call]) -> Call:
        """One call that replays all of `calls` as a graph."""

    def seconds(self, calls: Sequence[Call], *, flush: bool = False) -> float:
        """The device's time for `calls`, without the host's; `flush` empties the L2 first."""

    def is_shared(self) -> bool:
        """Whether another process is running kernels on the device just now."""


class Backend(ABC):
    """Work is queued in order. A kernel's fault is an `InstanceError`, by `synchronize` at last."""

    name: str
    device: Device
    versions: Mapping[str, str]
    gpu_id: str | None = None  # the same in every process that uses this GPU
    timer: Timer | None = None
    stream = 0
    broken = False  # a fault has made the device useless to this process

    @abstractmethod
    def attach_thread(self) -> None:
        """Lets the calling thread use the device."""

    @abstractmethod
    def build(self, kernel: Kernel) -> Compiled:
        """Safe to call from several threads, and quick the second time."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def upload(self, address: int, values: Array) -> None:
        """`values` is contiguous. Safe to call from several threads."""

    @abstractmethod
    def download(self, address: int, into: Array) -> Array: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def load(self, kernel: Kernel) -> Any:
        """The kernel, ready to run whatever becomes of its source."""

    @abstractmethod
    def launcher(self, launch: Launch, loaded: Any, nbytes: Mapping[str, int]) -> Launcher:
        """For tensors that move from call to call, with their sizes in `nbytes`."""

    @abstractmethod
    def _bind_launch(
        self, launch: Launch, loaded: Any, places: Mapping[str, Place], sets: int
    ) -> list[Call]: ...

    def bind(self, step: Step, places: Mapping[str, Place], sets: int = 1) -> list[Call]:
        """`step` on each of the first `sets` sets of buffers."""
        match step:
            case Launch():
                return self._bind_launch(step, self.load(step.kernel), places, sets)
            case Copy(target, source):
                pairs = zip(places[target].addresses[:sets], places[source].addresses, strict=False)
                return [partial(self.copy, *pair, places[source].nbytes) for pair in pairs]
            case HostCall(function):
                each = ({name: p.addresses[i] for name, p in places.items()} for i in range(sets))
                return [partial(function, addresses, self.stream) for addresses in each]
