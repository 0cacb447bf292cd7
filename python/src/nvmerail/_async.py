"""The client for asyncio."""

import asyncio
import builtins
import os
from collections.abc import Sequence
from typing import Self, TypeVar

from . import _native
from . import _plans as plans
from ._arguments import Buffer, Key, Settings, Time, view_of
from ._errors import Error, Stat
from ._loop import Driver, in_a_thread
from ._plans import Entry, Plan

T = TypeVar("T")


class AsyncClient:
    """The same as `Client`, for asyncio. It connects at its first call, and all tasks share its connections.

    A call that is cancelled ends only once the NIC has let go of its buffers. If the node does not answer by
    then, that closes a connection, and other writes on it raise `OutcomeUnknownError`.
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
        self._settings = Settings(url, token_file, timeout, workers, nics, traffic_class)
        self._session: _native.Session | None = None
        self._connecting: asyncio.Task[_native.Session] | None = None
        self._drivers: dict[asyncio.AbstractEventLoop, Driver] = {}
        self._is_closed = False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_session": None, "_connecting": None, "_drivers": {}}

    async def _connect(self) -> _native.Session:
        if self._session is None and not self._is_closed:
            task = self._connecting
            if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
                task = self._connecting = asyncio.create_task(asyncio.to_thread(self._settings.connect))
            session = await asyncio.shield(task)
            self._session = self._session or session
        if self._session is None or self._is_closed:
            raise ValueError("the client is closed; make a new one")
        return self._session

    def _driver(self, session: _native.Session) -> Driver:
        loop = asyncio.get_running_loop()
        if loop not in self._drivers:
            for ended in [other for other in self._drivers.copy() if other.is_closed()]:
                self._drivers.pop(ended, None)
            self._drivers[loop] = Driver(loop, session)
        return self._drivers[loop]

    async def _run(self, plan: Plan[T]) -> T:
        try:
            step = next(plan)
            session = await self._connect()
            while True:
                waited = in_a_thread(step, session) if callable(step) else self._driver(session).run(step)
                step = plan.send(await waited)
        except StopIteration as end:
            result: T = end.value
            return result

    async def put(
        self,
        key: Key,
        buffer: Buffer,
        *,
        if_absent: bool = False,
        if_version: int | None = None,
        ttl: Time | None = None,
        pin: bool = False,
    ) -> int:
        """See `Client.put`."""
        return await self._run(plans.only(plans.put_many([key], [buffer], if_absent, if_version, ttl, pin)))

    async def get(self, key: Key, offset: int = 0, length: int | None = None) -> bytes | None:
        """See `Client.get`."""
        return await self._run(plans.get(key, offset, length))

    async def get_into(
        self, key: Key, buffer: Buffer, offset: int = 0, length: int | None = None
    ) -> int | None:
        """See `Client.get_into`."""
        return await self._run(plans.only(plans.get_many_into([key], [buffer], offset, length)))

    async def stat(self, key: Key) -> Stat | None:
        """See `Client.stat`."""
        return await self._run(plans.only(plans.stat(key)))

    async def ttl(self, key: Key) -> float | None:
        """See `Client.ttl`."""
        return await self._run(plans.only(plans.ttl(key)))

    async def expire(self, key: Key, ttl: Time | None) -> bool:
        """See `Client.expire`."""
        return await self._run(plans.only(plans.expire(key, ttl)))

    async def delete(self, key: Key, *, if_version: int | None = None) -> bool:
        """See `Client.delete`."""
        return await self._run(plans.only(plans.delete_many([key], if_version)))

    async def put_many(
        self,
        keys: Sequence[Key],
        buffers: Sequence[Buffer],
        *,
        if_absent: bool = False,
        ttl: Time | None = None,
        pin: bool = False,
    ) -> builtins.list[int | Error]:
        """See `Client.put_many`."""
        return await self._run(plans.put_many(keys, buffers, if_absent, None, ttl, pin))

    async def get_many_into(
        self, keys: Sequence[Key], buffers: Sequence[Buffer]
    ) -> builtins.list[int | Error | None]:
        """See `Client.get_many_into`."""
        return await self._run(plans.get_many_into(keys, buffers))

    async def exists_many(self, keys: Sequence[Key]) -> builtins.list[bool | Error]:
        """See `Client.exists_many`."""
        return await self._run(plans.exists_many(keys))

    async def delete_many(self, keys: Sequence[Key]) -> builtins.list[bool | Error]:
        """See `Client.delete_many`."""
        return await self._run(plans.delete_many(keys))

    async def list(self, prefix: Key = "") -> builtins.list[Entry]:
        """See `Client.list`."""
        return await self._run(plans.list_all(prefix))

    async def register(self, buffer: Buffer) -> None:
        """See `Client.register`."""
        view = view_of(buffer, writable=False)
        await asyncio.to_thread((await self._connect()).register, view)

    async def unregister(self, buffer: Buffer) -> None:
        """See `Client.unregister`."""
        (await self._connect()).unregister(view_of(buffer, writable=False))

    async def close(self) -> None:
        """Refuses new calls. The connections close once those in flight have ended."""
        self._is_closed = True
        self._drivers.clear()
        if self._session:
            self._session.close()

    async def __aenter__(self) -> Self:
        await self._connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
