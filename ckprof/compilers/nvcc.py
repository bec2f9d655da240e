"""Compiles a user's whole file with nvcc, from NVIDIA's wheels or from a toolkit.

A kernel becomes a cubin, as under NVRTC. A host launcher becomes a shared library.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from ckprof.compilers import pytorch
from ckprof.compilers.base import Binary
from ckprof.compilers.releases import command_for, headers_in, release_of
from ckprof.compilers.reports import binary_of, failure
from ckprof.compilers.sources import include_folders, unit_inputs, unit_text
from ckprof.core.errors import InstanceError, MachineError
from ckprof.core.plan import Kernel
from ckprof.core.target import with_all_features

_OPTIONS = ("-std=c++17", "-O3", "--expt-relaxed-constexpr", "--extended-lambda", "-w", "--keep")
_LAUNCHER_OPTIONS = (
    *("-shared", "--default-stream=per-thread"),  # a stream that a graph can capture
    # What the launcher does not reach is dropped, and so needs none of its libraries.
    "-Xcompiler=-fPIC,-fvisibility=hidden,-ffunction-sections,-fdata-sections,-U_FORTIFY_SOURCE",
    "-Xlinker=--gc-sections,--wrap=exit,--wrap=abort,--wrap=__assert_fail",
)
LAUNCHER = Path(__file__).with_name("launcher.cu")
# The PTX then says which symbol the entry's C++ name stands for.
_ENTRY = '#line 1 "entry"\n__device__ const void* ckprof_entry = (const void*){};\n'


@cache
def _program() -> Path:
    from cuda.pathfinder import find_nvidia_binary_utility

    if found := find_nvidia_binary_utility("nvcc") or shutil.which("nvcc"):
        return Path(found).resolve()
    raise MachineError("nvcc is not installed; pip install 'ckprof[nvcc]'")


@cache
def version() -> str:
    banner = subprocess.run([_program(), "--version"], capture_output=True, check=False).stdout
    if found := re.search(rb", V([\d.]+)", banner):
        return found[1].decode()
    raise MachineError(f"{_program()} does not run; pip install 'ckprof[nvcc]'")


def _headers() -> str | None:
    with suppress(MachineError):
        return headers_in(_program().parents[1] / "include")
    return None


def mismatch() -> str | None:
    """Says whether nvcc and its headers are of different releases, and how to fix that."""
    if (headers := _headers()) and headers != release_of(version()):
        return f"nvcc is {version()}, and its headers are {headers}; {command_for(headers)}"
    return None


def inputs(kernel: Kernel) -> list[str]:
    found = [str(_headers()), *_OPTIONS, *_LAUNCHER_OPTIONS, _ending(kernel), *unit_inputs(kernel)]
    if pytorch.is_used_by(kernel):  # its bindings are for one version of Python
        found += pytorch.version(), sys.implementation.cache_tag, *pytorch.options(kernel)
    return found


def compile(kernel: Kernel, arch: str, *, line_info: bool) -> Binary:
    return compile_unit(kernel, unit_text(kernel) + _ending(kernel), arch, line_info=line_info)


def compile_unit(kernel: Kernel, text: str, arch: str, *, line_info: bool) -> Binary:
    """Compiles a text with the kernel's options. An error has the whole log as its note."""
    real = with_all_features(arch)
    virtual = real.replace("sm", "compute")
    options = [*_OPTIONS, f"-gencode=arch={virtual},code={real}"]
    if kernel.is_launcher:  # a newer GPU runs its PTX
        options.append(f"-gencode=arch={virtual},code={virtual}")
    options += _LAUNCHER_OPTIONS if kernel.is_launcher else ("-cubin", "-Xptxas=-v")
    folders = [("-I", path) for path in include_folders(kernel)]
    if pytorch.is_used_by(kernel):
        options = [x for x in options if not x.startswith("-std")] + pytorch.options(kernel)
        folders += [("-I", path) for path in pytorch.include_folders()]
        folders.append(("-L", pytorch.library_folder()))
    elif kernel.is_launcher:  # an extension's Python symbols are the process's own
        options.append("-Xlinker=--no-undefined")
    options += ["-lineinfo", *_linked(kernel)] if line_info else _linked(kernel)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "unit.cu").write_text(text, "utf-8")
        # nvcc would split a folder's own name at commas, and hand it to a shell.
        links = {f"ckprof_folder{i}": path for i, (_, path) in enumerate(folders)}
        for link, (flag, path) in zip(links, folders, strict=True):
            Path(folder, link).symlink_to(path)
            options.append(flag + link)
        command = [str(_program()), "unit.cu", "-o", "binary", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        log = (done.stdout + done.stderr).decode(errors="replace").strip()
        if done.returncode:
            log = re.sub(r"ckprof_folder\d+", lambda link: str(links.get(link[0])), log)
            error = failure(kernel, log.replace('"unit.cu"', kernel.source.name))
            error = InstanceError(error.status, f"{x}\n{error}") if (x := mismatch()) else error
            error.add_note(log)
            raise error
        content = Path(folder, "binary").read_bytes()
        ptx = next(Path(folder).glob("unit*.ptx")).read_bytes()
        if kernel.is_launcher:
            cubin = next(Path(folder).glob("unit*.cubin")).read_bytes()
            return Binary(symbol="ckprof_call", library=content, cubin=cubin, ptx=ptx)
    symbol = next(iter(re.findall(rb"ckprof_entry = (\w+)", ptx)), b"?").decode()
    return binary_of(kernel, symbol, content, ptx, log)


def export(symbol: str, launcher: str) -> str:
    """Returns the C function by which ckprof calls a launcher. It follows `LAUNCHER`."""
    return (
        f'#line 1 "entry"\nextern "C" __attribute__((visibility("default"))) const char* {symbol}'
        "(void** ckprof_arguments, cudaStream_t ckprof_stream) "
        f"{{ return ckprof_run({launcher}, ckprof_arguments, ckprof_stream); }}\n"
    )


def _ending(kernel: Kernel) -> str:
    if not kernel.is_launcher:
        return _ENTRY.format(kernel.entry)
    undefined = "".join(f"#undef {name}\n" for name, _ in kernel.defines)
    entry = f'#line 1 "entry"\nstatic constexpr auto ckprof_launcher = &{kernel.entry};\n'
    ending = LAUNCHER.read_text("utf-8") + export("ckprof_call", "ckprof_launcher")
    return entry + undefined + ending


def _linked(kernel: Kernel) -> Iterator[str]:
    """Yields the user's options, adapted to find the versioned libraries that a wheel installs."""
    folder = _program().parents[1] / "lib"
    yield f"-L{folder}"
    for option in kernel.options:
        versioned = folder.glob(f"lib{option[2:]}.so.*") if re.fullmatch(r"-l\w+", option) else ()
        yield next((f"-l:{path.name}" for path in versioned), option)
