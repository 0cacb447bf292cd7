"""Run in the guest by tests/lab/python.rs, with the node's URL."""

import asyncio
import os
import sys

import numpy as np

import nvmerail

url = sys.argv[1]
client = nvmerail.Client(url, "token", timeout=120)
array = np.random.default_rng(1).random((2, 100_000))

pool = np.zeros_like(array)
client.register(pool)
client.put("array", array)
assert client.get_into("array", [pool[1], pool[0]]) == array.nbytes and (pool[::-1] == array).all()
client.put("read-only", array.tobytes())
assert asyncio.run(nvmerail.AsyncClient(url, "token", timeout=120).get("read-only")) == array.tobytes()

if (child := os.fork()) == 0:
    try:
        client.get("array")
    except nvmerail.InvalidError as error:
        client.close()
        os._exit(0 if "forked" in str(error) else 1)
    os._exit(1)
assert os.waitpid(child, 0)[1] == 0
assert client.get_into("array", pool) == array.nbytes and (pool == array).all()
