"""The fsspec file system `nvmerail://HOST:PORT/PATH`, or `nvmerail+rdma://` for RDMA.

A path is a key. A directory exists while some key begins with its path and a slash.
"""

import errno
import io
import os
from collections.abc import Iterator
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.utils import stringify_path

from . import _native
from . import _plans as plans
from ._arguments import Time, milliseconds
from ._blocking import Client
from ._errors import Error, NotFoundError
from ._files import CompressingWriter, RawReader, Reader, Writer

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
    """`address` is the URL's `HOST:PORT`. Each file that it writes gets `ttl` and `pin`, as in `Client.put`.

    Further options are those of `nvmerail.Client`, such as `token_file`.
    """

    protocol = "nvmerail"
    transport = "tcp"
    blocksize = 64 << 20

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, ttl: Time | None = None, pin: bool = False, **options: Any
    ) -> None:
        self._ttl_ms, self._pin = milliseconds(ttl), bool(pin)
        own = ("token_file", "timeout", "workers", "nics", "traffic_class")
        settings = {name: options.pop(name) for name in own if name in options}
        super().__init__(**options)
        self.address = address
        self.client = Client(f"{self.transport}://{address}", **settings)
        self._session = self.client._session
        # fsspec calls it on the class to parse a URL, and on the instance to use one.
        self.__dict__["_strip_protocol"] = self._own_path

    def _own_path(self, url: Any) -> Any:
        if isinstance(url, list):
            return [self._own_path(each) for each in url]
        address, path = self._split(stringify_path(url))
        if address not in ("", self.address):
            raise ValueError(
                f"this file system is at {self.address}, and not at {address}; use one for each address"
            )
        return path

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

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: Any = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "r" in mode or "b" not in mode:
            return super().open(path, mode, block_size, cache_options, compression, **options)
        compression = get_compression(self._strip_protocol(path), compression)
        file = super().open(path, mode, **options)
        return CompressingWriter(file, compr[compression]) if compression else file

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | str | None = None,
        autocommit: bool = True,
        **_: Any,
    ) -> io.BufferedIOBase:
        if mode == "rb":
            return Reader(
                RawReader(self._session, path, self._existing_file(path)),
                block_size if isinstance(block_size, int) and block_size else BLOCK_SIZE,
            )
        if mode not in ("wb", "xb", "ab"):
            raise ValueError(f"a file cannot be opened in mode {mode!r}; use rb, wb, xb or ab")
        old = self._session.open(_key(path))
        if old and mode == "xb":
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        kept = old if mode == "ab" else None
        native = _native.Writer(
            self._session,
            _key(path),
            mode != "wb" and not kept,
            kept and kept.version,
            self._ttl_ms,
            self._pin,
        )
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
        """Renames each file. fsspec's own version deletes the source whole, even where the copy has landed in it."""
        if maxdepth is not None:
            raise ValueError("mv takes no maxdepth; name the files with a glob")
        if not isinstance(path1, list):
            path1 = stringify_path(path1)
            if self._strip_protocol(path1) == self._strip_protocol(path2):
                return
            recursive = recursive or self.isdir(path1)
        plan = _CopyPlan(self)
        AbstractFileSystem.copy(plan, path1, path2, recursive)
        moves = [(source, target) for source, target in plan.pairs if source != target]
        files = [(file, source, target) for source, target in moves if (file := self._file(source))]
        if not recursive and len(files) < len(moves):
            raise _missing(next(source for source, _ in moves if not self.isfile(source)))
        taken = {source for source, _ in plan.pairs}
        for _file, source, target in files:
            if target in taken:
                raise FileExistsError(
                    errno.EEXIST, f"moving {source!r} would replace another file of this move", target
                )
            taken.add(target)
        for file, _source, target in files:
            self._session.rename(file, _key(target))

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


class _CopyPlan:
    """Stands in for a file system, to learn which files fsspec's rules would copy to where."""

    def __init__(self, real: FileSystem) -> None:
        self._real = real
        self.pairs: list[tuple[str, str]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def cp_file(self, source: str, target: str) -> None:
        self.pairs.append((self._strip_protocol(source), self._strip_protocol(target)))


class RdmaFileSystem(FileSystem):
    protocol = "nvmerail+rdma"
    transport = "rdma"
