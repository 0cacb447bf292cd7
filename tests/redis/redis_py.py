"""Uses a node through redis-py's Redis and RedisCluster, in RESP2 and RESP3.

usage: redis_py.py HOST PORT PASSWORD SHARDS
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import redis

HOST, PORT, PASSWORD = sys.argv[1], int(sys.argv[2]), sys.argv[3]
SHARDS = int(sys.argv[4])
# Its slot is the first shard's.
HOME = "{b}"


def assert_fails(call: Callable[[], object], words: str) -> None:
    try:
        outcome = call()
    except redis.RedisError as error:
        assert words in f"{type(error).__name__} {error}", error
    else:
        raise AssertionError(f"no error with {words!r}, but {outcome!r}")


def exercise(client: Any, prefix: str) -> None:
    keys = [f"{prefix}{number}" for number in range(60)]
    large = os.urandom(3 * 2**20 + 1)
    assert client.ping()
    assert client.set(keys[0], large, nx=True)
    assert client.set(keys[0], large, nx=True) is None
    assert client.set(keys[1], b"", xx=True) is None
    assert client.set(keys[0], large, ex=3600) and 0 < client.ttl(keys[0]) <= 3600
    assert client.memory_usage(keys[0]) > len(large)
    assert client.get(keys[0]) == large and client.get(keys[1]) is None
    assert client.strlen(keys[0]) == len(large)
    assert client.getrange(keys[0], 2**20 - 1, -2) == large[2**20 - 1 : -1]

    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.set(key, key).get(key)
    expected = [reply for key in keys for reply in (True, key.encode())]
    assert pipeline.execute() == expected
    listed = [key.decode() for key in client.scan_iter(f"{prefix}*", count=7)]
    assert sorted(listed) == sorted(keys)

    assert client.set(HOME + "x", "1")
    assert client.mget(HOME + "x", HOME + "y") == [b"1", None]
    assert client.exists(*keys) == len(keys)
    assert client.delete(*keys[:20]) + client.unlink(*keys[10:]) == len(keys)
    assert client.delete(HOME + "x") == 1


def plain(protocol: int) -> None:
    client: Any = redis.Redis(
        HOST, PORT, password=PASSWORD, protocol=protocol, client_name="test"
    )
    exercise(client, HOME if SHARDS > 1 else "plain")
    assert client.client_getname() in ("test", b"test")
    assert client.client_info()["lib-name"] == "redis-py"
    assert client.echo("hi") == b"hi" and client.dbsize() == 0
    assert client.info()["role"] == "master"
    assert client.config_get("maxmemory-*") == {"maxmemory-policy": "noeviction"}
    assert client.pipeline().set(HOME, "1").execute() == [True]
    reads = client.pipeline().get(HOME).get(HOME + "x").ttl(HOME)
    assert reads.execute() == [b"1", None, -1]
    assert_fails(client.pipeline().set(HOME, "2").get(HOME).execute, "one write")
    assert client.getdel(HOME) == b"1"
    assert "test" in [each["name"] for each in client.client_list()]
    assert all(entry["duration"] > 0 for entry in client.slowlog_get())
    if SHARDS > 1:
        assert_fails(lambda: client.get("foo"), "MovedError")
        assert_fails(lambda: client.mget("a", "b"), "CrossSlot")
    stranger = redis.Redis(HOST, PORT, password="wrong", protocol=protocol)
    assert_fails(stranger.ping, "AuthenticationError")


def routed(protocol: int) -> None:
    client: Any = redis.RedisCluster(HOST, PORT, password=PASSWORD, protocol=protocol)
    assert len(client.get_primaries()) == SHARDS
    exercise(client, "routed")
    assert client.cluster_keyslot("foo") == 12182
    assert client.cluster_info()["cluster_state"] == "ok"
    assert len(client.cluster_nodes()) == len(client.cluster_shards()) == SHARDS
    assert client.dbsize(target_nodes=redis.RedisCluster.PRIMARIES) == 0


for version in (2, 3):
    plain(version)
    routed(version)
print("done")
