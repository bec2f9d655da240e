"""Files of records, one JSON object a line. A record is in the file whole, or not at all."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from ckprof.core.errors import MachineError, UsageError
from ckprof.core.record import Record


class RecordWriter:
    def __init__(self, path: Path) -> None:
        """Fails before any work is done, where it can."""
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(f"--out: cannot write {path}: {error.strerror}") from None
        if (
            path.is_file()
            and self._read(0, 64).decode("utf-8-sig", "replace").strip()[:1] not in "{"
        ):
            self._file.close()
            raise UsageError(f"--out: {path} holds something other than records; name a new file")

    def close(self) -> None:
        self._file.close()

    def append(self, record: Record) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)  # other runs may share the file
        size = os.fstat(self._file.fileno()).st_size
        try:
            torn = size and self._read(size - 1, 1) != b"\n"
            pending = (("\n" if torn else "") + record.to_json() + "\n").encode()
            while pending:
                pending = pending[self._file.write(pending) :]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(size)
            raise MachineError(
                f"cannot add to {self._path}: {error.strerror}; its earlier records are kept"
            ) from None
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _read(self, offset: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, offset)
