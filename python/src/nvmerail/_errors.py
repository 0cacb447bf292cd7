"""One exception for each kind of error."""

from typing import NamedTuple


class Stat(NamedTuple):
    """A value's version and its size in bytes."""

    version: int
    size: int


class Error(OSError):
    """The base of all errors. After any but `OutcomeUnknownError`, a write has not happened."""

    found: Stat | None = None
    """What the key held, where that is why the operation failed."""


class NotFoundError(Error, FileNotFoundError):
    """A file does not exist. The calls of a client return None or False instead."""


class ConditionFailedError(Error):
    """`if_absent` or `if_version` did not hold, or a file was replaced while it was read."""


class BufferTooSmallError(Error, ValueError):
    """The value is larger than the buffer. `found.size` is its size."""


class OutOfRangeError(Error, ValueError):
    """The offset is past the value's end."""


class InvalidError(Error, ValueError):
    """A key, an address or another argument is outside its limits."""


class FullError(Error):
    """The key's drive has no room."""


class CorruptError(Error):
    """Bytes failed their CRC, or a file has lost a part."""


class UnavailableError(Error):
    """The key's drive or node is down."""


class DriveError(Error):
    """A drive reported an error."""


class OutcomeUnknownError(Error):
    """The write may or may not have happened. It cannot undo a later write, so write it again."""


class ConnectionFailedError(Error, ConnectionError):
    """The node could not be reached, or the connection broke."""


class TimedOutError(Error, TimeoutError):
    """The node did not answer a read in time."""


class DeniedError(Error, PermissionError):
    """The node and the client do not have the same token."""


class RegistrationError(Error):
    """Memory could not be allocated, or registered with the NIC."""


class MapMismatchError(Error):
    """A node of another cluster, or the wrong shard, answered at an address in the map."""


class CancelledError(Error):
    """The operation was given up."""


class InPartsError(Error):
    """The key holds a file in parts where only a plain value will do."""


BY_KIND: dict[str, type[Error]] = {
    "NotFound": NotFoundError,
    "ConditionFailed": ConditionFailedError,
    "BufferTooSmall": BufferTooSmallError,
    "OutOfRange": OutOfRangeError,
    "Invalid": InvalidError,
    "Full": FullError,
    "Corrupt": CorruptError,
    "Unavailable": UnavailableError,
    "Io": DriveError,
    "OutcomeUnknown": OutcomeUnknownError,
    "Connection": ConnectionFailedError,
    "TimedOut": TimedOutError,
    "Denied": DeniedError,
    "Memory": RegistrationError,
    "MapMismatch": MapMismatchError,
    "Cancelled": CancelledError,
    "InParts": InPartsError,
}


def make(kind: str, message: str, found: tuple[int, int] | None) -> Error:
    """The native module calls this with the name of the Rust client's kind."""
    error = BY_KIND[kind](message)
    error.found = found and Stat(*found)
    return error
