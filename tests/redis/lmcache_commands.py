"""Sends what the Redis connectors of LMCache 0.5.7 send, through the same client libraries.

python/tests/engines runs LMCache itself, but only against one shard.

usage: lmcache_commands.py HOST PORT PASSWORD SHARDS
"""

import asyncio
import os
import socket
import sys
from typing import Any

import glide_sync
import redis.asyncio

HOST, PORT, PASSWORD = sys.argv[1], int(sys.argv[2]), sys.argv[3]
SHARDS = int(sys.argv[4])
CHUNK = os.urandom(2**20 + 4096)
KEYS = [f"org/model@1@0@{number:x}@bfloat16" for number in range(6)]


async def two_keys_for_each_chunk(client: Any) -> None:
    """The redis:// and redis-cluster:// connectors, which gather their batches."""

    async def round_trip(key: str) -> None:
        data, description = key + "kv_bytes", key + "metadata"
        assert not await client.exists(description)
        assert await client.get(description) is None
        assert await client.set(data, memoryview(CHUNK))
        assert await client.set(description, b"\0shape")
        assert await client.exists(description)
        assert await client.get(description) == b"\0shape"
        assert await client.get(data) == CHUNK
        assert await client.delete(description) == await client.delete(data) == 1

    await asyncio.gather(*map(round_trip, KEYS))
    await client.aclose()


async def through_redis_py() -> None:
    node = redis.asyncio.cluster.ClusterNode(HOST, PORT)
    await two_keys_for_each_chunk(
        redis.asyncio.RedisCluster(
            startup_nodes=[node], username="", password=PASSWORD, max_connections=150
        )
    )
    if SHARDS == 1:
        url = f"redis://:{PASSWORD}@{HOST}:{PORT}"
        pool = redis.asyncio.ConnectionPool.from_url(url, max_connections=150)
        await two_keys_for_each_chunk(redis.asyncio.Redis.from_pool(pool))


def bulk(word: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(word), word)


def exact_bytes() -> None:
    """The resp:// connector, which compares each reply with fixed bytes."""
    key = KEYS[0].encode()
    with socket.create_connection((HOST, PORT), timeout=60) as connection:
        replies = connection.makefile("rb")
        for words, expected in [
            ([b"AUTH", PASSWORD.encode()], b"+OK\r\n"),
            ([b"AUTH", b"default", PASSWORD.encode()], b"+OK\r\n"),
            ([b"EXISTS", key], b":0\r\n"),
            ([b"SET", key, CHUNK], b"+OK\r\n"),
            ([b"EXISTS", key], b":1\r\n"),
            ([b"GET", key], bulk(CHUNK)),
            ([b"DEL", key], b":1\r\n"),
            ([b"DEL", key], b":0\r\n"),
        ]:
            connection.sendall(b"*%d\r\n" % len(words) + b"".join(map(bulk, words)))
            assert replies.read(len(expected)) == expected, words[0]


def through_glide(client: Any) -> None:
    """The valkey:// connector, with its optional expiry."""
    for key in KEYS:
        into = bytearray(len(CHUNK))
        assert client.set(key, memoryview(CHUNK)) == "OK"
        assert client.exists([key]) == 1
        assert int(client.get(key, buffer=memoryview(into))) == len(CHUNK)
        assert into == CHUNK and client.delete([key]) == 1
    assert "used_memory:" in str(client.info([glide_sync.InfoSection.MEMORY]))
    expiry = glide_sync.ExpirySet(glide_sync.ExpiryType.SEC, 86400)
    assert client.set(KEYS[0], CHUNK, expiry=expiry) == "OK"
    assert client.ttl(KEYS[0]) > 0 and client.delete([KEYS[0]]) == 1
    client.close()


asyncio.run(through_redis_py())
glide_sync.Logger.init(glide_sync.LogLevel.OFF)
settings: dict[str, Any] = {
    "addresses": [glide_sync.NodeAddress(HOST, PORT)],
    "credentials": glide_sync.ServerCredentials(PASSWORD),
    "request_timeout": 60_000,
}
routed = glide_sync.GlideClusterClientConfiguration(**settings)
through_glide(glide_sync.GlideClusterClient.create(routed))
if SHARDS == 1:
    plain = glide_sync.GlideClientConfiguration(**settings)
    through_glide(glide_sync.GlideClient.create(plain))
    exact_bytes()
print("done")
