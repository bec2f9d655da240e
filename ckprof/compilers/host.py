"""Kernels and the emulator's runtime as shared libraries, by the host's C++ compiler."""

import os
import re
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from ckprof.compilers.base import Binary
from ckprof.compilers.cache import cached
from ckprof.compilers.sources import flatten, kernel_text
from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.plan import Kernel

_TWINS = Path(__file__).with_name("twins")
_FLAGS = ("-std=c++17", "-fPIC", "-shared", "-fno-strict-aliasing", "-fno-threadsafe-statics", "-w")
_RUNTIME_FLAGS = ("-O3", "-fno-semantic-interposition", "-fvisibility-inlines-hidden")
# addr2line misreads file names in DWARF 5.
_KERNEL_FLAGS = ("-O1", "-gdwarf-4", "-g1", "-fno-gnu-unique", "-nostdlib")
_WATCHED = "-fsanitize=thread,alignment,bounds"
_DYNAMIC_SHARED = re.compile(
    r"extern\s+__shared__\s+(?:__align__\(.*?\)\s)?([^;]*?)(\w+)\s*\[\s*\]"
)
_PROVIDED = re.compile(  # by prelude.h and halves.h
    r'#[ \t]*include[ \t]*[<"](cuda|cuda_(runtime|fp16|bf16)|c?(math|stdio|stdlib))(\.h)?[>"]'
)
_WRAPPERS = {"prelude.h", "halves.h", "packed.cuh", *(path.name for path in _TWINS.glob("ptx/*"))}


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
    return [*_command(), *_flags(kernel), _text(kernel)]


def compile(kernel: Kernel, arch: str, *, line_info: bool) -> Binary:
    try:
        return Binary(library=_run(_text(kernel), _flags(kernel)))
    except InstanceError as error:
        if not kernel.foreign:
            raise
        cause = next(iter(re.findall(r".*[Ee]rror:.*", str(error))), str(error))
        reason = f"NVRTC compiles it, but the emulator cannot, so it needs a GPU; {cause}"
        raise InstanceError(Status.UNSUPPORTED, reason) from None


def build_runtime(folder: Path) -> bytes:
    text, flags = flatten(tuple(sorted(folder.glob("*.cpp"))), _TWINS), (*_FLAGS, *_RUNTIME_FLAGS)
    key = "runtime", version(), *_command(), *flags, text
    try:
        return cached(key, lambda: {"library": _run(text, flags)})["library"]
    except InstanceError as error:
        raise MachineError(f"the emulator needs g++ 11 or later; {error}") from None


def _flags(kernel: Kernel) -> tuple[str, ...]:
    return (*_FLAGS, *_KERNEL_FLAGS) if kernel.trusted else (*_FLAGS, *_KERNEL_FLAGS, _WATCHED)


def _text(kernel: Kernel) -> str:
    body = _DYNAMIC_SHARED.sub(
        r"static auto& \2 = *(\1(*)[])emu_dynamic_shared", kernel_text(kernel, _TWINS)
    )
    if kernel.foreign:
        body = flatten((_TWINS / "halves.h",), _TWINS) + _PROVIDED.sub("", body)
    entry = f'extern "C" void emu_entry(void** emu_all) {{ emu::call({kernel.entry}, emu_all); }}\n'
    return flatten((_TWINS / "prelude.h",), _TWINS) + body + entry


def source_line(library: bytes, offset: int) -> str:
    """The kernel's own line for a place in its code, looking through inlined wrappers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(library)
        file.flush()
        command = ["addr2line", "--inlines", "--basenames", "-e", file.name, hex(offset)]
        found = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    places = re.findall(r"^(.+):(\d+)", found, re.MULTILINE)
    own = (f"{name}:{line}" for name, line in places if name not in _WRAPPERS)
    return next(own, "an unknown line")


def _run(text: str, flags: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        command = [*_command(), *flags, "-o", str(library), "-xc++", "-", "-lgcc"]
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip()
            raise InstanceError(Status.COMPILE_ERROR, f"the host compiler says: {log}")
        return library.read_bytes()
