"""The recipes of docs/redis.md."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
import torch
from l2 import L2
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.inprocess.v1.storage_backend.remote_backend import RemoteBackend
from lmcache.utils import CacheEngineKey
from nodes import MIB, Node, wait_for

PASSWORD = "swordfish"


@pytest.fixture
def address(tmp_path: Path) -> Iterator[str]:
    (tmp_path / "password").write_text(PASSWORD)
    settings = f'password_file = "{tmp_path}/password"'
    with Node(tmp_path / "node", "--listen", "redis://127.0.0.1:0", redis=settings) as node:
        yield node.urls[1].removeprefix("redis://")


@pytest.mark.parametrize("cluster_mode", [False, True])
def test_the_valkey_adapter_of_the_server(address: str, cluster_mode: bool) -> None:
    recipe = {"type": "valkey", "startup_nodes": address, "cluster_mode": cluster_mode}
    l2 = L2({**recipe, "username": PASSWORD, "password": "default"}, 4, MIB)
    with closing(l2.adapter):
        assert l2.round_trips(0) and [l2.look_up(3), l2.load(3)] == [1, 1]


@pytest.mark.parametrize(
    "url, extra",
    [
        (f"redis://:{PASSWORD}@", {}),
        (f"redis-cluster://:{PASSWORD}@", {}),
        ("valkey://", {"valkey_username": PASSWORD, "valkey_password": "default"}),
        ("valkey://", {"valkey_username": PASSWORD, "valkey_password": "default", "valkey_mode": "cluster"}),
    ],
)
def test_a_remote_url(address: str, url: str, extra: dict[str, Any]) -> None:
    config = LMCacheEngineConfig.from_defaults(
        remote_url=url + address, extra_config=extra, max_local_cpu_size=0.05
    )
    metadata = LMCacheMetadata("org/model", 1, 1, 0, 0, torch.bfloat16, (4, 2, 256, 2, 128))
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    local = LocalCPUBackend(config, metadata, "cpu")
    # It is never closed, since the `close` of its Redis connector waits for its own event loop.
    remote = RemoteBackend(config, metadata, loop, local, "cpu")
    key = CacheEngineKey("org/model", 1, 0, 7, torch.bfloat16)
    assert not remote.contains(key) and remote.get_blocking(key) is None
    chunk = local.allocate(metadata.get_shapes(), metadata.get_dtypes())
    stored = chunk.tensor.normal_().clone()
    remote.submit_put_task(key, chunk).result(120)
    wait_for("the chunk", lambda: remote.contains(key))
    assert torch.equal(remote.get_blocking(key).tensor, stored)
