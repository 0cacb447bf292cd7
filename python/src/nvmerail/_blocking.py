"""The blocking client."""

import builtins
import os
from collections.abc import Sequence
from typing import Self, TypeVar

from . import _native
from . import _plans as plans
from ._arguments import Buffer, Key, Settings, Time, view_of
from ._errors import Error, Stat
from ._plans import Entry, Plan

T = TypeVar("T")


class Client:
    """A client of a node, or of its whole cluster.

    Threads may share it, and a child of `fork` may go on using it. A pickled copy connects anew.
    Its calls release the GIL and answer Ctrl-C.
    A key is `str` or `bytes`. A buffer is anything with the buffer protocol, or a contiguous CPU tensor, and
    must be left alone until its call returns.

    Args:
        url: Any node, as `tcp://HOST:PORT` or `rdma://HOST:PORT`.
        token_file: The file with the node's token. The default is `$NVMERAIL_TOKEN_FILE`.
        timeout: The seconds that connecting or an operation may take, plus one for each 16 MiB in flight.
        workers: The most connections to each shard, for each call that runs at the same time.
        nics: The NICs to connect from, each by its address, its interface or its RDMA device.
        traffic_class: The RoCE traffic class. The default is the node's.
    """

    def __init__(
        self,
        url: str,
        token_file: str | os.PathLike[str] | None = None,
        timeout: float = 30,
        *,
        workers: int = 4,
        nics: Sequence[str] = (),
        traffic_class: int | None = None,
    ) -> None:
        self.__setstate__(Settings(url, token_file, timeout, workers, nics, traffic_class))

    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._settings = settings
        self._session: _native.Session = settings.connect()

    def _run(self, plan: Plan[T]) -> T:
        try:
            step = next(plan)
            while True:
                step = plan.send(step(self._session) if callable(step) else self._session.run(step))
        except StopIteration as end:
            result: T = end.value
            return result

    def put(
        self,
        key: Key,
        buffer: Buffer,
        *,
        if_absent: bool = False,
        if_version: int | None = None,
        ttl: Time | None = None,
        pin: bool = False,
    ) -> int:
        """Stores a value, and returns its version once it is durable.

        A list of buffers is stored as one value. More than 512 MiB is stored as a file in parts.
        It expires after `ttl`, which is in seconds or a timedelta. With `pin`, a cache does not evict it.
        """
        return self._run(plans.only(plans.put_many([key], [buffer], if_absent, if_version, ttl, pin)))

    def get(self, key: Key, offset: int = 0, length: int | None = None) -> bytes | None:
        """Returns a value, or as much of a range as it has. Returns None if the key has no value."""
        return self._run(plans.get(key, offset, length))

    def get_into(self, key: Key, buffer: Buffer, offset: int = 0, length: int | None = None) -> int | None:
        """Reads into the start of a buffer, or of a list of them. Returns the length, or None for a miss.

        After an error, the buffer's contents mean nothing.
        """
        return self._run(plans.only(plans.get_many_into([key], [buffer], offset, length)))

    def stat(self, key: Key) -> Stat | None:
        """Returns a value's version and size without reading a drive, or None."""
        return self._run(plans.only(plans.stat(key)))

    def ttl(self, key: Key) -> float | None:
        """Returns the seconds until a value expires, `math.inf` if it never does, or None for a miss."""
        return self._run(plans.only(plans.ttl(key)))

    def expire(self, key: Key, ttl: Time | None) -> bool:
        """Has a value expire after `ttl`, or never if that is None. Returns whether the key had a value."""
        return self._run(plans.only(plans.expire(key, ttl)))

    def delete(self, key: Key, *, if_version: int | None = None) -> bool:
        """Deletes a key, and returns whether it had a value."""
        return self._run(plans.only(plans.delete_many([key], if_version)))

    def put_many(
        self,
        keys: Sequence[Key],
        buffers: Sequence[Buffer],
        *,
        if_absent: bool = False,
        ttl: Time | None = None,
        pin: bool = False,
    ) -> builtins.list[int | Error]:
        """Stores all values at once. Each result is a version, or an exception that was not raised."""
        return self._run(plans.put_many(keys, buffers, if_absent, None, ttl, pin))

    def get_many_into(
        self, keys: Sequence[Key], buffers: Sequence[Buffer]
    ) -> builtins.list[int | Error | None]:
        """Reads all values at once. Each result is a length, None, or an exception that was not raised."""
        return self._run(plans.get_many_into(keys, buffers))

    def exists_many(self, keys: Sequence[Key]) -> builtins.list[bool | Error]:
        """Looks all keys up at once. Each result is True, False, or an exception that was not raised.

        This counts as a use, so a cache keeps the values for a read that follows.
        """
        return self._run(plans.exists_many(keys))

    def delete_many(self, keys: Sequence[Key]) -> builtins.list[bool | Error]:
        """Deletes all keys at once. Each result is as for `delete`, or an exception that was not raised."""
        return self._run(plans.delete_many(keys))

    def list(self, prefix: Key = "") -> builtins.list[Entry]:
        """Returns the keys that start with `prefix`, sorted. The node looks at all of its keys for this."""
        return self._run(plans.list_all(prefix))

    def register(self, buffer: Buffer) -> None:
        """Registers memory with the NIC once, so that no call has to do so for any part of it.

        The client keeps the buffer alive until `unregister` or `close`.
        """
        self._session.register(view_of(buffer, writable=False))

    def unregister(self, buffer: Buffer) -> None:
        """Undoes `register`. Calls in flight keep the buffer until they end."""
        self._session.unregister(view_of(buffer, writable=False))

    def close(self) -> None:
        """Closes the connections, and lets go of the registered buffers."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
