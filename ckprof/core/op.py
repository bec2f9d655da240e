"""What an operation supplies: problems, instances and baselines."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from ckprof.core.device import Device
from ckprof.core.dtypes import Array
from ckprof.core.fills import Fill
from ckprof.core.options import Options
from ckprof.core.plan import Plan
from ckprof.core.record import Answer
from ckprof.core.tensor import Tensor

if TYPE_CHECKING:
    from ckprof.core.space import Space

STANDARD = "standard"  # the error bound that every instance is held to


@dataclass(frozen=True)
class Sample:
    """The data that a reference is computed on."""

    inputs: Mapping[str, Array]
    fill: Fill | None  # None when any input is the user's own
    bounds: frozenset[str] = frozenset([STANDARD])


@dataclass(frozen=True)
class Expected:
    """A run of one output's elements, from its `first` in row-major order."""

    tensor: str
    first: int
    values: Array
    # By bound, the error allowed before the last rounding. Empty for an exact output.
    errors: Mapping[str, Array] = field(default_factory=dict)
    otherwise: Array | None = None  # of a two-valued output: what is right as well


Chunk: TypeAlias = Callable[[], Sequence[Expected]]


@dataclass(frozen=True)
class Problem(Options, ABC):
    """Sizes and types; each field is a flag."""

    @abstractmethod
    def tensors(self) -> Sequence[Tensor]: ...

    @abstractmethod
    def reference(self, sample: Sample) -> Iterable[Chunk]:
        """Independent pieces of work that together give every output element, in float64."""

    def _unset_if(self, name: str, usual: object) -> None:
        """For `__post_init__`: a value that None stands for becomes None."""
        if getattr(self, name) == usual:
            object.__setattr__(self, name, None)

    def unread_inputs(self) -> Sequence[str]:
        """Inputs of the op that these options leave out. Loading one is no error."""
        return ()

    def adapted(self, name: str, drawn: Array) -> Array:
        """A generated input, made fit for the problem."""
        return drawn

    def check_loaded(self, loaded: Mapping[str, Array]) -> None:
        """Raises UsageError for a user's tensor that the op cannot take."""

    def answer(self, load: Callable[[], Mapping[str, Array]]) -> Answer | None:
        """For a problem that asks a question of the user's tensors."""
        return None

    @property
    def flops(self) -> int:
        """Zero where the work is bound by bandwidth and no rate is printed."""
        return 0

    @property
    def bytes(self) -> int:
        return sum(
            tensor.nbytes * (tensor.is_read + tensor.is_written) for tensor in self.tensors()
        )

    @property
    def reference_bytes(self) -> int:
        """The host memory that the reference holds throughout, beside the inputs."""
        return 0

    @property
    def is_empty(self) -> bool:
        return not any(tensor.count for tensor in self.tensors() if tensor.is_written)

    @property
    def needs_exact_pass(self) -> bool:
        """Whether the bound is too wide to trust without a second check on small integers."""
        return False

    def reduced(self) -> Self:
        """A shape that the emulator can afford and the same instances support."""
        return self

    @property
    def label(self) -> str:
        """Sizes, type and whatever differs from the defaults: `384x3072x768 fp16 beta=1.0`."""
        options = self.options()
        words = [self._size_label]
        words += [str(getattr(self, name)) for name in ("dtype", "layout") if name in options]
        for name, value in self.changed().items():
            if isinstance(value, bool):
                words.append(name if value else f"no-{name}")
            elif not options[name].size and name not in ("dtype", "layout"):
                words.append(f"{name}={options[name].kind.show(value)}")
        return " ".join(words).replace("_", "-")

    @property
    def _size_label(self) -> str:
        return "x".join(
            o.kind.show(getattr(self, o.name)) for o in self.options().values() if o.size
        )

    @property
    def remark(self) -> str | None:
        """What a person should know of how the problem is understood."""
        return None

    @property
    def warning(self) -> str | None:
        """Why a pass would prove little."""
        return None

    @property
    def sample_key(self) -> str:
        """Problems with the same key draw the same instances under --sample."""
        return self.label


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Instance(ABC, Generic[P]):
    """One configuration of a kernel; its fields are compile-time constants."""

    family: ClassVar[str]

    @property
    @abstractmethod
    def name(self) -> str:
        """Stable across releases, since stored records match by it."""

    @abstractmethod
    def plan(self, problem: P, device: Device) -> Plan: ...

    def unsupported(self, problem: P, arch: str) -> str | None:
        """Why it cannot run `problem`. The plan's launch limits are checked besides."""
        return None

    @property
    def is_legal(self) -> bool:
        """Whether the parameters make a kernel at all."""
        return True

    @property
    def params(self) -> dict[str, Any]:
        return {"family": self.family} | {f.name: getattr(self, f.name) for f in fields(self)}

    @classmethod
    def space(cls, **axes: Iterable[Any]) -> Iterator[Self]:
        """Every legal combination of the axes' values, the last axis fastest."""
        for values in itertools.product(*axes.values()):
            instance = cls(**dict(zip(axes, values, strict=True)))
            if instance.is_legal:
                yield instance


@dataclass(frozen=True)
class Variant:
    """One way to run a baseline. The fastest that passes stands for it."""

    plan: Plan
    params: Mapping[str, Any]
    bound: str = STANDARD
    problem: Problem | None = None  # where the baseline does other work, as a copy does


@dataclass(frozen=True)
class Baseline(Generic[P]):
    name: str
    # Raises InstanceError with the reason where it cannot run; gives none where it has no point.
    variants: Callable[[P, Device], Sequence[Variant]]
    version: Callable[[], object] | None = None  # of its library; raises likewise
    # The bounds other than the standard that its variants will name, known before they are found.
    bounds: Callable[[P], Sequence[str]] | None = None
    asked_by: str | None = None  # it runs only where --baseline gives this name
    gain: str | None = None  # what to call it in a second ratio, beside that to the one to beat


@dataclass(frozen=True, eq=False)
class Op(Generic[P]):
    name: str
    example: str  # flags for --help
    problem: type[P]
    instances: tuple[Instance[P], ...]
    builtin: tuple[Mapping[str, Any], ...]  # the sizes of the built-in problem list
    baselines: tuple[Baseline[P], ...] = ()  # the first that runs is the one to beat
    space: "Space | None" = None  # of a user's kernel; `instances` is empty if it is too large
    command: tuple[str, ...] = ()  # the words that run it, where its name will not do
