"""Writes a plan as one CUDA C++ file that needs nothing of ckprof."""

import ctypes
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from ckprof import compilers
from ckprof.compilers.sources import kernel_text
from ckprof.core.errors import InstanceError, UsageError
from ckprof.core.plan import (
    Copy,
    HostCall,
    Kernel,
    KernelLaunch,
    Memset,
    Plan,
    Pointer,
    Step,
    TensorMap,
)
from ckprof.core.target import DEFAULT_ARCH, Target, with_all_features
from ckprof.core.tensor import Role, Tensor
from ckprof.deploy.tuner import Winner
from ckprof.version import __version__

_TEMPLATE = Path(__file__).with_name("export.cu.in")
_SYSTEM_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"].*$', re.MULTILINE)
_HOPPER_ALONE = """\
// -arch=sm_90a also makes code for other GPUs, which lack these instructions. There it traps.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define volatile(...) ("trap;")
#endif
"""
_SETUP_NOTE = "\n// Each call first compresses the sparse operand."
_TAKEN = "main std run put once buffers random normal workspace Buffer restrict"  # the template's
_C_TYPES = {"f4": "float", "f8": "double", "b1": "bool"}


def is_free_name(name: str) -> bool:
    """Says whether a name is free, by asking the compiler and the C library."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in _TAKEN.split():
        return False
    probe = f'__device__ int {name};\nextern "C" __global__ void ckprof_() {{ {name} = 1; }}\n'
    try:
        kernel = Kernel(Path(os.devnull), "ckprof_", foreign=True, suffix=probe)
        compilers.build(kernel, DEFAULT_ARCH)
    except InstanceError:
        return False
    return not hasattr(ctypes.CDLL("libc.so.6"), name) and not re.match("cu(da)?[A-Z]", name)


def exportable_plan(winner: Winner, target: Target) -> Plan:
    """Returns the winner's plan, or raises UsageError with the reason that it has no export."""
    try:
        plan = winner.instance.planned(winner.problem, target).overlapping(winner.pdl)
    except InstanceError as error:
        raise UsageError(str(error)) from None
    if any(kernel.compiler == "triton" for kernel in plan.kernels):
        raise UsageError("a Triton kernel cannot be exported as CUDA C++; see --dump")
    if plan.has_launcher:
        raise UsageError("it cannot be exported: with `host`, the file is its own launcher")
    if any(isinstance(step, HostCall) for step in plan.all_steps):
        raise UsageError("it cannot be exported: its plan calls host code, such as a library")
    if not plan.all_steps:
        raise UsageError("the problem is empty, so there is no kernel to export")
    return plan


def exported(op: str, winner: Winner, target: Target, function: str, file: str) -> str:
    plan = exportable_plan(winner, target)
    texts = {kernel: kernel_text(kernel) for kernel in plan.kernels}
    spaces = {kernel: f"{function}_kernel{i}" for i, kernel in enumerate(texts)}
    tensors = winner.problem.tensors()
    spans = {tensor.name: tensor.span_bytes for tensor in (*tensors, *plan.scratch)}
    includes = dict.fromkeys(line for t in texts.values() for line in _SYSTEM_INCLUDE.findall(t))
    options = plan.kernels[0].options if plan.kernels else ()
    names = [f"{tensor.name}_" for tensor in tensors]
    return Template(_TEMPLATE.read_text("utf-8")).substitute(
        mark=f"// Exported by ckprof {__version__}",
        title=_comment(f"{op} {winner.problem.label}: {winner.instance.name}"),
        evidence=_comment(_evidence(winner, target)),
        arch=with_all_features(target.arch).removeprefix("sm_"),
        options=_comment("".join(f"{shlex.quote(option)} " for option in options)),
        file=_comment(file),
        tensors="\n".join(f"//   {_described(tensor)}" for tensor in tensors),
        setup_note=_SETUP_NOTE if plan.setup else "",
        includes="".join(f"{line.strip()}\n" for line in includes),
        kernels="\n".join(_enclosed(k, texts[k], space) for k, space in spaces.items()),
        function=function,
        workspace_bytes=plan.workspace[1],
        parameters="".join(
            f"{'' if t.is_written else 'const '}void* {name}, "
            for t, name in zip(tensors, names, strict=True)
        ),
        checks="\n".join(_checks(tensors, plan)),
        steps="\n".join(line for step in plan.all_steps for line in _step(step, spaces, spans)),
        buffers="\n".join(
            f'      {{"{t.name}", "{t.dtype}", {t.span}, {t.dtype.nbytes(1)}, {t.offset}, '
            f"{t.scale!r}, {int(t.is_written)}}},"
            for t in tensors
        ),
        arguments="".join(f"buffers[{i}].data, " for i in range(len(tensors))),
    )


