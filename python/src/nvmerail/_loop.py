"""Running requests on an event loop.

Invariant: a wait that is cancelled ends only when nothing can touch its buffers any more.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from . import _native
from ._errors import Error
from ._plans import Outcome, Request

T = TypeVar("T")

GRACE = 0.1
"""The seconds that cancelled requests get to end by themselves, which spares the others on their connection."""


async def _outlast(future: asyncio.Future[Any]) -> None:
    while not future.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([future])


async def in_a_thread(work: Callable[[_native.Session], T], session: _native.Session) -> T:
    cancellation = _native.Cancellation()
    future = asyncio.get_running_loop().run_in_executor(None, cancellation.run, lambda: work(session))
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        cancellation.cancel()
        await _outlast(future)
        future.exception()  # Or asyncio would log it.
        raise
    return future.result()


@dataclass
class Batch:
    done: asyncio.Future[None]
    unanswered: set[int]
    answers: dict[int, Outcome | Error] = field(default_factory=dict)


class Driver:
    def __init__(self, loop: asyncio.AbstractEventLoop, session: _native.Session) -> None:
        self._loop = loop
        self._pipeline = _native.Pipeline(session)
        self._batches: dict[int, Batch] = {}
        self._next_tag = 0
        self._watched: int | None = None
        self._is_poll_due = False

    async def run(self, requests: list[Request]) -> list[Outcome | Error]:
        if not requests:
            return []
        tags = range(self._next_tag, self._next_tag + len(requests))
        self._pipeline.submit(tags.start, requests)
        batch, self._next_tag = Batch(self._loop.create_future(), set(tags)), tags.stop
        self._batches.update(dict.fromkeys(tags, batch))
        self._poll_soon()
        try:
            await asyncio.shield(batch.done)
        except asyncio.CancelledError:
            for tag in self._pipeline.withdraw(batch.unanswered):
                self._end(tag)
            timer = self._loop.call_later(GRACE, self._cancel, batch)
            await _outlast(batch.done)
            timer.cancel()
            raise
        return [batch.answers[tag] for tag in tags]

    def _cancel(self, batch: Batch) -> None:
        self._pipeline.cancel(batch.unanswered)
        self._poll_soon()

    def _end(self, tag: int) -> None:
        batch = self._batches.pop(tag)
        batch.unanswered.remove(tag)
        if not batch.unanswered:
            batch.done.set_result(None)

    def _poll_soon(self) -> None:
        # Not at once, so that the requests of many tasks leave together.
        if not self._is_poll_due:
            self._is_poll_due = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._is_poll_due = False
        answers, descriptor = self._pipeline.poll()
        for tag, answer in answers:
            self._batches[tag].answers[tag] = answer
            self._end(tag)
        # Only while it is needed, since the loop would keep the connections open.
        if self._batches and self._watched is None:
            self._watched = descriptor
            self._loop.add_reader(descriptor, self._poll)
        elif not self._batches and self._watched is not None:
            self._loop.remove_reader(self._watched)
            self._watched = None
