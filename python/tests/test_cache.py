"""What the adapters for inference engines share."""

import pytest
from nodes import Node, wait_for

from nvmerail._cache import Cache


def test_a_value_of_another_size_is_a_miss(node: Node) -> None:
    cache = Cache({"url": node.url}, "")
    assert cache.store(["key"], [[memoryview(b"12")]]) == [True]
    assert cache.load(["key"] * 3, [[memoryview(bytearray(size))] for size in (1, 2, 3)]) == [
        False,
        True,
        False,
    ]
    assert cache.delete(["key", "absent"]) == [2, None]


def test_reads_that_have_left_end_before_an_error_in_the_rest_of_their_batch_is_raised(node: Node) -> None:
    cache, pool = Cache({"url": node.url}, ""), memoryview(bytearray(5))
    cache.register(pool)
    cache.store(["key"], [[memoryview(b"value")]])
    with pytest.raises(ValueError, match="not contiguous"):
        cache.load(["key", "key"], [[pool], [pool[::2]]])
    assert bytes(pool) == b"value" and cache.look_up(["absent"]) == [False]


def test_a_node_that_hangs_or_is_down_is_a_miss_until_it_returns(node: Node) -> None:
    cache = Cache({"url": node.url, "timeout": 1}, "")
    wait_for("a store", lambda: cache.store(["key"], [[memoryview(b"value")]]) == [True])
    node.freeze()
    assert cache.look_up(["key"]) == [False] and not cache.is_up
    node.kill()
    born_in_the_outage = Cache({"url": node.url}, "")
    assert born_in_the_outage.store(["key"], [[memoryview(b"other")]]) == [False]
    node.start()
    wait_for("hits", lambda: cache.look_up(["key"]) + born_in_the_outage.look_up(["key"]) == [True, True])


def test_a_wrong_setting_is_an_error_and_is_not_repeated(node: Node) -> None:
    with pytest.raises(ValueError, match="no setting 'token'.*token_file") as caught:
        Cache({"url": node.url, "token": "s3cret"}, "")
    assert "s3cret" not in str(caught.value)
