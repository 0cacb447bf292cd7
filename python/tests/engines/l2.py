"""Driving an L2 adapter of LMCache, as its server does."""

import argparse
import functools
import json
import os
import select
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lmcache.cli.commands.bench.l2_adapter_bench import data
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import parse_args_to_l2_adapters_config


def plugin(url: str, **settings: Any) -> dict[str, Any]:
    """The recipe of docs/kv-caches.md."""
    parameters = {"url": url, **settings}
    return {
        "type": "plugin",
        "module_path": "nvmerail.lmcache",
        "class_name": "Adapter",
        "adapter_params": parameters,
    }


def _result(descriptor: int, take: Callable[[], Any]) -> Any:
    while (result := take()) is None:
        assert select.select([descriptor], [], [], 120)[0], "the adapter hangs"
        os.eventfd_read(descriptor)
    return result


class L2:
    """Each call moves all `count` chunks of `arena`, under the keys that are numbered from `first`."""

    def __init__(self, recipe: dict[str, Any], count: int, size: int) -> None:
        # NumPy asks for hugepages, which the other contenders of a benchmark have too.
        self.arena = torch.from_numpy(np.empty(count * size, np.uint8))
        self._chunks = data.make_memory_objects(self.arena, count, size, 0)
        (config,) = parse_args_to_l2_adapters_config(
            argparse.Namespace(l2_adapter=[json.dumps(recipe)])
        ).adapters
        # Cached, since a benchmark must not count making them.
        self.keys = functools.cache(lambda first: data.make_object_keys(count, key_offset=first))
        self.adapter = create_l2_adapter(config, l1_memory_desc=data.create_l1_memory_desc(self.arena))

    def store(self, first: int) -> bool:
        task = self.adapter.submit_store_task(self.keys(first), self._chunks)
        result = _result(
            self.adapter.get_store_event_fd(), lambda: self.adapter.pop_completed_store_tasks().get(task)
        )
        return bool(result.is_successful())

    def look_up(self, first: int) -> int:
        task = self.adapter.submit_lookup_and_lock_task(self.keys(first), {})
        found = _result(
            self.adapter.get_lookup_and_lock_event_fd(),
            lambda: self.adapter.query_lookup_and_lock_result(task),
        )
        self.adapter.submit_unlock(self.keys(first))
        return int(found.popcount())

    def load(self, first: int) -> int:
        task = self.adapter.submit_load_task(self.keys(first), self._chunks)
        return int(
            _result(self.adapter.get_load_event_fd(), lambda: self.adapter.query_load_result(task)).popcount()
        )

    def round_trips(self, first: int) -> bool:
        stored = self.arena.random_().clone()
        is_stored = self.store(first)
        self.arena.zero_()
        hits = [self.look_up(first), self.load(first)]
        return is_stored and hits == [len(self._chunks)] * 2 and bool(torch.equal(self.arena, stored))
