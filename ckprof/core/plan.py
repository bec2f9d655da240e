"""A plan is what an instance asks a backend to do, as plain data with symbolic arguments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from ckprof.core.dtypes import DType
from ckprof.core.errors import Unsupported
from ckprof.core.symbols import larger, smaller, uint32
from ckprof.core.target import Target
from ckprof.core.tensor import Role, Tensor

_SCRATCH_ALIGNMENT = 128  # within a workspace
_MAX_THREADS = 1024
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Kernel:
    source: Path
    entry: str
    defines: tuple[tuple[str, str], ...] = ()
    trusted: bool = False  # part of the checking itself, which the emulator does not watch
    # A user's: it may use the toolkit's headers, and its entry may be any C++ name.
    foreign: bool = False
    suffix: str = ""  # text that follows the source
    compiler: str = "nvrtc"
    include_dirs: tuple[Path, ...] = ()
    options: tuple[str, ...] = ()  # in nvcc's spelling
    is_launcher: bool = False  # its entry is a host function
    takes_tensors: bool = False  # and that function takes PyTorch's tensors

    @classmethod
    def of(cls, source: Path, entry: str, **constants: object) -> "Kernel":
        """Returns a kernel in which each constant is a macro, with its name in capitals."""
        return cls(source, entry, tuple((name.upper(), in_c(x)) for name, x in constants.items()))


class Pointer(NamedTuple):
    """Points into a tensor, or is null."""

    tensor: str | None
    offset: int = 0  # bytes


class TensorMap(NamedTuple):
    """Describes a tensor to TMA. Its axes are in order from the contiguous one."""

    tensor: str
    element_bytes: int
    extents: tuple[int, ...]  # in our own kernels: columns, rows, batches
    stride_bytes: tuple[int, ...]  # of all but the first axis
    box: tuple[int, ...]  # 1 along further axes
    offset: int = 0  # bytes
    # The driver's codes. By default: unsigned elements, swizzled by the box's width, padded with 0.
    data_type: int | None = None
    swizzle: int | None = None
    fill: int = 0


# An int reaches the kernel as an int, a float as a float, a plain tuple as a C struct.
Argument: TypeAlias = "int | float | np.generic | Pointer | TensorMap | tuple[Argument, ...]"


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: int = 1  # blocks, along x
    pdl: bool = False  # programmatic dependent launch, under --pdl: it waits for the last kernel
    tiles: int | None = None  # of work, where blocks take more than one each
    cooperative: bool = False
    shares_last_wave: bool = False  # as stream-K does, so that no SM idles in it

    def check_limits(self, target: Target) -> None:
        if (threads := math.prod(self.block)) > _MAX_THREADS:
            raise Unsupported(f"a block of {threads} threads is past the limit of {_MAX_THREADS}")
        if self.shared_bytes > target.shared_bytes:
            limit = f"the limit on {target.arch} is {target.shared_bytes // 1024} KiB"
            raise Unsupported(f"needs {self.shared_bytes / 1024:.4g} KiB of shared memory; {limit}")
        if self.cluster > target.largest_cluster:
            raise Unsupported(f"this GPU has no clusters of {self.cluster} blocks")
        for what, limits in ("block", _MAX_BLOCK), ("grid", _MAX_GRID):
            for axis, size, most in zip("xyz", getattr(self, what), limits, strict=False):
                if not 1 <= size <= most:
                    subject = f"the {what}'s {axis} size of {size}"
                    raise Unsupported(f"{subject} is outside the limits 1..{most}")


@dataclass(frozen=True)
class Copy:
    """Copies one whole tensor to another, through the driver."""

    target: str
    source: str


@dataclass(frozen=True)
class Memset:
    """Sets every byte of a tensor."""

    target: str
    byte: int = 0


# Takes each tensor's address by its name, and a stream.
Call: TypeAlias = Callable[[Mapping[str, int], int], None]


@dataclass(frozen=True)
class HostCall:
    """Calls host code that queues work, such as a vendor's library."""

    function: Call


@dataclass(frozen=True)
class LauncherCall:
    """Calls a host function of a user's file, which launches its kernels itself."""

    kernel: Kernel
    arguments: tuple[Argument, ...]


Step: TypeAlias = KernelLaunch | LauncherCall | Copy | Memset | HostCall


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]  # timed
    setup: tuple[Step, ...] = ()  # untimed, once for each set of buffers
    scratch: tuple[Tensor, ...] = ()  # its own tensors, beside the problem's
    collect: tuple[Step, ...] = ()  # untimed, before a check: fetches outputs kept elsewhere

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return *self.setup, *self.steps, *self.collect

    @property
    def launches(self) -> list[KernelLaunch]:
        return [s for s in (*self.steps, *self.setup, *self.collect) if isinstance(s, KernelLaunch)]

    @property
    def has_launcher(self) -> bool:
        return any(isinstance(step, LauncherCall) for step in self.steps)

    @property
    def kernels(self) -> list[Kernel]:
        steps = *self.steps, *self.setup, *self.collect
        return [step.kernel for step in steps if isinstance(step, KernelLaunch | LauncherCall)]

    @property
    def tensors_of_setup(self) -> set[str]:
        """Returns the tensors that the setup's launches use. An instance's setup only launches."""
        launches = [step for step in self.setup if isinstance(step, KernelLaunch)]
        assert len(launches) == len(self.setup)
        return _tensors_in(tuple(launch.arguments for launch in launches))

    @property
    def setup_alone(self) -> "Plan":
        """Returns the setup as a plan's steps. That plan's scratch is what the setup fills."""
        used = self.tensors_of_setup
        return Plan(self.setup, scratch=tuple(x for x in self.scratch if x.name in used))

    def then(self, other: "Plan") -> "Plan":
        """Returns a plan in which each part of the other follows that part of this one."""
        return Plan(
            self.steps + other.steps,
            self.setup + other.setup,
            self.scratch + other.scratch,
            self.collect + other.collect,
        )

    def overlapping(self, pdl: bool) -> "Plan":
        """Returns the plan, in which launches overlap only if `pdl` is set."""
        if pdl:
            return self
        steps, setup, collect = (
            tuple(replace(x, pdl=False) if isinstance(x, KernelLaunch) else x for x in part)
            for part in (self.steps, self.setup, self.collect)
        )
        return Plan(steps, setup, self.scratch, collect)

    @property
    def workspace(self) -> tuple[dict[str, int], int]:
        """Packs the scratch tensors into one allocation, and returns their offsets and its size."""
        offsets, end = {}, 0
        for tensor in self.scratch:
            offsets[tensor.name] = round_up(end, _SCRATCH_ALIGNMENT)
            end = offsets[tensor.name] + tensor.span_bytes
        return offsets, end


def _tensors_in(argument: object) -> set[str]:
    if isinstance(argument, Pointer | TensorMap):
        return {argument.tensor} if argument.tensor else set()
    return set().union(*map(_tensors_in, argument)) if isinstance(argument, tuple) else set()


def in_c(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def scratch_bytes(name: str, count: int) -> Tensor:
    return Tensor(name, DType.UINT8, (count,), Role.SCRATCH)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def divisor(value: int) -> tuple[int, np.uint32, int]:
    """Returns the `Divisor` of `divisor.cuh`, by Granlund and Montgomery's method."""
    value = smaller(larger(value, 1), 2**31 - 1)
    shift = (value - 1).bit_length()
    return value, uint32((((1 << shift) - value) << 32) // value + 1), shift
