"""Finds the headers, libraries and options that a file needs of PyTorch, without importing it."""

import importlib.metadata
import importlib.util
import re
import sysconfig
from functools import cache
from pathlib import Path

from ckprof.compilers.sources import reach_of
from ckprof.core.errors import InstanceError, Status
from ckprof.core.plan import Kernel

_HEADER = re.compile(r"(torch|ATen|c10)/")
_LIBRARIES = ("torch_python", "torch_cuda", "torch_cpu", "c10_cuda", "c10")
_CUDA_HALVES = {"half", "half2", "__half", "__half2", "__nv_bfloat16", "nv_bfloat16"}
# PyTorch's own build gives these, as CUDA's operators make some of `at::Half` ambiguous.
_NO_HALF_OPERATORS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
)


def is_used_by(kernel: Kernel) -> bool:
    return any(map(_HEADER.match, reach_of(kernel).missing)) or _is_for_load_inline(kernel)


def _is_for_load_inline(kernel: Kernel) -> bool:
    """Such a file uses PyTorch's tensors, and leaves their header to that function."""
    reach = reach_of(kernel)
    has_header = any(name.startswith("torch/") for name in reach.missing)
    return not has_header and "torch" in reach.words and "torch::Tensor" in reach.source


@cache
def _package() -> Path:
    if (found := importlib.util.find_spec("torch")) and found.origin:
        return Path(found.origin).parent
    raise InstanceError(Status.COMPILE_ERROR, "the file needs PyTorch; pip install torch")


@cache
def version() -> str:
    _package()
    return importlib.metadata.version("torch")


def include_folders() -> list[Path]:
    headers = _package() / "include"
    return [headers, headers / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]


def library_folder() -> Path:
    return _package() / "lib"


def options(kernel: Kernel) -> list[str]:
    release = tuple(map(int, version().split(".")[:2]))
    found = [f"-std=c++{20 if release >= (2, 12) else 17}", "-DTORCH_EXTENSION_NAME=extension"]
    found.append("-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE")  # which a build for the CPU lacks
    if _is_for_load_inline(kernel):
        found += "--pre-include=torch/types.h", "--pre-include=cuda.h"
    if reach_of(kernel).words.isdisjoint(_CUDA_HALVES):
        found += _NO_HALF_OPERATORS
    if kernel.is_launcher:
        found += (f"-l{x}" for x in _LIBRARIES if (library_folder() / f"lib{x}.so").exists())
    return found
