"""A problem has sizes, types and tensors, and says which result is right."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from ckprof.core.dtypes import Array
from ckprof.core.fills import Fill
from ckprof.core.options import Options
from ckprof.core.plan import Plan
from ckprof.core.record import MAIN, Answer
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor

STANDARD = "standard"  # the error bound that every instance is held to


@dataclass(frozen=True)
class Sample:
    """Holds the data that a reference is computed on."""

    inputs: Mapping[str, Array]
    fill: Fill | None  # None when any input is the user's own, or at an edge
    bounds: frozenset[str] = frozenset([STANDARD])
    at_edge: bool = False
    draw: str = MAIN


@dataclass(frozen=True)
class Expected:
    """Holds consecutive elements of one output, from its `first` in row-major order."""

    tensor: str
    first: int
    values: Array
    # By bound, the error allowed before the last rounding. Empty for an exact output.
    errors: Mapping[str, Array] = field(default_factory=dict)
    otherwise: Array | None = None  # of a two-valued output: what is right as well


Chunk: TypeAlias = Callable[[], Sequence[Expected]]


@dataclass(frozen=True)
class DeviceReference:
    """Computes the reference of a problem with one output on the GPU.

    The plan writes floats: the values to VALUES, and the errors to the name of each bound.
    """

    VALUES: ClassVar[str] = "expected values"

    plan: Plan
    spot_checks: Sequence[Chunk]  # the host's, which it has to match


@dataclass(frozen=True)
class Problem(Options, ABC):
    """Each field is a size, a type or an option, and is also a flag."""

    @abstractmethod
    def tensors(self) -> Sequence[Tensor]: ...

    def reference(self, sample: Sample) -> Iterable[Chunk]:
        """Returns independent pieces of work that together give every output element."""
        return ()

    def device_reference(self, sample: Sample) -> DeviceReference | None:
        return None

    @property
    def identity(self) -> Mapping[str, Any]:
        """Returns the values by which records tell this problem from others."""
        return self.values()

    @property
    def criteria(self) -> object:
        """Returns the code and values that decide what is right, for the fingerprint."""
        return type(self)

    def _unset_if(self, name: str, usual: object) -> None:
        """Sets a field to None if it has its usual value, so that a problem has only one form."""
        if getattr(self, name) == usual:
            object.__setattr__(self, name, None)

    def stride_fields(self, tensor: str, strides: tuple[int, ...] | None) -> Mapping[str, Any]:
        """Returns the fields that describe a caller's array, if kernels take them at run time.

        `strides` are those of all its axes but the last, or None if it is contiguous.
        """
        return {}

    def unread_inputs(self) -> Sequence[str]:
        """Returns the op's inputs that these options leave out. Loading one is no error."""
        return ()

    def adapted(self, name: str, drawn: Array) -> Array:
        """Returns a generated input, changed to meet the problem's preconditions."""
        return drawn

    def completed(self, inputs: dict[str, Array], kept: Collection[str], seed: int) -> None:
        """Replaces the inputs that are made from others, except those to be `kept`."""

    def for_exact_pass(self, inputs: dict[str, Array]) -> None:
        """Changes that pass's small integers, where they need a pattern to show every fault."""

    def notices(self, drawn: Mapping[str, Array]) -> Iterable[str]:
        """Returns what a user may not expect of the generated inputs, or of the check."""
        return ()

    def advice(self, sample: Sample, error: float) -> str | None:
        """Returns what may help with a failure, whose worst error is so many times its bound."""
        return None

    def check_loaded(self, loaded: Mapping[str, Array]) -> None:
        """Raises UsageError for a user's tensor that the op cannot take."""

    def answer(self, load: Callable[[], Mapping[str, Array]]) -> Answer | None:
        """Returns the answer, if the problem asks a question about the user's tensors."""
        return None

    @property
    def flops(self) -> int:
        """Returns zero where the work is bound by bandwidth, so that no rate is printed."""
        return 0

    def peak_tflops(self, target: Target) -> float:
        """Returns the highest rate that the hardware can reach on this problem's arithmetic."""
        dtypes = [tensor.dtype for tensor in self.tensors() if tensor.dtype.bits == 8]
        has_bytes = any(dtype.is_integer for dtype in dtypes)  # which may each hold two of fp4
        gain = 4 if has_bytes and target.fp4 else 2 if dtypes else 1
        return target.peak_tflops * gain * (2 if has_bytes and target.halves_fp32_sums else 1)

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes * tensor.transfers for tensor in self.tensors())

    @property
    def reference_bytes(self) -> int:
        """Returns the host memory that the reference holds throughout, beside the inputs."""
        return 0

    @property
    def is_empty(self) -> bool:
        return not any(tensor.count for tensor in self.tensors() if tensor.is_written)

    @property
    def works_in_place(self) -> bool:
        return any(tensor.is_updated for tensor in self.tensors())

    @property
    def needs_exact_pass(self) -> bool:
        """Says whether the bound is too wide to trust without a further check on small integers."""
        return False

    def reduced(self) -> Self:
        """Returns a shape that the emulator can afford, and that the same instances support."""
        return self

    def reduced_for_edges(self) -> Self:
        """Returns a shape at which several more draws cost little."""
        return self.reduced()

    @property
    def label(self) -> str:
        """Returns the sizes, type and other non-default values: `384x3072x768 fp16 beta=1.0`."""
        options, values = self.options(), self.values()
        words = [self._size_label]
        words += [str(values[name]) for name in ("dtype", "layout") if name in options]
        for name, value in self.changed().items():
            if isinstance(value, bool):
                words.append(name if value else f"no-{name}")
            elif not options[name].size and name not in ("dtype", "layout"):
                words.append(f"{name}={options[name].kind.show(value)}")
        return " ".join(words).replace("_", "-")

    @property
    def _size_label(self) -> str:
        values = self.values()
        return "x".join(o.kind.show(values[name]) for name, o in self.options().items() if o.size)

    @property
    def remark(self) -> str | None:
        """Returns anything that a user should know of how the problem is understood."""
        return None

    @property
    def warning(self) -> str | None:
        """Returns the reason, if any, that its own arguments make the result zero for all data."""
        return None

    @property
    def sample_key(self) -> str:
        """Problems with the same key draw the same instances under --sample."""
        return self.label


P = TypeVar("P", bound=Problem)
