import asyncio
import os
import pickle

import pytest
from nodes import MIB, Node

from nvmerail import AsyncClient


def test_many_tasks_share_a_few_connections_in_one_loop_after_another(node: Node) -> None:
    client = AsyncClient(node.url)

    async def round_trip(number: int) -> bool:
        value = os.urandom(number * 20)
        await client.put(f"key-{number}", value)
        return await client.get(f"key-{number}") == value

    async def main() -> None:
        assert all(await asyncio.gather(*map(round_trip, range(1000))))
        assert node.total("workers", "connections") <= 6
        assert len(await client.list("key-9")) == 111
        assert await client.get_many_into(["key-1", "absent"], [bytearray(20), bytearray(1)]) == [20, None]

    asyncio.run(main())
    asyncio.run(main())


def test_a_cancelled_read_never_writes_to_its_buffer_and_spares_the_others(node: Node) -> None:
    async def main() -> None:
        async with AsyncClient(node.url, timeout=1000, workers=1) as client:
            await client.put("key", b"x" * MIB)
            node.freeze()
            other, buffer = asyncio.create_task(client.get("key")), bytearray(MIB)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.get_into("key", buffer), 0.1)
            node.thaw()
            assert await other == b"x" * MIB and buffer == bytes(MIB)

    asyncio.run(main())


def test_a_call_that_runs_in_a_thread_is_cancelled_too(node: Node) -> None:
    async def main() -> None:
        async with AsyncClient(node.url, timeout=1000) as client:
            await client.put("key", b"old")
            node.freeze()
            for call in (client.list(), client.put("key", bytes(600 * MIB))):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 0.1)
            node.thaw()
            assert await pickle.loads(pickle.dumps(client)).get("key") == b"old"

    asyncio.run(main())
