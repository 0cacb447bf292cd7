"""Batches of reads from Python, for scripts/bench-peers. docs/performance.md gives the method.

It stores the same random values through each contender. They then take turns in short slices, so that all get the
same share of the machine's drift. It writes their rates as a line of JSON for each round.
"""

import argparse
import json
import os
import random
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import nvmerail

SLICE = 0.1
SETTLE = 0.02
Bytes = NDArray[np.uint8]


class Contender(Protocol):
    """Each call moves all of `memory`, as the values that are numbered from `first`."""

    memory: Bytes

    def store(self, first: int) -> bool: ...
    def load(self, first: int) -> bool: ...


def keys(first: int, count: int) -> list[str]:
    return [f"value-{number}" for number in range(first, first + count)]


class Nvmerail:
    def __init__(self, url: str, count: int, size: int) -> None:
        self.memory: Bytes = np.empty((count, size), np.uint8)
        self._client, self._values, self._sizes = nvmerail.Client(url), list(self.memory), [size] * count
        self._client.register(self.memory)

    def store(self, first: int) -> bool:
        versions = self._client.put_many(keys(first, len(self._values)), self._values)
        return all(isinstance(version, int) for version in versions)

    def load(self, first: int) -> bool:
        return self._client.get_many_into(keys(first, len(self._values)), self._values) == self._sizes


def join_mooncake(master: str, segment_size: int) -> Any:
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    if store.setup("127.0.0.1", "P2PHANDSHAKE", segment_size, 16 << 20, "tcp", "", master):
        raise SystemExit(f"cannot join the Mooncake master at {master}")
    return store


class Mooncake:
    def __init__(self, master: str, count: int, size: int) -> None:
        self.memory: Bytes = np.empty((count, size), np.uint8)
        self._store, self._sizes = join_mooncake(master, 0), [size] * count
        self._addresses = [value.ctypes.data for value in self.memory]
        self._store.register_buffer(self.memory.ctypes.data, self.memory.nbytes)

    def store(self, first: int) -> bool:
        return not any(
            self._store.batch_put_from(keys(first, len(self._sizes)), self._addresses, self._sizes)
        )

    def load(self, first: int) -> bool:
        lengths: list[int] = self._store.batch_get_into(
            keys(first, len(self._sizes)), self._addresses, self._sizes
        )
        return lengths == self._sizes


class Lmcache:
    """`url` is a node's, or `redis://HOST:PORT` for LMCache's own `resp` adapter."""

    def __init__(self, url: str, count: int, size: int) -> None:
        from l2 import L2, plugin

        host, _, port = url.removeprefix("redis://").rpartition(":")
        recipe = (
            {"type": "resp", "host": host, "port": int(port)} if url.startswith("redis:") else plugin(url)
        )
        self._l2 = L2(recipe, count, size)
        self.memory: Bytes = self._l2.arena.numpy().reshape(count, size)

    def store(self, first: int) -> bool:
        return self._l2.store(first)

    def load(self, first: int) -> bool:
        return self._l2.load(first) == len(self.memory)


KINDS: dict[str, Callable[[str, int, int], Contender]] = {
    "nvmerail": Nvmerail,
    "mooncake": Mooncake,
    "lmcache": Lmcache,
}


def fill(contender: Contender, firsts: range) -> None:
    values = np.random.default_rng(1).integers(0, 256, contender.memory.shape, np.uint8)
    contender.memory[:] = values
    if not all(map(contender.store, firsts)):
        raise SystemExit(f"{type(contender).__name__} has not stored every value")
    for first in firsts:
        contender.memory[:, ::4096] = 0
        if not contender.load(first) or not np.array_equal(contender.memory, values):
            raise SystemExit(f"{type(contender).__name__} has not returned what was stored")


def load_for(contender: Contender, firsts: range, seconds: float) -> tuple[int, float]:
    moved, began = 0, time.perf_counter()
    while time.perf_counter() < began + seconds:
        if not contender.load(random.choice(firsts)):
            raise SystemExit(f"{type(contender).__name__} has missed a value")
        moved += contender.memory.nbytes
    return moved, time.perf_counter() - began


def load_for_a_slice(contender: Contender, firsts: range) -> tuple[int, float]:
    """Returns the bytes that were moved, and the seconds that it took."""
    load_for(contender, firsts, SETTLE)
    return load_for(contender, firsts, SLICE)


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])


def resume_for_a_slice(groups: list[int]) -> tuple[int, float]:
    """The same for programs that are stopped in the middle of their reads."""
    for group in groups:
        os.killpg(group, signal.SIGCONT)
    time.sleep(SETTLE)
    before, began = loopback_bytes(), time.perf_counter()
    time.sleep(SLICE)
    result = loopback_bytes() - before, time.perf_counter() - began
    for group in groups:
        os.killpg(group, signal.SIGSTOP)
    time.sleep(SETTLE)
    return result


def run_round(
    slices: dict[str, Callable[[], tuple[int, float]]], seconds: float
) -> dict[str, dict[str, float]]:
    moved, spent = dict.fromkeys(slices, 0), dict.fromkeys(slices, 0.0)
    while min(spent.values()) < seconds:
        for side in random.sample(list(slices), len(slices)):
            count, took = slices[side]()
            moved[side] += count
            spent[side] += took
    return {side: {"gib": moved[side] / spent[side] / 2**30} for side in slices}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("size", "batch", "values", "rounds", "seconds"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("sides", nargs="+", metavar="SIDE=KIND=ADDRESS", help="or SIDE=stopped=GROUP,...")
    given = parser.parse_args()
    firsts = range(0, given.values - given.batch + 1, given.batch)
    slices: dict[str, Callable[[], tuple[int, float]]] = {}
    for side, kind, address in (word.split("=", 2) for word in given.sides):
        if kind == "stopped":
            slices[side] = partial(resume_for_a_slice, [int(group) for group in address.split(",")])
        else:
            contender = KINDS[kind](address, given.batch, given.size)
            fill(contender, firsts)
            slices[side] = partial(load_for_a_slice, contender, firsts)
    # Not on standard output, where the peers may log.
    given.out.write_text(
        "".join(json.dumps(run_round(slices, given.seconds)) + "\n" for _ in range(given.rounds))
    )


if __name__ == "__main__":
    main()
