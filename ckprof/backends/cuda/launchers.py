"""Calls the host launcher of a user's file, which nvcc has built into a shared library."""

import ctypes
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from cuda.pathfinder import SUPPORTED_NVIDIA_LIBNAMES, load_nvidia_dynamic_lib
from cupy.cuda import runtime

from ckprof.backends.arguments import Arguments
from ckprof.backends.cuda.launching import encoded_map
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, Status, Unsupported
from ckprof.core.plan import Call, LauncherCall
from ckprof.disk import temporary_file


def bind(step: LauncherCall, binary: Binary) -> Call:
    library = load(binary.library, step.kernel.options, step.kernel.compiler == "extension")
    function, turn = library[binary.symbol], threading.Lock()
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p), ctypes.c_char_p
    table_for = Arguments(step.arguments, encoded_map).at_size()

    def call(addresses: Mapping[str, int], stream: int) -> None:
        # In a capture nothing runs, so a failure says only that it cannot be captured.
        is_captured = stream and runtime.streamIsCapturing(stream)
        with turn:
            failure = function(table_for(addresses), stream).decode(errors="replace")
        if failure:
            reason = f"{step.kernel.entry} {failure}"
            raise Unsupported(reason) if is_captured else InstanceError(Status.CRASH, reason)

    return call


@cache
def load(library: bytes, options: tuple[str, ...], uses_pytorch: bool) -> Any:
    if uses_pytorch:
        import torch  # noqa: F401  (it loads its libraries)
    for name in SUPPORTED_NVIDIA_LIBNAMES:
        if f"-l{name}" in options:
            with suppress(RuntimeError):  # the loader's own message follows
                load_nvidia_dynamic_lib(name)
    with temporary_file(library, ".so") as path:
        try:
            # A call into PyDLL keeps the GIL, which PyTorch's bindings need.
            return ctypes.PyDLL(path) if uses_pytorch else ctypes.CDLL(path)
        except OSError as error:
            raise InstanceError(Status.COMPILE_ERROR, f"it cannot be loaded: {error}") from None
