"""An L2 adapter of the type `plugin`, for `lmcache server`."""

import ctypes
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from threading import Thread
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.key_codec import encode_storage_key
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from ._cache import Cache, Views

THREADS = 2
"""For each kind of task, so that one batch begins while another ends."""

logger = logging.getLogger("nvmerail")


class Tasks:
    """The tasks of one kind, their results, and the descriptor that announces those."""

    def __init__(self, kind: str) -> None:
        self.event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.results: dict[int, Any] = {}
        # Not an executor, whose futures would add a hundredth to the time of a batch.
        self._queue: SimpleQueue[tuple[int, Callable[[], Any], Any] | None] = SimpleQueue()
        self._threads = [
            Thread(target=self._work, name=f"nvmerail-{kind}", daemon=True) for _ in range(THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def _work(self) -> None:
        for task, work, failure in iter(self._queue.get, None):
            try:
                self.results[task] = work()
            except Exception:
                # LMCache would wait for this task for ever.
                logger.exception("nvmerail: a task has failed")
                self.results[task] = failure
            os.eventfd_write(self.event, 1)

    def submit(self, task: int, work: Callable[[], Any], failure: Any) -> int:
        self._queue.put((task, work, failure))
        return task

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()
        os.close(self.event)


def _names(keys: list[ObjectKey]) -> Iterator[str]:
    return map(encode_storage_key, keys)


def _views(objects: list[MemoryObj]) -> Iterator[Views]:
    return ((memoryview(each.byte_array),) for each in objects)


def _bitmap(flags: list[bool]) -> Bitmap:
    bitmap = Bitmap(len(flags))
    bitmap.batched_set([index for index, flag in enumerate(flags) if flag])
    return bitmap


class Adapter(L2AdapterInterface):
    """`settings` has `url`, and perhaps `prefix` and the further arguments of `nvmerail.Client`."""

    def __init__(self, settings: dict[str, Any], l1_memory_desc: L1MemoryDesc | None = None) -> None:
        super().__init__()
        self._cache = Cache(settings, "lmcache/")
        if l1_memory_desc and l1_memory_desc.ptr:
            # LMCache keeps its arena until it has closed its adapters.
            self._cache.register((ctypes.c_ubyte * l1_memory_desc.size).from_address(l1_memory_desc.ptr))
        self._stores, self._lookups, self._loads = Tasks("store"), Tasks("lookup"), Tasks("load")
        self._task_ids = itertools.count()
        self._is_closed = False

    def get_store_event_fd(self) -> int:
        return self._stores.event

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.event

    def get_load_event_fd(self) -> int:
        return self._loads.event

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def store() -> L2StoreResult:
            views = list(_views(objects))
            sizes = [view.nbytes for (view,) in views]
            stored = self._cache.store(_names(keys), views)
            if any(stored):
                self._notify_keys_stored(
                    list(itertools.compress(keys, stored)), list(itertools.compress(sizes, stored))
                )
            return L2StoreResult(all(stored), sum(sizes))

        return self._stores.submit(next(self._task_ids), store, L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return {task: self._stores.results.pop(task) for task in self._stores.results.copy()}

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: Any) -> int:
        def look_up() -> Bitmap:
            return _bitmap(self._cache.look_up(_names(keys)))

        return self._lookups.submit(next(self._task_ids), look_up, Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.results.pop(task_id, None)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """A lookup locks nothing. It only makes its keys the last that the node evicts."""

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def load() -> Bitmap:
            loaded = self._cache.load(_names(keys), _views(objects))
            if any(loaded):
                self._notify_keys_accessed(list(itertools.compress(keys, loaded)))
            return _bitmap(loaded)

        return self._loads.submit(next(self._task_ids), load, Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.results.pop(task_id, None)

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def delete(self, keys: list[ObjectKey]) -> None:
        sizes = self._cache.delete(_names(keys))
        deleted = [(key, size) for key, size in zip(keys, sizes, strict=True) if size is not None]
        if deleted:
            self._notify_keys_deleted([key for key, _ in deleted], [size for _, size in deleted])

    def report_status(self) -> dict[str, Any]:
        # To LMCache, an adapter that is not healthy makes the whole server so.
        return {"is_healthy": True, "type": "nvmerail", "node_answers": self._cache.is_up}

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            for tasks in (self._stores, self._lookups, self._loads):
                tasks.close()
            self._cache.close()
