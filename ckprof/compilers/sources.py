"""A kernel as one text, headers and constants included: what is hashed is what is compiled."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ckprof.core.errors import InstanceError, Status
from ckprof.core.plan import Kernel

INCLUDE = Path(__file__).resolve().parents[1] / "include"

_INCLUDE_LINE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_ONCE_LINE = re.compile(r"\s*#\s*pragma\s+once\b")

_versions: dict[Path, tuple[int, int] | None] = {}  # of each file that `flatten` has read


def kernel_text(kernel: Kernel, twins: Path = INCLUDE) -> str:
    """Headers under `twins` stand in for the shared headers of the same name."""
    defines = "".join(f"#define {name} {value}\n" for name, value in kernel.defines)
    return defines + flatten((kernel.source,), twins) + kernel.suffix


def forget_edited_files() -> None:
    if any(_version(path) != version for path, version in _versions.copy().items()):
        _versions.clear()
        flatten.cache_clear()


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ctime_ns, status.st_size
    return None


@cache
def flatten(paths: tuple[Path, ...], twins: Path) -> str:
    """`#line` keeps the compiler's messages true; it holds no folder, so hashes travel."""
    finished: set[Path] = set()

    def lines_of(path: Path, parents: tuple[Path, ...]) -> Iterable[str]:
        if path in finished or path in parents:  # a cycle needs include guards, as it would in C
            return
        yield f'#line 1 "{path.name}"'
        for number, line in enumerate(_read(path).split("\n"), 1):
            wanted = _INCLUDE_LINE.match(line)
            header = wanted and _find(wanted[1], path.parent, twins)
            if header:
                yield from lines_of(header, (*parents, path))
                yield f'#line {number + 1} "{path.name}"'
            elif _ONCE_LINE.match(line):
                finished.add(path)
                yield ""
            else:
                yield line

    return "\n".join(line for path in paths for line in lines_of(path.resolve(), ())) + "\n"


def _find(name: str, beside: Path, twins: Path) -> Path | None:
    folders = (twins, INCLUDE) if beside == INCLUDE else (beside, twins, INCLUDE)
    return next(((f / name).resolve() for f in folders if (f / name).is_file()), None)


def _read(path: Path) -> str:
    _versions[path] = _version(path)
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InstanceError(Status.COMPILE_ERROR, f"cannot read {path}: {error.strerror}") from None
