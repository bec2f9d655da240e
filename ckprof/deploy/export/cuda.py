"""Writes a winner as one CUDA C++ file."""

import ctypes
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template

from ckprof import compilers
from ckprof.compilers.sources import kernel_text
from ckprof.core.errors import InstanceError, UsageError
from ckprof.core.plan import (
    HostCall,
    Kernel,
    Plan,
)
from ckprof.core.target import DEFAULT_ARCH, Target, with_all_features
from ckprof.core.tensor import Role, Tensor
from ckprof.deploy.export.preparation import Preparation
from ckprof.deploy.export.statements import parameters
from ckprof.deploy.tuner import Winner
from ckprof.version import __version__

_TEMPLATE = Path(__file__).with_name("cuda.cu.in")
_SYSTEM_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"].*$', re.MULTILINE)
_HOPPER_ALONE = """\
// -arch=sm_90a also makes code for other GPUs, which lack these instructions. There it traps.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define volatile(...) ("trap;")
#endif
"""
_TAKEN = "main std run put once buffers random normal workspace Buffer restrict"  # the template's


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


def of_one(op: str, winner: Winner, target: Target, function: str, file: str) -> str:
    plan, tensors = exportable_plan(winner, target), winner.problem.tensors()
    spaces, preparation = namespaces(plan.kernels, function), Preparation.shared_by([plan], tensors)
    parts = {
        "title": comment(f"{op} {winner.problem.label}: {winner.instance.name}"),
        "evidence": comment(evidence(winner, target)),
        "workspace": f"(void) {{ return {preparation.workspace_bytes(plan)}; }}",
        "body": preparation.body(plan, tensors, spaces),
    }
    return whole_file(parts, tensors, preparation, spaces, target, function, file)


def namespaces(kernels: Iterable[Kernel], function: str) -> dict[Kernel, str]:
    return {kernel: f"{function}_kernel{i}" for i, kernel in enumerate(dict.fromkeys(kernels))}


def whole_file(
    parts: Mapping[str, str],
    tensors: Sequence[Tensor],
    preparation: Preparation,
    spaces: Mapping[Kernel, str],
    target: Target,
    function: str,
    file: str,
) -> str:
    """`parts` has the texts that differ where the file takes a size."""
    texts = {kernel: kernel_text(kernel) for kernel in spaces}
    includes = dict.fromkeys(line for t in texts.values() for line in _SYSTEM_INCLUDE.findall(t))
    options = next((kernel.options for kernel in spaces), ())
    usual = {
        "mark": f"// Exported by ckprof {__version__}",
        "arch": with_all_features(target.arch).removeprefix("sm_"),
        "options": comment("".join(f"{shlex.quote(option)} " for option in options)),
        "file": comment(file),
        "tensors": "\n".join(f"//   {_described(tensor)}" for tensor in tensors),
        "includes": "".join(f"{line.strip()}\n" for line in includes),
        "kernels": "\n".join(_enclosed(k, texts[k], space) for k, space in spaces.items()),
        "function": function,
        "entry": f"{function}_prepared" if preparation.sources else function,
        "parameters": parameters(preparation.taken(tensors)),
        "preparing_note": preparation.note(function),
        "preparing": preparation.functions(
            function, tensors, spaces, parts.get("size_parameter", "")
        ),
        "buffers": "\n".join(
            f'      {{"{t.name}", "{t.dtype}", {t.span}, {t.dtype.nbytes(1)}, {t.offset}, '
            f"{t.scale!r}, {int(t.is_written)}}},"
            for t in tensors
        ),
        "arguments": "".join(f"buffers[{i}].data, " for i in range(len(tensors))),
    }
    absent = dict.fromkeys(
        ["notes", "plans", "size_parameter", "size_argument", "example_size"], ""
    )
    return Template(_TEMPLATE.read_text("utf-8")).substitute(usual | absent | dict(parts))


def evidence(winner: Winner, target: Target) -> str:
    if winner.emulated:
        return f"As it stands, it was checked on the emulator, and not timed on {target.name}."
    if winner.time_us:
        return f"Verified, and timed at {winner.time_us:.4g} us, on {target.name}."
    if winner.record:
        return f"Verified on {target.name}, and not timed."
    return "It was chosen by name, and has not been verified or timed."


def comment(text: str) -> str:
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
