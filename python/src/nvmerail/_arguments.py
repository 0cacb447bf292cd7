"""Checking what callers pass, before anything is sent."""

import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any, TypeAlias

from . import _native

Key: TypeAlias = str | bytes
Buffer: TypeAlias = Any
"""Anything with the buffer protocol, or a contiguous CPU tensor. Python 3.11 has no type for that."""

Time: TypeAlias = float | timedelta
"""A number is in seconds."""

ALL = 2**64 - 1
A_CENTURY = 100 * 365 * 86_400


@dataclass(frozen=True)
class Settings:
    url: str
    token_file: str | os.PathLike[str] | None
    timeout: float
    workers: int
    nics: Sequence[str]
    traffic_class: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"timeout is a number of seconds above 0, and not {self.timeout!r}")
        if number("workers", self.workers) == 0:
            raise ValueError("workers is at least 1")
        if self.traffic_class is not None and number("traffic_class", self.traffic_class) > 255:
            raise ValueError(f"traffic_class is from 0 to 255, and not {self.traffic_class}")

    def connect(self) -> _native.Session:
        token_file = self.token_file or os.environ.get("NVMERAIL_TOKEN_FILE") or None
        nics = self.nics.split(",") if isinstance(self.nics, str) else self.nics
        timeout = timedelta(seconds=min(self.timeout, A_CENTURY))
        return _native.Session(self.url, token_file, timeout, self.workers, nics, self.traffic_class)


def number(name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is an int, and not {type(value).__name__}")
    if not 0 <= value <= ALL:
        raise ValueError(f"{name} is from 0 to 2**64 - 1, and not {value}")
    return int(value)


def milliseconds(ttl: Time | None) -> int | None:
    if ttl is None:
        return None
    if isinstance(ttl, bool) or not isinstance(ttl, Real | timedelta):
        raise TypeError(f"ttl is a number of seconds or a timedelta, and not {type(ttl).__name__}")
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else float(ttl)
    if not 0 < seconds <= A_CENTURY:
        raise ValueError(f"ttl is above 0 and at most a century, or None for no expiry, and not {ttl!r}")
    return math.ceil(seconds * 1000)


def key_bytes(key: Key) -> bytes:
    if isinstance(key, str):
        return key.encode()
    if isinstance(key, bytes):
        return key
    raise TypeError(f"a key is str or bytes, and not {type(key).__name__}")


def all_key_bytes(keys: Sequence[Key]) -> list[bytes]:
    if isinstance(keys, str | bytes):
        raise TypeError("a batch takes a list of keys, and not one key")
    return [key_bytes(key) for key in keys]


def view_of(buffer: Buffer, *, writable: bool) -> memoryview:
    torch = sys.modules.get("torch")
    if torch and isinstance(buffer, torch.Tensor):
        if buffer.device.type != "cpu":
            raise ValueError(f"the tensor is on {buffer.device}; give one on the CPU")
        if buffer.layout != torch.strided or not buffer.is_contiguous():
            raise ValueError("the tensor is not contiguous; give one from .contiguous()")
        # Going through NumPy also stops the tensor's storage from being resized under the NIC.
        buffer = buffer.detach().as_strided([buffer.numel()], [1]).view(torch.uint8).numpy()
    try:
        view = memoryview(buffer)
    except TypeError:
        hint = "; encode it first" if isinstance(buffer, str) else ""
        problem = f"a buffer is bytes-like or a CPU tensor, and not {type(buffer).__name__}{hint}"
        raise TypeError(problem) from None
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError("the buffer holds Python objects, and not bytes; give an array of numbers")
    if not view.c_contiguous:
        raise ValueError("the buffer is not contiguous in C order; give a contiguous copy")
    if writable and view.readonly:
        raise TypeError("the buffer is read-only; give one that can be written, such as a bytearray")
    # PyO3 refuses a scalar, which has no shape.
    return view if view.ndim else view.cast("B")


def views_of(buffers: Buffer | Sequence[Buffer], *, writable: bool) -> list[memoryview]:
    several = buffers if isinstance(buffers, list | tuple) else [buffers]
    return [view_of(buffer, writable=writable) for buffer in several]
