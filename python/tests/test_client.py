import array
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from nodes import MIB, Node, wait_for

import nvmerail
from nvmerail import Client


@pytest.mark.parametrize("size", [0, 1, 4096, 4097, MIB + 1, 9 * MIB])
def test_a_value_reads_back_in_every_way(client: Client, size: int) -> None:
    value, buffer = os.urandom(size), bytearray(size + 1)
    version = client.put("é", value)
    assert client.get("é".encode()) == value
    assert client.get("é", offset=size // 2, length=5000) == value[size // 2 :][:5000]
    assert client.get_into("é", buffer) == size and buffer == value + b"\0"
    assert client.stat("é") == (version, size)
    assert client.list() == [("é".encode(), version, size)]
    assert [client.delete("é"), client.delete("é")] == [True, False]
    assert [client.get("é"), client.stat("é"), client.get_into("é", buffer)] == [None] * 3


def test_any_kind_of_buffer_is_taken_as_its_bytes(client: Client) -> None:
    matrix = np.arange(3000, dtype=">f2").reshape(30, 100)
    records = np.zeros(3, dtype=[("Odd", "i4")])
    buffers: list[Any] = [
        matrix,
        np.array(7),
        np.zeros((0, 3)),
        records,
        array.array("i", [1]),
        mmap.mmap(-1, 9),
    ]
    for buffer in buffers:
        client.put("key", buffer)
        assert client.get("key") == memoryview(buffer).tobytes()


def test_a_value_is_gathered_from_and_scattered_to_registered_memory(client: Client) -> None:
    pool = np.random.default_rng(1).integers(0, 256, (4, 300_000), dtype=np.uint8)
    client.register(pool)
    client.put("kv", [pool[0], b"between", pool[1]])
    assert client.get_into("kv", [pool[3], bytearray(7), pool[2]]) == 600_007
    assert (pool[:2] == pool[:1:-1]).all()


def test_a_registered_buffer_cannot_be_freed(client: Client) -> None:
    buffer = bytearray(MIB)
    client.register(buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    client.unregister(buffer)
    buffer.clear()


@pytest.mark.parametrize(
    "key, buffer, kind, words",
    [
        (1, bytearray(9), TypeError, "str or bytes"),
        ("", bytearray(9), nvmerail.InvalidError, "1 to 1024"),
        ("key", "text", TypeError, "encode"),
        ("key", bytes(9), TypeError, "read-only"),
        ("key", np.zeros((9, 9))[:, 0], ValueError, "contiguous"),
        ("key", np.zeros(9, dtype=object), TypeError, "objects"),
        ("key", bytearray(4), nvmerail.BufferTooSmallError, "5 bytes"),
    ],
)
def test_a_wrong_argument_gets_a_clear_exception(
    client: Client, key: Any, buffer: Any, kind: type[Exception], words: str
) -> None:
    client.put("key", b"value")
    with pytest.raises(kind, match=words):
        client.get_into(key, buffer)


def test_a_failed_condition_says_what_the_key_holds_also_in_another_process(client: Client) -> None:
    version = client.put("key", b"1", if_absent=True)
    newer = client.put("key", b"22", if_version=version)
    with pytest.raises(nvmerail.ConditionFailedError) as caught:
        client.put("key", b"3", if_version=version)
    assert pickle.loads(pickle.dumps(caught.value)).found == (newer, 2)


def test_a_pickled_client_connects_anew(client: Client) -> None:
    pickled = pickle.dumps(client)
    client.put("key", b"value")
    client.close()
    assert pickle.loads(pickled).get("key") == b"value"


def test_one_miss_or_failure_in_a_batch_costs_the_others_nothing(client: Client) -> None:
    keys = [f"key-{number}" for number in range(1000)]
    stored = client.put_many([*keys, "huge"], [*(key.encode() for key in keys), bytes(60 * MIB)])
    assert isinstance(stored.pop(), nvmerail.FullError) and all(type(each) is int for each in stored)
    buffers = [bytearray(6) for _ in range(3)]
    fits, missing, too_long = client.get_many_into(["key-10", "huge", "key-100"], buffers)
    assert (fits, bytes(buffers[0]), missing, type(too_long)) == (
        6,
        b"key-10",
        None,
        nvmerail.BufferTooSmallError,
    )
    assert client.delete_many(keys[1:]) == [True] * 999
    assert client.exists_many(keys[:2]) == [True, False]
    with pytest.raises(ValueError, match="2 keys, but 3 buffers"):
        client.get_many_into(keys[:2], buffers)


def test_more_than_a_value_can_hold_is_stored_as_a_file(roomy_node: Node) -> None:
    client, value = Client(roomy_node.url), np.arange(65 * MIB, dtype=np.uint64)
    version = client.put("huge", value)
    assert client.list() == [(b"huge", version, value.nbytes)]
    assert client.get("huge", offset=512 * MIB - 8, length=16) == value[64 * MIB - 1 :][:2].tobytes()
    with pytest.raises(nvmerail.BufferTooSmallError):
        client.get_into("huge", value[1:])
    copy = np.empty_like(value)
    assert client.get_into("huge", copy) == value.nbytes and (copy == value).all()
    assert client.get_into("huge", [copy[1:2], copy[:1], copy[2:]], offset=8, length=16) == 16
    assert list(copy[:3]) == [2, 1, 2]
    client.delete("huge")
    wait_for("the room", lambda: roomy_node.total("drives", "keys") == 0)


def churn(client: Client, name: str) -> bool:
    values = [os.urandom(size) for size in range(0, 300_000, 30_001)]
    return all(client.put(name, value) and client.get(name) == value for value in values)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_children_share_one_client(client: Client) -> None:
    def child(name: str) -> None:
        is_right = churn(client, name)
        client.close()
        os._exit(0 if is_right else 1)

    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda number: churn(client, f"thread-{number}"), range(16))
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=child, args=[f"child-{number}"]) for number in range(4)]
        for each in children:
            each.start()
        assert all(results)
    for each in children:
        each.join(120)
    assert [each.exitcode for each in children] == [0] * 4 and churn(client, "parent")


def test_ctrl_c_ends_a_call_on_a_node_that_hangs_and_lets_go_of_the_buffer(node: Node) -> None:
    client, buffer = Client(node.url, timeout=1000), bytearray(MIB)
    client.put("key", b"x" * MIB)
    node.freeze()
    calls: list[Any] = [
        lambda: client.get_into("key", buffer),
        client.list,
        lambda: Client(node.url, timeout=1000),
    ]
    for call in calls:
        # This thread could not run if the call held the GIL.
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            call()
    node.thaw()
    assert client.get("key") == b"x" * MIB and buffer == bytes(MIB)


def test_each_way_to_fail_has_its_exception_and_the_client_outlives_them(node: Node, tmp_path: Path) -> None:
    client = Client(node.url, timeout=1)
    client.put("key", b"value")
    (tmp_path / "token").write_text("unwanted")
    with pytest.raises(nvmerail.DeniedError):
        Client(node.url, tmp_path / "token")
    node.freeze()
    with pytest.raises(TimeoutError):
        client.get("key")
    node.kill()
    with pytest.raises(ConnectionError):
        client.get("key")
    node.start()
    assert client.get("key") == b"value"
    client.close()
    with pytest.raises(ValueError, match="closed"):
        client.get("key")
