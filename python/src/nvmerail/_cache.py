"""A node as an inference engine needs it: whatever goes wrong is a miss, and never a long wait."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeAlias

from ._arguments import Buffer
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

Views: TypeAlias = Sequence[memoryview]
"""The memory of one value."""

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

    def _note_outage(self, error: Error, key: bytes | None) -> None:
        self._warn(error)
        with self._lock:
            if self._prober is None:
                self._prober = threading.Thread(
                    target=self._probe, args=[key], name="nvmerail-probe", daemon=True
                )
                self._prober.start()

    def _probe(self, key: bytes | None) -> None:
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

    def _run(self, kind: Kind, keys: Iterable[str], buffers: Iterable[Views]) -> list[Outcome | None]:
        """It takes each key and its buffers only when it needs them, since the first reads leave meanwhile."""
        client = self._client
        if client is None or self._prober is not None:
            return [None for _ in keys]
        requests: list[tuple[bytes, int]] = []

        def request(key: str, views: Views) -> Request:
            name = (self._prefix + key).encode()
            requests.append((name, sum(view.nbytes for view in views) if kind is Kind.GET else 0))
            return Request(kind, name, views)

        began = time.monotonic()
        answers = client._session.run(map(request, keys, buffers))
        results: list[Outcome | None] = []
        for (name, expected), answer in zip(requests, answers, strict=True):
            if isinstance(answer, Error):
                self._note_failure(answer, name, time.monotonic() - began)
                results.append(None)
            else:
                # A value of another size than its buffers is a miss too.
                results.append(answer if answer[2] == expected else None)
        return results

    def _note_failure(self, error: Error, key: bytes, seconds: float) -> None:
        if isinstance(error, BufferTooSmallError | NotFoundError):
            return
        # A node that refuses costs nothing to ask again. One that hangs would cost every call its timeout.
        if seconds >= self._options["timeout"]:
            self._note_outage(error, key)
        self._warn(error)

    def look_up(self, keys: Iterable[str]) -> list[bool]:
        return list(map(bool, self._run(Kind.TOUCH, keys, repeat(()))))

    def load(self, keys: Iterable[str], buffers: Iterable[Views]) -> list[bool]:
        return list(map(bool, self._run(Kind.GET, keys, buffers)))

    def store(self, keys: Iterable[str], buffers: Iterable[Views]) -> list[bool]:
        return list(map(bool, self._run(Kind.PUT, keys, buffers)))

    def delete(self, keys: Iterable[str]) -> list[int | None]:
        """Returns the size of each value that it has deleted."""
        return [None if answer is None else answer[1] for answer in self._run(Kind.DELETE, keys, repeat(()))]

    def clear(self, start: str) -> None:
        """Deletes every key that begins with `start`. It raises an error if it cannot, since those may be stale."""
        client = self._client or Client(**self._options)
        for result in client.delete_many([entry.key for entry in client.list(self._prefix + start)]):
            if isinstance(result, Error):
                raise result
