"""The client of nvmerail, a kernel-bypass NVMe storage node.

Start with `Client` or `AsyncClient`. The modules `fsspec`, `lmcache` and `sglang` plug it into those projects.
"""

from ._async import AsyncClient
from ._blocking import Client
from ._errors import (
    BufferTooSmallError,
    CancelledError,
    ConditionFailedError,
    ConnectionFailedError,
    CorruptError,
    DeniedError,
    DriveError,
    Error,
    FullError,
    InPartsError,
    InvalidError,
    MapMismatchError,
    NotFoundError,
    OutcomeUnknownError,
    OutOfRangeError,
    RegistrationError,
    Stat,
    TimedOutError,
    UnavailableError,
)
from ._plans import Entry

__all__ = [
    "AsyncClient",
    "BufferTooSmallError",
    "CancelledError",
    "Client",
    "ConditionFailedError",
    "ConnectionFailedError",
    "CorruptError",
    "DeniedError",
    "DriveError",
    "Entry",
    "Error",
    "FullError",
    "InPartsError",
    "InvalidError",
    "MapMismatchError",
    "NotFoundError",
    "OutOfRangeError",
    "OutcomeUnknownError",
    "RegistrationError",
    "Stat",
    "TimedOutError",
    "UnavailableError",
]
