"""What the adapters for inference engines share."""

import pytest
from nodes import Node, wait_for

from nvmerail._cache import Cache


def test_a_value_of_another_size_is_a_miss(node: Node) -> None:
    cache = Cache({"url": node.url}, "")
    assert cache.store(["key"], [b"12"]) == [True]
    assert cache.load(["key"] * 3, [bytearray(size) for size in (1, 2, 3)]) == [False, True, False]
    assert cache.delete(["key", "absent"]) == [2, None]


def test_a_node_that_hangs_or_is_down_is_a_miss_until_it_returns(node: Node) -> None:
    cache = Cache({"url": node.url, "timeout": 1}, "")
    wait_for("a store", lambda: cache.store(["key"], [b"value"]) == [True])
    node.freeze()
    assert cache.look_up(["key"]) == [False] and not cache.is_up
    node.kill()
    born_in_the_outage = Cache({"url": node.url}, "")
    assert born_in_the_outage.store(["key"], [b"other"]) == [False]
    node.start()
    wait_for("hits", lambda: cache.look_up(["key"]) + born_in_the_outage.look_up(["key"]) == [True, True])


def test_a_wrong_setting_is_an_error_and_is_not_repeated(node: Node) -> None:
    with pytest.raises(ValueError, match="no setting 'token'.*token_file") as caught:
        Cache({"url": node.url, "token": "s3cret"}, "")
    assert "s3cret" not in str(caught.value)
