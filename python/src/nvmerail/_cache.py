"""A node as an inference engine needs it: whatever goes wrong is a miss, and never a long wait."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ._arguments import Buffer, views_of
from ._blocking import Client
from ._errors import (
    BufferTooSmallError,
    DeniedError,
    Error,
    InvalidError,
    NotFoundError,
    RegistrationError,
)
from ._plans import Kind, Outcome, Request

T = TypeVar("T")

SETTINGS = ("url", "prefix", "token_file", "timeout", "workers", "nics", "traffic_class")
TIMEOUT = 5
RETRY_INTERVAL = 1
WARNING_INTERVAL = 60

logger = logging.getLogger("nvmerail")


class Cache:
    def __init__(self, settings: Mapping[str, Any], prefix: str) -> None:
        if unknown := sorted(set(settings) - set(SETTINGS)):
            raise ValueError(f"nvmerail has no setting {unknown[0]!r}; it takes {', '.join(SETTINGS)}")
        if "url" not in settings:
            raise ValueError('nvmerail needs a "url", such as "tcp://127.0.0.1:7400"')
        self._options = {"timeout": TIMEOUT, **settings}
        self._prefix = self._options.pop("prefix", prefix)
        self._memory: list[Buffer] = []
        self._client: Client | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._prober: threading.Thread | None = None
        self._next_warning = 0.0
        try:
            self._client = Client(**self._options)
        except (DeniedError, InvalidError, RegistrationError):
            # A wrong setting must not pass for a node that is down.
            raise
        except Error as error:
            self._note_outage(error, None)

    @property
    def is_up(self) -> bool:
        return self._client is not None and self._prober is None

    def register(self, memory: Buffer) -> None:
        with self._lock:
            self._memory.append(memory)
            if self._client:
                self._client.register(memory)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            if self._client:
                self._client.close()
            self._client = None

    def _warn(self, error: Error) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + WARNING_INTERVAL
            logger.warning("nvmerail: taking this for a miss: %s", error)

    def _note_outage(self, error: Error, key: str | None) -> None:
        self._warn(error)
        with self._lock:
            if self._prober is None:
                self._prober = threading.Thread(
                    target=self._probe, args=[key], name="nvmerail-probe", daemon=True
                )
                self._prober.start()

    def _probe(self, key: str | None) -> None:
        while not self._closed.wait(RETRY_INTERVAL):
            try:
                client = self._client or Client(**self._options)
                with self._lock:
                    for memory in self._memory:
                        client.register(memory)
                    self._client = None if self._closed.is_set() else client
                if key is not None:
                    client.stat(key)
            except Error as error:
                self._warn(error)
            except ValueError:
                return  # It has been closed.
            else:
                logger.warning("nvmerail: the node answers again")
                self._prober = None
                return

    def _ask(
        self, keys: Sequence[str], call: Callable[[Client, list[str]], Sequence[T | Error]]
    ) -> Sequence[T | Error | None]:
        client, names = self._client, [self._prefix + key for key in keys]
        if client is None or self._prober is not None:
            return [None] * len(keys)
        began = time.monotonic()
        results = call(client, names)
        failures = [
            (name, result)
            for name, result in zip(names, results, strict=True)
            if isinstance(result, Error) and not isinstance(result, BufferTooSmallError | NotFoundError)
        ]
        # A node that refuses costs nothing to ask again. One that hangs would cost every call its timeout.
        if failures and time.monotonic() - began >= self._options["timeout"]:
            self._note_outage(failures[0][1], failures[0][0])
        elif failures:
            self._warn(failures[0][1])
        return results

    def look_up(self, keys: Sequence[str]) -> list[bool]:
        return [result is True for result in self._ask(keys, Client.exists_many)]

    def load(self, keys: Sequence[str], buffers: Sequence[Buffer]) -> list[bool]:
        """A value of another size than its buffer is a miss too."""
        views = [views_of(buffer, writable=True) for buffer in buffers]
        lengths = self._ask(keys, lambda client, names: client.get_many_into(names, views))
        return [
            length == sum(view.nbytes for view in own) for length, own in zip(lengths, views, strict=True)
        ]

    def store(self, keys: Sequence[str], buffers: Sequence[Buffer]) -> list[bool]:
        versions = self._ask(keys, lambda client, names: client.put_many(names, buffers))
        return [isinstance(version, int) for version in versions]

    def delete(self, keys: Sequence[str]) -> list[int | None]:
        """Returns the size of each value that it has deleted."""

        def run(client: Client, names: list[str]) -> list[Outcome | Error]:
            return client._session.run([Request(Kind.DELETE, name.encode()) for name in names])

        return [answer[1] if isinstance(answer, tuple) else None for answer in self._ask(keys, run)]

    def clear(self, start: str) -> None:
        """Deletes every key that begins with `start`."""
        if client := self._client:
            client.delete_many([entry.key for entry in client.list(self._prefix + start)])