def _evidence(winner: Winner, target: Target) -> str:
    if winner.emulated:
        return f"As it stands, it was checked on the emulator, and not timed on {target.name}."
    if winner.time_us:
        return f"Verified, and timed at {winner.time_us:.4g} us, on {target.name}."
    if winner.record:
        return f"Verified on {target.name}, and not timed."
    return "It was chosen by name, and has not been verified or timed."


def _comment(text: str) -> str:
    return re.sub(r"[^ -\[\]-~]", "?", text)


def _described(tensor: Tensor) -> str:
    role = {Role.INPUT: "in", Role.OUTPUT: "out"}.get(tensor.role, "in and out")
    text = f"{tensor.name}: {role}, {tensor.dtype}, {' x '.join(map(str, tensor.shape))}"
    if tensor.span != tensor.count:
        text += ", with batches {} and rows {} elements apart".format(*tensor.strides)
    if tensor.seen_as:
        text += "; that is {} of the shape {} with the strides {}".format(*tensor.seen_as)
    if tensor.offset:
        text += f", starting {tensor.offset} elements past an aligned address"
    return text


def _enclosed(kernel: Kernel, text: str, space: str) -> str:
    """Wraps a kernel in a namespace, so that its macros and symbols cannot clash with another's."""
    body = re.sub(r"^#line .*\n", "", _SYSTEM_INCLUDE.sub("", text), flags=re.MULTILINE)
    body = re.sub(r'extern\s*"C"', 'extern "C++"', body)
    if "wgmma.mma_async" in body:
        body = _HOPPER_ALONE + body
    macros = dict.fromkeys(re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", body, re.MULTILINE))
    entry = f"static const void* ckprof_entry() {{ return (const void*){kernel.entry}; }}\n"
    undefined = "".join(f"#undef {macro}\n" for macro in macros)
    return f"namespace {space} {{\n{body}{entry}{undefined}}}  // namespace {space}\n"


def _checks(tensors: Sequence[Tensor], plan: Plan) -> Iterator[str]:
    for tensor in tensors:
        if tensor.count:
            yield f"  CKPROF_TRY(check({tensor.name}_, {tensor.dtype.nbytes(tensor.offset) % 16}));"
    if plan.scratch:
        yield "  CKPROF_TRY(check(workspace, 0));"
    for name, offset in plan.workspace[0].items():
        yield f"  void* const {name}_ = (char*)workspace + {offset};"


def _step(step: Step, spaces: Mapping[Kernel, str], spans: Mapping[str, int]) -> Iterator[str]:
    match step:
        case KernelLaunch():
            yield from _launch(step, spaces)
        case Copy(target, source):
            arguments = f"{target}_, {source}_, {spans[source]}, cudaMemcpyDefault"
            yield f"  CKPROF_TRY(cudaMemcpyAsync({arguments}, stream));"
        case Memset(target, byte):
            yield f"  CKPROF_TRY(cudaMemsetAsync({target}_, {byte}, {spans[target]}, stream));"


def _launch(launch: KernelLaunch, spaces: Mapping[Kernel, str]) -> Iterator[str]:
    yield "  {"
    for i, argument in enumerate(launch.arguments):
        if isinstance(argument, TensorMap):
            numbers = [argument.extents, argument.stride_bytes, (*argument.box, 1)]
            lists = ", ".join("{" + ", ".join(map(str, each)) + "}" for each in numbers)
            yield f"    CUtensorMap argument{i};"
            place = _value(Pointer(argument.tensor))
            size = argument.element_bytes
            yield f"    CKPROF_TRY(describe(argument{i}, {place}, {size}, {lists}));"
        else:
            yield f"    {_type(argument)} argument{i} = {_value(argument)};"
    pointers = ", ".join(f"&argument{i}" for i in range(len(launch.arguments)))
    grid, block = (", ".join(map(str, sizes)) for sizes in (launch.grid, launch.block))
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
    scalar = _scalar(argument)
    if isinstance(scalar, np.void | np.complexfloating):
        return "{{" + ", ".join(map(str, scalar.tobytes())) + "}}"
    if scalar.dtype.str[1:] not in ("f4", "f8"):
        bits = scalar.view(np.uint16) if scalar.dtype.kind == "f" else scalar
        return f"{bits.item():d}u" if scalar.dtype.kind == "u" else f"{bits.item():d}"
    text = repr(scalar.item()).replace("inf", "INFINITY").replace("nan", "NAN")
    return f"{text}f" if scalar.itemsize == 4 and text[-1].isdigit() else text


def _scalar(argument: float | np.generic) -> np.generic:
    if isinstance(argument, np.generic):
        return argument
    return np.int32(argument) if isinstance(argument, int) else np.float32(argument)
