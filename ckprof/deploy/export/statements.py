"""Writes a plan's steps as C++ statements. A number that follows an open size is a formula."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckprof.core import symbols
from ckprof.core.plan import Copy, Kernel, KernelLaunch, Memset, Plan, Pointer, Step, TensorMap
from ckprof.core.symbols import IN_PYTHON, Scalar, Symbol, text_of
from ckprof.core.tensor import Tensor

_C_TYPES = {"f4": "float", "f8": "double", "b1": "bool"}
_IN_C = IN_PYTHON | {
    "/": "double({}) / {}",
    "//": "floor_div({}, {})",
    "%": "{0} - floor_div({0}, {1}) * {1}",
    "<<": "int64_t({}) << {}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "round": "int64_t(llrint({}))",
    "bit_length": "bit_length({})",
}


def formulas(values: Iterable[Any], done: set[str]) -> Iterator[str]:
    """Yields the statements that work out those values, but not the symbols that are `done`."""
    return (f"  const auto {name} = {text};" for name, text in symbols.steps(values, _IN_C, done))


def parameters(tensors: Sequence[Tensor]) -> str:
    return "".join(f"{'' if t.is_written else 'const '}void* {t.name}_, " for t in tensors)


def statements(plan: Plan, tensors: Sequence[Tensor], spaces: Mapping[Kernel, str]) -> list[str]:
    """`spaces` has the namespace of each kernel."""
    spans = {tensor.name: tensor.span_bytes for tensor in (*tensors, *plan.scratch)}
    whole = tuple(spans[x.source if isinstance(x, Copy) else x.target] for x in _whole(plan))
    needed = symbols.found_in((plan.all_steps, tuple(plan.workspace[0].values()), whole))
    steps = (line for step in plan.all_steps for line in _step(step, spaces, spans))
    return [*formulas(needed, set()), *_checks(tensors, plan), *steps, "  return cudaSuccess;"]


def _whole(plan: Plan) -> Iterator[Copy | Memset]:
    return (step for step in plan.all_steps if isinstance(step, Copy | Memset))


def _number(value: Any, c_type: str) -> str:
    return f"{c_type}({value.name})" if isinstance(value, Symbol) else str(value)


def _checks(tensors: Sequence[Tensor], plan: Plan) -> Iterator[str]:
    for tensor in tensors:
        if tensor.count:
            yield f"  CKPROF_TRY(check({tensor.name}_, {tensor.dtype.nbytes(tensor.offset) % 16}));"
    if plan.scratch:
        yield "  CKPROF_TRY(check(workspace, 0));"
    for name, offset in plan.workspace[0].items():
        yield f"  void* const {name}_ = (char*)workspace + {text_of(offset)};"


def _step(step: Step, spaces: Mapping[Kernel, str], spans: Mapping[str, int]) -> Iterator[str]:
    match step:
        case KernelLaunch():
            yield from _launch(step, spaces)
        case Copy(target, source):
            arguments = f"{target}_, {source}_, {text_of(spans[source])}, cudaMemcpyDefault"
            yield f"  CKPROF_TRY(cudaMemcpyAsync({arguments}, stream));"
        case Memset(target, byte):
            arguments = f"{target}_, {byte}, {text_of(spans[target])}"
            yield f"  CKPROF_TRY(cudaMemsetAsync({arguments}, stream));"


def _launch(launch: KernelLaunch, spaces: Mapping[Kernel, str]) -> Iterator[str]:
    yield "  {"
    for i, argument in enumerate(launch.arguments):
        if isinstance(argument, TensorMap):
            numbers = [argument.extents, argument.stride_bytes, (*argument.box, 1)]
            lists = ", ".join(
                "{" + ", ".join(_number(x, f"cuuint{bits}_t") for x in each) + "}"
                for each, bits in zip(numbers, (64, 64, 32), strict=True)
            )
            yield f"    CUtensorMap argument{i};"
            place = _value(Pointer(argument.tensor))
            if isinstance(argument.offset, Symbol) or argument.offset:
                place = f"(const char*){place} + {text_of(argument.offset)}"
            size = argument.element_bytes
            yield f"    CKPROF_TRY(describe(argument{i}, {place}, {size}, {lists}));"
        else:
            yield f"    {_type(argument)} argument{i} = {_value(argument)};"
    pointers = ", ".join(f"&argument{i}" for i in range(len(launch.arguments)))
    grid, block = (
        ", ".join(_number(x, "unsigned") for x in sizes) for sizes in (launch.grid, launch.block)
    )
    yield f"    void* arguments[] = {{{pointers}}};"
    shape = f"dim3({grid}), dim3({block}), {launch.shared_bytes}, {launch.cluster}"
    yield f"    CKPROF_TRY(launch({spaces[launch.kernel]}::ckprof_entry(), {shape},"
    yield f"                      {str(launch.pdl).lower()}, arguments, stream));"
    yield "  }"


def _type(argument: Any) -> str:
    if isinstance(argument, Pointer):
        return "const void*"
    if isinstance(argument, tuple):
        return "struct { " + "".join(f"{_type(a)} f{i}; " for i, a in enumerate(argument)) + "}"
    dtype = _scalar(argument).dtype
    if isinstance(argument, np.void | np.complexfloating):
        return f"struct alignas({dtype.alignment}) {{ uint8_t bytes[{dtype.itemsize}]; }}"
    integer = "int" if dtype.kind == "i" else "uint"
    return _C_TYPES.get(dtype.str[1:], f"{integer}{8 * dtype.itemsize}_t")


def _value(argument: Any) -> str:
    if isinstance(argument, Pointer):
        return f"{argument.tensor}_" if argument.tensor else "nullptr"
    if isinstance(argument, tuple):
        return "{" + ", ".join(map(_value, argument)) + "}"
    if isinstance(argument, Symbol | Scalar):
        return _number(getattr(argument, "symbol", argument), _type(argument))
    scalar = _scalar(argument)
    if isinstance(scalar, np.void | np.complexfloating):
        return "{{" + ", ".join(map(str, scalar.tobytes())) + "}}"
    if scalar.dtype.str[1:] not in ("f4", "f8"):
        bits = scalar.view(np.uint16) if scalar.dtype.kind == "f" else scalar
        return f"{bits.item():d}u" if scalar.dtype.kind == "u" else f"{bits.item():d}"
    text = repr(scalar.item()).replace("inf", "INFINITY").replace("nan", "NAN")
    return f"{text}f" if scalar.itemsize == 4 and text[-1].isdigit() else text


def _scalar(argument: Any) -> np.generic:
    """Of a symbol, it gives only the type."""
    if isinstance(argument, np.generic):
        return argument
    if isinstance(argument, Symbol | Scalar):
        return _scalar(argument.dtype.type(0) if isinstance(argument, Scalar) else 0)
    return np.int32(argument) if isinstance(argument, int) else np.float32(argument)
