"""Compilers' outputs and winners on disk. An entry is whole or absent; a bad one is made again."""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ckprof.backends.sources import digest


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckprof")
    return Path(os.environ.get("CKPROF_CACHE_DIR") or default).expanduser()


def cached(key: Sequence[str], make: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    """`key` holds all that the files depend on."""
    files = read(key)
    if files is None:
        write(key, files := make())
    return files


def read(key: Sequence[str]) -> dict[str, bytes] | None:
    """A zip file brings the checksums."""
    with (
        suppress(OSError, EOFError, zipfile.BadZipFile, zlib.error),
        zipfile.ZipFile(folder() / f"{digest(key)}.zip") as entry,
    ):
        return {name: entry.read(name) for name in entry.namelist()}
    return None


def write(key: Sequence[str], files: dict[str, bytes]) -> None:
    with suppress(OSError):  # an unwritable cache costs only time
        _store(folder() / f"{digest(key)}.zip", files)


def _store(path: Path, files: dict[str, bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry:
            for name, content in files.items():
                entry.writestr(name, content)
        draft.replace(path)
