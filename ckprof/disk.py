"""Writes files without harming any of the user's, and notes which files their code reads."""

import hashlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ckprof.core.errors import UsageError, no_temporary_space
from ckprof.core.tracebacks import LIBRARIES

_LEAST_TEMPORARY_BYTES = 32 << 20  # a compiler deletes what it had written when it fails
# For each kind of output: its usual suffixes, and how an earlier one of ours begins.
_KINDS = {
    "csv": ((".csv",), (b"sweep,case,",)),
    "junit": ((".xml",), (b"<?xml",)),
    "page": ((".html", ".htm", ".svg"), (b"<!doctype html", b"<svg")),
    "export": ((), (b"// Exported by ckprof", b'{\n "exported_by": "ckprof')),
    "dump": ((), (b"#define ", b"#line ")),
    "tensor": ((".npy",), ()),
}

# The digest of each file that a user's functions have read in this process, by its path.
files_read: dict[str, str] = {}
_THIS_THREAD = threading.local()
_NOT_THE_USERS = (*LIBRARIES, "/proc/", "/sys/")


def refuse_to_replace(path: Path, flag: str, kind: str, inputs: Iterable[Path] = ()) -> None:
    """Raises if `path` is one of the run's inputs, or holds another kind of file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113  # it never raises
        return
    suffixes, beginnings = _KINDS[kind]
    with path.open("rb") as file:
        head = file.read(64)
    is_alike = not head or path.resolve().suffix.lower() in suffixes or head.startswith(beginnings)
    if not is_alike or any(each.exists() and path.samefile(each) for each in inputs):
        raise UsageError(f"{flag} would replace {path}; name another file")


@contextmanager
def writing(path: Path, flag: str) -> Iterator[Path]:
    """Makes the file's folder, and turns a failure to write into an error that names the flag."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise UsageError(f"{flag}: cannot write {path}: {error.strerror or error}") from None


def require_temporary_space() -> None:
    if (free := shutil.disk_usage(tempfile.gettempdir()).free) < _LEAST_TEMPORARY_BYTES:
        raise no_temporary_space(f"only {free >> 10} KiB are free")


def file_digest(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return "absent"


def are_unchanged(files: Mapping[str, str]) -> bool:
    return all(file_digest(path) == digest for path, digest in files.items())


@contextmanager
def noting_reads() -> Iterator[None]:
    """Adds each file that Python opens for reading in the block to `files_read`."""
    _watch_opens()
    _THIS_THREAD.is_noting = True
    try:
        yield
    finally:
        _THIS_THREAD.is_noting = False


@cache
def _watch_opens() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not getattr(_THIS_THREAD, "is_noting", False):
            return
        file, _, flags = arguments
        if isinstance(file, int) or flags & os.O_WRONLY:
            return
        path = os.fsdecode(file)
        if Path(path).is_file() and not path.startswith(_NOT_THE_USERS) and path[-4:] != ".pyc":
            _THIS_THREAD.is_noting = False  # while it reads the file itself
            files_read[path] = file_digest(path)
            _THIS_THREAD.is_noting = True

    sys.addaudithook(hook)


def origin_of(path: Path) -> str:
    """Returns the path from the name of its repository on, or else all of it."""
    roots = (folder.parent for folder in path.parents if (folder / ".git").exists())
    return str(path.relative_to(root) if (root := next(roots, None)) else path)


@contextmanager
def temporary_file(content: bytes, suffix: str = "") -> Iterator[str]:
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        file.write(content)
        file.flush()
        yield file.name
