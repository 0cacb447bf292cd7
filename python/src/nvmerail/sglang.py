"""A HiCache storage backend, which SGLang loads through its `dynamic` backend."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig, PoolName

from ._arguments import view_of
from ._cache import SETTINGS, Cache


def _namespace(config: HiCacheStorageConfig) -> str:
    """What else decides a page's bytes, since its key is a hash of the tokens alone."""
    ranks = [f"pp{config.pp_rank}of{config.pp_size}", f"cp{config.attn_cp_rank}of{config.attn_cp_size}"]
    if config.dcp_size > 1:
        ranks.append(f"dcp{config.dcp_rank}of{config.dcp_size}")
    if not config.is_rank_replicated:
        ranks.append(f"tp{config.tp_rank}of{config.tp_size}")
    return f"{config.model_name or ''}/{'-'.join(ranks)}/"


class Storage(HiCacheStorage):
    """The extra config has `url`, and perhaps `prefix` and the further arguments of `nvmerail.Client`."""

    def __init__(self, config: HiCacheStorageConfig, _arguments: Any = None) -> None:
        extra = config.extra_config or {}
        if "token" in extra:
            raise ValueError('nvmerail takes a "token_file", since SGLang may log its config')
        if config.unified_suffixes or config.unified_pool_plans:
            raise ValueError("nvmerail keys pages by rank; leave out --hicache-storage-key-scheme unified")
        self._cache = Cache({name: extra[name] for name in SETTINGS if name in extra}, "sglang/")
        self._namespace = _namespace(config)
        self._is_zero_copy = bool(extra.get("interface_v1"))
        self._layout = ""
        self._pool_memory: list[tuple[int, memoryview]] = []

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._layout = f"{mem_pool_host.layout}-{mem_pool_host.page_size}"
        for tensor in mem_pool_host.get_hybrid_pool_buffer() if self._is_zero_copy else ():
            view = view_of(tensor, writable=True)
            self._cache.register(view)
            self._pool_memory.append((tensor.data_ptr(), view))
        # The two interfaces order a page's bytes differently.
        self._layout += "-v1/" if self._is_zero_copy else "/"

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        # SGLang would otherwise find this out in a thread that its requests wait for.
        if host_pool_name != PoolName.KV:
            raise ValueError(
                f"nvmerail stores only KV pages, and this model also has a pool {host_pool_name!r}; use another backend"
            )

    def _names(self, keys: Sequence[str]) -> list[str]:
        return [self._namespace + self._layout + key for key in keys]

    def _piece(self, address: int, size: int) -> memoryview:
        for start, view in self._pool_memory:
            if start <= address and address + size <= start + view.nbytes:
                return view[address - start :][:size]
        raise ValueError("SGLang named a page outside its host pool; leave out interface_v1")

    def _pages(self, count: int, host_indices: Any) -> list[list[memoryview]]:
        if count == 0:
            return []
        pieces = list(map(self._piece, *self.mem_pool_host.get_page_buffer_meta(host_indices)))
        each = len(pieces) // count
        return [pieces[page * each : (page + 1) * each] for page in range(count)]

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._cache.load(self._names(keys), self._pages(len(keys), host_indices))

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._cache.store(self._names(keys), self._pages(len(keys), host_indices))

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return [*self._cache.look_up(self._names(keys)), False].index(False)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        loaded = self._cache.load(
            self._names(keys), [[view_of(page, writable=True)] for page in target_locations]
        )
        return [page if is_hit else None for page, is_hit in zip(target_locations, loaded, strict=True)]

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(
            self._cache.store(
                self._names(keys), [[view_of(page.contiguous(), writable=False)] for page in values]
            )
        )

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        self._cache.clear(self._namespace)

    def close(self) -> None:
        self._cache.close()
