"""Builds kernels and the emulator's runtime as shared libraries, with the host's C++ compiler."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from ckprof.compilers.base import Binary
from ckprof.compilers.cache import cached
from ckprof.compilers.declarations import device_code
from ckprof.compilers.sources import INCLUDE_LINE, flatten, include_folders, kernel_text, reach_of
from ckprof.core.errors import InstanceError, MachineError, Status, Unsupported
from ckprof.core.plan import Kernel
from ckprof.disk import require_temporary_space, temporary_file

_TWINS = Path(__file__).with_name("twins")
_FLAGS = ("-std=c++17", "-fPIC", "-shared", "-fno-strict-aliasing", "-fno-threadsafe-statics", "-w")
_RUNTIME_FLAGS = ("-O3", "-fno-semantic-interposition", "-fvisibility-inlines-hidden")
# addr2line misreads file names in DWARF 5.
_KERNEL_FLAGS = ("-O1", "-gdwarf-4", "-g1", "-fno-gnu-unique", "-nostdlib")
_WATCHED = "-fsanitize=thread,alignment,bounds"
_TRACED = "-fsanitize-coverage=trace-pc"
_DYNAMIC_SHARED = re.compile(
    r"(?:extern\s+__shared__|__shared__\s+extern)\s+(?:__align__\(.*?\)\s)?([^;]*?)(\w+)\s*\[\s*\]"
)
_TOOLKIT = tuple(sorted(_TWINS.glob("toolkit/*")))
WRAPPERS = {"prelude.h", "packed.cuh", *(path.name for path in _TWINS.glob("*/*"))}
# The host's own headers that kernels use too. Any other that is not the user's is left out.
_STANDARD = ("type_traits", "limits", "utility", "array", "initializer_list")
_CUDA_MACROS = ("-D__CUDACC__", "-D__CUDACC_VER_MAJOR__=13", "-DCUDART_VERSION=13000")


def _command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "g++")


@cache
def version() -> str:
    try:
        banner, target = (
            subprocess.check_output([*_command(), question], text=True).splitlines()[0]
            for question in ("--version", "-dumpmachine")
        )
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise MachineError(
            f"the emulator needs a C++ compiler, and {_command()[0]!r} does not run; "
            "install g++ 11 or later, or name it in CXX"
        ) from None
    return f"{banner} {target}"


def inputs(kernel: Kernel) -> list[str]:
    texts = [_headers(kernel), kernel_text(kernel, _TWINS), kernel.entry, *kernel.options]
    return [*_command(), *_flags(kernel), *texts, reach_of(kernel).digest if kernel.foreign else ""]


def compile(kernel: Kernel, arch: str, *, line_info: bool) -> Binary:
    """With `line_info`, the library also reports each basic block that it enters."""
    flags = (*_flags(kernel), _TRACED) if line_info else _flags(kernel)
    entry = f'extern "C" void emu_entry(void** emu_all) {{ emu::call({kernel.entry}, emu_all); }}\n'
    try:
        body = (
            _device_part(kernel, arch, entry)
            if kernel.foreign
            else kernel_text(kernel, _TWINS) + entry
        )
        body = _DYNAMIC_SHARED.sub(r"static auto& \2 = *(\1(*)[])emu_dynamic_shared", body)
        return Binary(library=_run(_headers(kernel) + body, flags))
    except InstanceError as error:
        if not kernel.foreign:
            raise
        cause = next(iter(re.findall(r".*[Ee]rror:.*", str(error))), str(error))
        reason = f"it compiles, but the emulator cannot, so it needs a GPU; {cause}"
        raise Unsupported(reason) from None


def _headers(kernel: Kernel) -> str:
    return flatten((_TWINS / "prelude.h", *(_TOOLKIT if kernel.foreign else ())), _TWINS)


def _device_part(kernel: Kernel, arch: str, entry: str) -> str:
    """Returns a user's file as its GPU would see it, without what the kernel does not reach."""
    text = kernel_text(replace(kernel, suffix=f"ckprof_then {entry}"), _TWINS)
    wanted = {name for _, name in INCLUDE_LINE.findall(text)}
    macros = [option for option in kernel.options if re.match(r"-[DU].", option)]
    macros += *_CUDA_MACROS, "-D__CUDA_ARCH__={}0".format(re.findall(r"\d+", arch)[0])
    # Only a header that a macro names is still to be included. Those of the system become empty.
    with tempfile.TemporaryDirectory() as empty:
        for name in (
            name for name in reach_of(kernel).missing if ".." not in name and name[0] != "/"
        ):
            with suppress(FileExistsError, NotADirectoryError):
                Path(empty, name).parent.mkdir(parents=True, exist_ok=True)
                Path(empty, name).touch()
        macros += (f"-I{folder}" for folder in (*include_folders(kernel), empty))
        expanded = _run(INCLUDE_LINE.sub("", text), ("-std=c++17", "-E", "-w", *macros))
    text = re.sub(r'(?m)^# (\d+ ".*").*', r"#line \1", expanded.decode(errors="replace"))
    body, _, entry = text.replace("#line 0 ", "#line 1 ").rpartition("ckprof_then")
    standard = "".join(f"#include <{name}>\n" for name in _STANDARD if name in wanted)
    return standard + device_code(body, entry) + entry


def build_runtime(folder: Path) -> bytes:
    text, flags = flatten(tuple(sorted(folder.glob("*.cpp"))), _TWINS), (*_FLAGS, *_RUNTIME_FLAGS)
    key = "runtime", version(), *_command(), *flags, text
    try:
        return cached(key, lambda: {"library": _run(text, flags)})["library"]
    except InstanceError as error:
        require_temporary_space()
        raise MachineError(f"the emulator needs g++ 11 or later; {error}") from None


def _flags(kernel: Kernel) -> tuple[str, ...]:
    # Without exceptions it compiles sooner, but a user's headers may have some.
    flags = *_FLAGS, *_KERNEL_FLAGS, "-fexceptions" if kernel.foreign else "-fno-exceptions"
    return flags if kernel.trusted else (*flags, _WATCHED)


def source_line(library: bytes, offset: int) -> str:
    """Returns the kernel's source line for a code offset, looking through inlined wrappers."""
    (places,) = source_places(library, [offset])
    own = (f"{name}:{line}" for name, line in places if name not in WRAPPERS)
    return next(own, "an unknown line")


def source_places(library: bytes, offsets: Sequence[int]) -> list[list[tuple[str, int]]]:
    """Returns each code offset's file and line, and then those of the calls that inlined it."""
    with temporary_file(library) as path:
        command = ["addr2line", "--addresses", "--inlines", "--basenames", "-e", path]
        asked = "\n".join(map(hex, offsets))
        found = subprocess.check_output(command, input=asked, text=True, errors="replace")
    return [
        [(name, int(line)) for name, line in re.findall(r"(?m)^(.+):(\d+)", part)]
        for part in re.split(r"(?m)^0x[0-9a-f]+$", found)[1:]
    ]


def _run(text: str, flags: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        command = [*_command(), *flags, "-o", str(library), "-xc++", "-", "-lgcc"]
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip()
            raise InstanceError(Status.COMPILE_ERROR, f"the host compiler says: {log}")
        return library.read_bytes()
