"""Writes and reads through redis-py's RedisCluster until SIGTERM. Any error or stale value ends it.

usage: redis_py_load.py HOST PORT PASSWORD
"""

import random
import signal
import sys
import threading

import redis

stopped = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopped.set())
client = redis.RedisCluster(
    host=sys.argv[1], port=int(sys.argv[2]), password=sys.argv[3]
)
values: dict[str, bytes | None] = {f"redis/{number}": None for number in range(300)}


def change(key: str) -> None:
    assert client.get(key) == values[key], key
    value = random.randbytes(random.randrange(20_000)) if random.randrange(5) else None
    if value is None:
        assert client.delete(key) == (values[key] is not None), key
    else:
        assert client.set(key, value), key
    values[key] = value


for name in values:
    change(name)
print("running", file=sys.stderr, flush=True)
while not stopped.is_set():
    change(random.choice(list(values)))
for name in values:
    change(name)
print("done")
