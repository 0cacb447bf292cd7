import asyncio
import json
import math
import subprocess
from datetime import timedelta
from typing import Any

import fsspec
import pytest
from nodes import PROGRAM, Node, wait_for

from nvmerail import AsyncClient, Client


def is_pinned(node: Node, key: str) -> Any:
    stat = [PROGRAM, "stat", "--json", "--server", node.url, key]
    return json.loads(subprocess.run(stat, check=True, capture_output=True, timeout=120).stdout)["is_pinned"]


def test_a_value_expires_when_its_last_write_says(node: Node, client: Client) -> None:
    version = client.put("a", b"1", ttl=timedelta(hours=1), pin=True)
    assert client.ttl("a") == pytest.approx(3600, abs=600) and is_pinned(node, "a")
    assert client.expire("a", None) and client.ttl("a") == math.inf
    assert client.stat("a") == (version, 1)
    client.put_many(["b", "c"], [b"2", b"3"], ttl=0.05)
    assert client.expire("a", 0.05)
    wait_for("all to expire", lambda: not client.list())
    assert (client.get("a"), client.ttl("a"), client.expire("a", 1)) == (None, None, False)


def test_asyncio_and_fsspec_set_it_too(node: Node) -> None:
    with fsspec.open(f"nvmerail://{node.address}/file", "wb", ttl=3600, pin=True) as file:
        file.write(b"1")

    async def use() -> None:
        async with AsyncClient(node.url) as client:
            await client.put("key", b"1", ttl=7200)
            assert [await client.ttl("file"), await client.ttl("key")] == pytest.approx([3600, 7200], abs=600)
            assert await client.expire("key", None) and await client.ttl("key") == math.inf

    asyncio.run(use())
    assert is_pinned(node, "file") and not is_pinned(node, "key")


@pytest.mark.parametrize("ttl", [0, -1, math.nan, math.inf, timedelta(0), "5", True])
def test_a_ttl_that_is_no_time_stores_nothing(client: Client, ttl: Any) -> None:
    with pytest.raises((ValueError, TypeError), match="ttl is"):
        client.put("key", b"1", ttl=ttl)
    assert client.get("key") is None
