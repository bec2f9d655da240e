"""Compilers' outputs on disk. An entry is whole or absent, and a bad one is made again."""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ckprof.backends.sources import digest


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckprof")
    return Path(os.environ.get("CKPROF_CACHE_DIR") or default).expanduser()


def cached(key: Iterable[str], make: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    """`key` holds all that the files depend on. A zip file brings the checksums."""
    path = folder() / f"{digest(key)}.zip"
    with (
        suppress(OSError, EOFError, zipfile.BadZipFile, zlib.error),
        zipfile.ZipFile(path) as entry,
    ):
        return {name: entry.read(name) for name in entry.namelist()}
    files = make()
    with suppress(OSError):  # an unwritable cache costs only time
        _store(path, files)
    return files


def _store(path: Path, files: dict[str, bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry:
            for name, content in files.items():
                entry.writestr(name, content)
        draft.replace(path)
