"""What each call does, written once for both clients.

A plan is a generator. It yields either requests, and gets their answers, or a function that blocks, and gets
its result.
"""

import math
from collections.abc import Callable, Generator, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from . import _native
from ._arguments import ALL, Buffer, Key, Time, all_key_bytes, key_bytes, milliseconds, number, views_of
from ._errors import BufferTooSmallError, Error, InPartsError, NotFoundError, Stat, make


class Kind(IntEnum):
    GET = 0
    PUT = 1
    DELETE = 2
    STAT = 3
    TOUCH = 4
    EXPIRE = 5


class Request(NamedTuple):
    kind: Kind
    key: bytes
    views: Sequence[memoryview] = ()
    new_bytes: int | None = None
    offset: int = 0
    length: int = ALL
    if_absent: bool = False
    if_version: int | None = None
    ttl_ms: int | None = None
    pin: bool = False


class Entry(NamedTuple):
    """One key of a listing."""

    key: bytes
    version: int
    size: int


Outcome: TypeAlias = tuple[int, int, int, bytes | None, float | None]
"""The version, the size, how many bytes were read, the new bytes that took them, and the seconds to live."""

T = TypeVar("T")
Plan: TypeAlias = Generator[list[Request] | Callable[[_native.Session], Any], Any, T]

FIRST_GUESS = 4096
"""A reply of this size needs no registered memory."""


def only(plan: Plan[list[T | Error]]) -> Plan[T]:
    (result,) = yield from plan
    if isinstance(result, Error):
        raise result
    return result


def _field(answer: Outcome | Error, field: Callable[[Outcome], T]) -> T | Error | None:
    if isinstance(answer, Error):
        return None if isinstance(answer, NotFoundError) else answer
    return field(answer)


def _pairs(
    keys: Sequence[Key], buffers: Sequence[Buffer], *, writable: bool
) -> list[tuple[bytes, list[memoryview]]]:
    names, views = all_key_bytes(keys), [views_of(buffer, writable=writable) for buffer in buffers]
    if len(names) != len(views):
        raise ValueError(f"there are {len(names)} keys, but {len(views)} buffers; give one for each key")
    return list(zip(names, views, strict=True))


def _put_file(request: Request, session: _native.Session) -> int | Error:
    writer = _native.Writer(
        session, request.key, request.if_absent, request.if_version, request.ttl_ms, request.pin
    )
    try:
        for view in request.views:
            writer.write(view)
        return writer.finish()
    except Error as error:
        return error
    finally:
        writer.discard()


def put_many(
    keys: Sequence[Key],
    buffers: Sequence[Buffer],
    if_absent: bool,
    if_version: int | None,
    ttl: Time | None,
    pin: bool,
) -> Plan[list[int | Error]]:
    ttl_ms = milliseconds(ttl)
    if if_version is not None:
        number("if_version", if_version)
        if if_absent:
            raise ValueError("if_absent and if_version cannot both hold; give one of them")
    requests = [
        Request(
            Kind.PUT,
            key,
            views,
            if_absent=bool(if_absent),
            if_version=if_version,
            ttl_ms=ttl_ms,
            pin=bool(pin),
        )
        for key, views in _pairs(keys, buffers, writable=False)
    ]
    is_plain = [sum(view.nbytes for view in request.views) <= _native.MAX_VALUE for request in requests]
    answers = iter((yield [request for request, plain in zip(requests, is_plain, strict=True) if plain]))
    results: list[int | Error] = []
    for request, plain in zip(requests, is_plain, strict=True):
        answer = next(answers) if plain else (yield partial(_put_file, request))
        results.append(answer[0] if isinstance(answer, tuple) else answer)
    return results


def _get_file_into(request: Request, session: _native.Session) -> int | Error | None:
    capacity = sum(view.nbytes for view in request.views)
    try:
        if (file := session.open(request.key)) is None:
            return None
        if file.size - request.offset > capacity and request.length > capacity:
            problem = f"key {request.key!r} holds {file.size} bytes; give a larger buffer, or read a range"
            return make("BufferTooSmall", problem, (file.version, file.size))
        count = 0
        for view in request.views:
            count += session.read_into(file, request.offset + count, view, request.length - count)
        return count
    except Error as error:
        return error


def get_many_into(
    keys: Sequence[Key], buffers: Sequence[Buffer], offset: int = 0, length: int | None = None
) -> Plan[list[int | Error | None]]:
    offset = number("offset", offset)
    length = ALL if length is None else number("length", length)
    pairs = _pairs(keys, buffers, writable=True)
    requests = [Request(Kind.GET, key, views, None, offset, length) for key, views in pairs]
    results = []
    for request, answer in zip(requests, (yield requests), strict=True):
        if isinstance(answer, InPartsError):
            results.append((yield partial(_get_file_into, request)))
        else:
            results.append(_field(answer, lambda outcome: outcome[2]))
    return results


def _get_file(key: bytes, offset: int, length: int, session: _native.Session) -> bytes | None:
    file = session.open(key)
    return file and session.read(file, offset, length)


def get(key: Key, offset: int, length: int | None) -> Plan[bytes | None]:
    name, offset = key_bytes(key), number("offset", offset)
    length = ALL if length is None else number("length", length)
    capacity, is_first = min(FIRST_GUESS, length), True
    while True:
        (answer,) = yield [Request(Kind.GET, name, (), capacity, offset, length)]
        if isinstance(answer, BufferTooSmallError) and answer.found:
            # Doubling ends the race with a writer whose value keeps growing.
            needed = min(answer.found.size - offset, length)
            capacity, is_first = needed if is_first else max(needed, 2 * capacity), False
        elif isinstance(answer, InPartsError):
            whole: bytes | None = yield partial(_get_file, name, offset, length)
            return whole
        elif isinstance(answer, NotFoundError):
            return None
        elif isinstance(answer, Error):
            raise answer
        else:
            value: bytes = answer[3][: answer[2]]
            return value


def stat(key: Key) -> Plan[list[Stat | Error | None]]:
    answers = yield [Request(Kind.STAT, key_bytes(key))]
    return [_field(answer, lambda outcome: Stat(*outcome[:2])) for answer in answers]


def ttl(key: Key) -> Plan[list[float | Error | None]]:
    answers = yield [Request(Kind.STAT, key_bytes(key))]
    return [
        _field(answer, lambda outcome: math.inf if outcome[4] is None else outcome[4]) for answer in answers
    ]


def _find_many(requests: list[Request]) -> Plan[list[bool | Error]]:
    return [_field(answer, lambda _: True) or False for answer in (yield requests)]


def exists_many(keys: Sequence[Key]) -> Plan[list[bool | Error]]:
    return _find_many([Request(Kind.TOUCH, key) for key in all_key_bytes(keys)])


def delete_many(keys: Sequence[Key], if_version: int | None = None) -> Plan[list[bool | Error]]:
    if if_version is not None:
        number("if_version", if_version)
    return _find_many([Request(Kind.DELETE, key, if_version=if_version) for key in all_key_bytes(keys)])


def expire(key: Key, ttl: Time | None) -> Plan[list[bool | Error]]:
    return _find_many([Request(Kind.EXPIRE, key_bytes(key), ttl_ms=milliseconds(ttl))])


def entries(session: _native.Session, prefix: bytes) -> Generator[Entry, None, None]:
    cursor: int | None = 0
    while cursor is not None:
        page, cursor = session.list_page(prefix, cursor)
        yield from map(Entry._make, page)


def list_all(prefix: Key) -> Plan[list[Entry]]:
    start = key_bytes(prefix)
    found: list[Entry] = yield lambda session: sorted(entries(session, start))
    return found
