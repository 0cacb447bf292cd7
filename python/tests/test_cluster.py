"""A client follows slots that move. It needs etcd on the PATH, which `scripts/test` provides."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from nodes import PROGRAM, Node, free_port, wait_for

import nvmerail


@pytest.fixture
def etcd(tmp_path: Path) -> Iterator[str]:
    url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    command = [
        "etcd",
        "--unsafe-no-fsync",
        f"--data-dir={tmp_path}/etcd",
        f"--initial-cluster=default={peer}",
    ]
    command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    with subprocess.Popen(command) as process:
        try:
            wait_for("etcd", lambda: operate(url, "init").wait(120) == 0)
            yield url
        finally:
            process.kill()


def operate(etcd: str, *order: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([PROGRAM, "cluster", *order, "--etcd", etcd])


def test_a_client_outlives_the_only_node_that_it_was_given(etcd: str, tmp_path: Path) -> None:
    with Node(tmp_path / "a", "--etcd", etcd, "--node", "a") as first:
        assert operate(etcd, "rebalance").wait(120) == 0
        with nvmerail.Client(first.url) as client, Node(tmp_path / "b", "--etcd", etcd, "--node", "b"):
            keys = [f"k{number}" for number in range(200)]
            versions = {key: client.put(key, key.encode()) for key in keys}
            drain = operate(etcd, "drain", "a")
            while drain.poll() is None:
                for key in keys:
                    assert client.get(key) == key.encode()
                    versions[key] = client.put(key, key.encode(), if_version=versions[key])
            assert drain.returncode == 0
            first.kill()
            assert [client.get(key) for key in keys] == [key.encode() for key in keys]
            assert len(client.list()) == len(keys)
