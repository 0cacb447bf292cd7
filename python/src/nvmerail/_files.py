"""Open files, as Python's `io` knows them."""

import errno
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from . import _native
from ._arguments import ALL, Buffer, view_of
from ._errors import ConditionFailedError


class RawReader(io.RawIOBase):
    def __init__(self, session: _native.Session, path: str, file: _native.File) -> None:
        self._session, self._file, self._position = session, file, 0
        self.name, self.size, self.mode = path, file.size, "rb"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        if position < 0:
            raise ValueError(f"cannot seek to {position}, which is before the start")
        self._position = position
        return position

    def readinto(self, buffer: Buffer) -> int:
        view = view_of(buffer, writable=True)
        count = self._session.read_into(self._file, min(self._position, self.size), view, ALL)
        self._position += count
        return count

    def readall(self) -> bytes:
        rest = self._session.read(self._file, min(self._position, self.size), ALL)
        self._position += len(rest)
        return rest


class Reader(io.BufferedReader):  # type: ignore[type-arg,unused-ignore]
    """Reads the version that the file had when it was opened, or raises an error."""

    def __init__(self, raw: RawReader, block_size: int) -> None:
        super().__init__(raw, block_size)
        self.path, self.size = raw.name, raw.size


class Writer(io.BufferedIOBase):
    """The path keeps its old file until this one is closed. It also does if an exception cuts the writing short."""

    def __init__(self, native: _native.Writer, path: str, mode: str, autocommit: bool) -> None:
        self._native, self._autocommit, self._size = native, autocommit, 0
        self._exception_at_open, self._process = sys.exception(), os.getpid()
        self.path, self.name, self.mode = path, path, mode
        self._lock = threading.Lock()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, buffer: Buffer) -> int:
        if self.closed:
            raise ValueError("the file is closed")
        view = view_of(buffer, writable=False)
        with self._lock:
            self._native.write(view)
            self._size += view.nbytes
        return view.nbytes

    def close(self) -> None:
        if self.closed:
            return
        # `fsspec.open` closes a file in the same way whether its block has finished or failed.
        exception = sys.exception()
        if exception is not None and exception is not self._exception_at_open:
            self.discard()
            exception.add_note(f"{self.path!r} was not stored, since it was closed while this was handled")
            raise exception
        super().close()
        if self._autocommit:
            self.commit()

    def commit(self) -> None:
        """Stores the file. A transaction calls this at its end."""
        super().close()
        try:
            self._native.finish()
        except ConditionFailedError:
            if self.mode == "xb":
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.path) from None
            raise

    def discard(self) -> None:
        """Closes the file, and stores nothing."""
        super().close()
        self._native.discard()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def _dealloc_warn(self, _: object) -> None:
        """A `TextIOWrapper` calls this when it is collected, before it closes its file."""
        if self.closed:
            return
        self.discard()
        if self._process == os.getpid():
            warnings.warn(f"{self.path!r} was not stored, since it was never closed", RuntimeWarning, 1)

    def __del__(self) -> None:
        self._dealloc_warn(self)


class CompressingWriter(io.BufferedIOBase):
    """A compressor leaves its file open, and that would never be stored."""

    def __init__(self, file: Writer, compress: Callable[..., Any]) -> None:
        self._file, self._dealloc_warn = file, file._dealloc_warn
        self._compressor = compress(file, mode=file.mode[0])

    def writable(self) -> bool:
        return True

    def write(self, buffer: Buffer) -> int:
        return int(self._compressor.write(buffer))

    def close(self) -> None:
        super().close()
        if not self._file.closed:
            self._compressor.close()
            self._file.close()

    def __del__(self) -> None:
        self._dealloc_warn(self)
