"""The fsspec file system `nvmerail://HOST:PORT/PATH`, or `nvmerail+rdma://` for RDMA.

A path is a key. A directory exists while some key begins with its path and a slash.
"""

import errno
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from . import _native
from . import _plans as plans
from ._arguments import ALL, Buffer, view_of
from ._blocking import Client
from ._errors import ConditionFailedError, Error, NotFoundError

DEFAULT_ADDRESS = "127.0.0.1:7400"
BLOCK_SIZE = 1 << 20
"""What a small read fetches. A larger one goes straight to its caller's memory."""


def _key(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def _missing(path: str) -> NotFoundError:
    return NotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _file_info(path: str, version: int, size: int) -> dict[str, Any]:
    return {"name": path, "type": "file", "size": size, "version": version}


def _directory_info(path: str) -> dict[str, Any]:
    return {"name": path, "type": "directory", "size": 0}


class FileSystem(AbstractFileSystem):
    """`address` is the URL's `HOST:PORT`. Further options are those of `nvmerail.Client`, such as `token_file`."""

    protocol = "nvmerail"
    transport = "tcp"
    blocksize = 64 << 20

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Any) -> None:
        own = ("token_file", "timeout", "workers", "nics", "traffic_class")
        settings = {name: options.pop(name) for name in own if name in options}
        super().__init__(**options)
        self.address = address
        self.client = Client(f"{self.transport}://{address}", **settings)
        self._session = self.client._session

    @classmethod
    def _split(cls, url: str) -> tuple[str, str]:
        rest = url.removeprefix(f"{cls.protocol}://")
        address, _, path = rest.partition("/") if rest != url else ("", "", url)
        return address, path.strip("/")

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return cls._split(stringify_path(path))[1]

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, str]:
        address, _ = cls._split(path)
        return {"address": address} if address else {}

    def unstrip_protocol(self, name: str) -> str:
        return f"{self.protocol}://{self.address}/{self._strip_protocol(name)}"

    def _under(self, directory: str) -> Iterator[dict[str, Any]]:
        for key, version, size in plans.entries(self._session, _key(directory and directory + "/")):
            yield _file_info(key.decode(errors="surrogateescape"), version, size)

    def _file(self, path: str) -> _native.File | None:
        return self._session.open(_key(path)) if path else None

    def _existing_file(self, path: str) -> _native.File:
        if (file := self._file(path)) is None:
            raise _missing(path)
        return file

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        if file := self._file(path):
            return _file_info(path, file.version, file.size)
        if not path or any(self._under(path)):
            return _directory_info(path)
        raise _missing(path)

    # fsspec's own versions of these three take any error for "no".
    def exists(self, path: str, **_: Any) -> bool:
        return self.isfile(path) or self.isdir(path)

    def isfile(self, path: str) -> bool:
        return self._file(self._strip_protocol(path)) is not None

    def isdir(self, path: str) -> bool:
        path = self._strip_protocol(path)
        return not path or (not self.isfile(path) and any(self._under(path)))

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **_: Any
    ) -> Any:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        path = self._strip_protocol(path)
        top, found = len(path.split("/")) if path else 0, {}
        for info in self._under(path):
            names = info["name"].split("/")
            deepest = len(names) if maxdepth is None else top + maxdepth
            if len(names) <= deepest:
                found[info["name"]] = info
            for depth in range(max(top, 1), min(deepest + 1, len(names))) if withdirs else ():
                directory = "/".join(names[:depth])
                found.setdefault(directory, _directory_info(directory))
        if not found and (file := self._file(path)):
            found[path] = _file_info(path, file.version, file.size)
        return dict(sorted(found.items())) if detail else sorted(found)

    def ls(self, path: str, detail: bool = True, **_: Any) -> Any:
        path = self._strip_protocol(path)
        found = self.find(path, maxdepth=1, withdirs=True, detail=True)
        if path and not found:
            raise _missing(path)
        inside = [info for name, info in found.items() if name != path or info["type"] == "file"]
        return inside if detail else [info["name"] for info in inside]

    def _open(
        self, path: str, mode: str = "rb", block_size: int | None = None, autocommit: bool = True, **_: Any
    ) -> io.BufferedIOBase:
        if mode == "rb":
            return Reader(
                _RawReader(self._session, path, self._existing_file(path)), block_size or BLOCK_SIZE
            )
        if mode not in ("wb", "xb", "ab"):
            raise ValueError(f"a file cannot be opened in mode {mode!r}; use rb, wb, xb or ab")
        old = self._session.open(_key(path))
        if old and mode == "xb":
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        kept = old if mode == "ab" else None
        native = _native.Writer(self._session, _key(path), mode != "wb" and not kept, kept and kept.version)
        writer = Writer(native, path, mode, autocommit)
        for offset in range(0, kept.size, self.blocksize) if kept else ():
            writer.write(kept and self._session.read(kept, offset, self.blocksize))
        return writer

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        path = self._strip_protocol(path)
        if start is None and end is None and path:
            # One operation, which a write of the key cannot disturb.
            if (whole := self.client.get(_key(path))) is None:
                raise _missing(path)
            return whole
        file = self._existing_file(path)
        wanted = range(file.size)[start:end]
        return self._session.read(file, wanted.start, len(wanted))

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        source = self._strip_protocol(path1)
        if file := self._file(source):
            self._session.copy(file, _key(self._strip_protocol(path2)))
        elif not self.isdir(source):
            raise _missing(source)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        if isinstance(path1, list) or isinstance(path2, list):
            super().mv(path1, path2, recursive, maxdepth)
            return
        source, target = self._strip_protocol(path1), self._strip_protocol(path2)
        if source == target:
            return
        if (
            (file := self._file(source))
            and not stringify_path(path2).endswith("/")
            and not self.isdir(target)
        ):
            self._session.rename(file, _key(target))
        else:
            super().mv(path1, path2, recursive, maxdepth)

    def rm_file(self, path: str) -> None:
        path = self._strip_protocol(path)
        if not self._session.remove(_key(path), None):
            raise _missing(path)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        plain = []
        for name in filter(None, self.expand_path(path, recursive=recursive, maxdepth=maxdepth)):
            file = self._file(name)
            if file and file.size > _native.MAX_PLAIN_FILE:
                self._session.remove(_key(name), None)
            elif file:
                plain.append(_key(name))
            elif not recursive and self.isdir(name):
                raise IsADirectoryError(errno.EISDIR, "it is a directory; give recursive=True", name)
            elif not recursive:
                raise _missing(name)
        for result in self.client.delete_many(plain):
            if isinstance(result, Error):
                raise result


class RdmaFileSystem(FileSystem):
    protocol = "nvmerail+rdma"
    transport = "rdma"


class _RawReader(io.RawIOBase):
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

    def __init__(self, raw: _RawReader, block_size: int) -> None:
        super().__init__(raw, block_size)
        self.path, self.size = raw.name, raw.size


class Writer(io.BufferedIOBase):
    """The path keeps its old file until this one is closed. It also does if an exception cuts the writing short."""

    def __init__(self, native: _native.Writer, path: str, mode: str, autocommit: bool) -> None:
        self._native, self._autocommit, self._size = native, autocommit, 0
        self._exception_at_open, self._process = sys.exception(), os.getpid()
        self.path, self.name, self.mode = path, path, mode

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, buffer: Buffer) -> int:
        if self.closed:
            raise ValueError("the file is closed")
        view = view_of(buffer, writable=False)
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

    def __del__(self) -> None:
        if not self.closed and self._process == os.getpid():
            warnings.warn(f"{self.path!r} was not stored, since it was never closed", RuntimeWarning, 1)
        self.discard()
