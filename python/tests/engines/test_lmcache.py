import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from l2 import L2, plugin
from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
from lmcache.cli.commands.bench.server_bench.config import BenchConfig
from nodes import MIB, Node, free_port, wait_for

import nvmerail

LMCACHE = Path(sys.executable).with_name("lmcache")
CHUNKS, CHUNK_TOKENS = 4, 256


@pytest.mark.parametrize("mib", [1, 8, 32])
def test_bench_l2_verifies_what_it_loads(roomy_node: Node, tmp_path: Path, mib: int) -> None:
    options = (
        f"--no-skip-verify --num-keys 2 --in-flight 2 --data-size-kb {mib * 1024} --lookup-max-hit-rate 1"
    )
    output = ["--format", "json", "--output", str(tmp_path / "report")]
    command = [
        str(LMCACHE),
        "bench",
        "l2",
        "--l2-adapter",
        json.dumps(plugin(roomy_node.url)),
        *options.split(),
    ]
    said = subprocess.run(command + output, stdout=subprocess.PIPE, text=True, timeout=240, check=True).stdout
    assert "All 4 keys data verified OK" in said
    report = json.loads((tmp_path / "report").read_text())["metrics"]
    assert [report[f"op_{number}"]["total_success"] for number in range(3)] == [4, 4, 4]


def test_random_bytes_come_back_and_an_absent_key_or_node_is_a_miss(node: Node) -> None:
    l2 = L2(plugin(node.url, timeout=2), 6, MIB + 4096)
    with closing(l2.adapter):
        assert l2.round_trips(0)
        assert [l2.look_up(4), l2.load(4)] == [2, 2]
        l2.adapter.delete(l2.keys(5))
        assert l2.look_up(0) == 5
        for fail in (node.freeze, node.kill):
            fail()
            assert [l2.load(0), l2.look_up(0), l2.store(0)] == [0, 0, False]
        node.start()
        wait_for("hits", lambda: l2.load(0) == 5)
        assert l2.round_trips(100)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Engine:
    """LMCache's own stand-in for an inference engine. Each prompt has `CHUNKS` chunks of 2 MiB."""

    def __init__(self, client: ServerBenchClient) -> None:
        self._client, self._requests = client, 0

    def prefill(self, prompt: int) -> int:
        """Returns how many chunks the cache had, once they have proved right. It stores the others."""
        client, self._requests = self._client, self._requests + 1
        tokens = tuple(range(prompt, prompt + CHUNKS * CHUNK_TOKENS))
        request = client.create_request(prompt, f"request-{self._requests}", "cold", token_ids=tokens)
        try:
            found = client.lookup(request)
            assert found.succeeded
            hit = found.hit_chunks * CHUNK_TOKENS
            client.fill_deterministic_kv(request)
            expected = client.compute_checksums(request, 0, len(tokens), operation="store")
            if hit:
                client.zero_destination(request, 0, hit)
                assert client.retrieve(request, 0, hit).succeeded
            assert (
                expected
                and client.compute_checksums(request, 0, len(tokens), operation="retrieve") == expected
            )
            assert hit == len(tokens) or client.store(request, hit, len(tokens) - hit).succeeded
            return int(found.hit_chunks)
        finally:
            client.release_request(request)


@contextmanager
def lmcache_server(node: Node) -> Iterator[Engine]:
    port, http_port = free_port(), free_port()
    options = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port}"
    # With skip_l1, every hit comes from the node.
    options += " --l1-size-gb 0.25 --l2-store-policy skip_l1 --eviction-policy LRU --supported-transfer-mode engine_driven"
    with subprocess.Popen(
        [LMCACHE, "server", *options.split(), "--l2-adapter", json.dumps(plugin(node.url))]
    ) as server:
        try:
            wait_for("the server", lambda: server.poll() is not None or is_listening(http_port))
            shape = "(2,128,16,4,128):float16:4"
            config = BenchConfig(f"tcp://127.0.0.1:{port}", "", "cpu", "auto", 1, False, 0, shape, 128, 16)
            with closing(ServerBenchClient(config, print)) as client:
                client.start()
                yield Engine(client)
        finally:
            server.terminate()
            try:
                server.wait(60)
            finally:
                server.kill()


def test_a_server_outlives_its_own_restart_evictions_and_a_restart_of_the_node(tmp_path: Path) -> None:
    with Node(tmp_path / "node", "--when-full", "evict", size="80MiB") as node:
        client = nvmerail.Client(node.url)

        def store(engine: Engine, prompt: int) -> None:
            before = set(client.list())
            assert engine.prefill(prompt) == 0
            wait_for("its chunks", lambda: len(set(client.list()) - before) == CHUNKS)

        with lmcache_server(node) as engine:
            store(engine, 1)
        with lmcache_server(node) as engine:
            assert engine.prefill(1) == CHUNKS
            for prompt in range(2, 42):
                store(engine, prompt)
            assert len(client.list()) < 20 * CHUNKS
            store(engine, 2)

            node.kill()
            assert engine.prefill(100) == 0
            node.start()
            assert engine.prefill(41) == CHUNKS
            store(engine, 101)
            assert engine.prefill(101) == CHUNKS
