from pathlib import Path
from typing import Any

import pytest
import torch
from nodes import Node, wait_for
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

PAGE, LAYERS, HEADS, WIDTH, TOKENS = 16, 6, 4, 64, 64
KEYS = ["a", "b", "c"]


def host_pool(layout: str = "page_first") -> Any:
    layers = tuple(torch.zeros(TOKENS, HEADS, WIDTH, dtype=torch.bfloat16) for _ in range(LAYERS))
    table = torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)
    buffers = KVBuffers(k=layers, v=layers, k_data_ptrs=table, v_data_ptrs=table, layout=KVBufferLayout.NHD)
    info = MHABufferInfo(
        buffers=buffers,
        page_size=PAGE,
        head_num=HEADS,
        head_dim=WIDTH,
        v_head_dim=WIDTH,
        dtype=torch.bfloat16,
        device=table.device,
    )
    pool = MHATokenToKVPoolHost(
        info,
        2,
        0,
        PAGE,
        layout,
        pin_memory=False,
        device_capacity_tokens=TOKENS,
        start_layer=0,
        end_layer=LAYERS,
        io_backend="direct",
    )
    pool.kv_buffer.normal_()
    return pool


def attach(node: Node, pool: Any, interface_v1: int = 1, **changes: Any) -> Any:
    """As SGLang's cache controller does, with the recipe of docs/kv-caches.md."""
    extra = {"backend_name": "nvmerail", "module_path": "nvmerail.sglang", "class_name": "Storage"}
    fields = {
        "tp_rank": 0,
        "tp_size": 2,
        "pp_rank": 0,
        "pp_size": 1,
        "attn_cp_rank": 0,
        "attn_cp_size": 1,
        "is_mla_model": False,
        "enable_storage_metrics": False,
        "is_page_first_layout": pool.layout == "page_first",
        "model_name": "org/model",
        "extra_config": {**extra, "interface_v1": interface_v1, "url": node.url},
    }
    storage = StorageBackendFactory.create_backend("dynamic", HiCacheStorageConfig(**fields | changes), pool)
    storage.register_mem_pool_host(pool)
    storage.register_mem_host_pool_v2(pool, "kv")
    storage.on_host_pools_registered()
    return storage


def slots(*pages: int) -> torch.Tensor:
    return torch.cat([torch.arange(PAGE) + page * PAGE for page in pages])


def contents(pool: Any, *pages: int) -> torch.Tensor:
    return torch.cat([pool.get_data_page(page * PAGE) for page in pages])


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_head"])
def test_pages_move_between_host_pools_with_no_copy(node: Node, layout: str) -> None:
    source, target = host_pool(layout), host_pool(layout)
    assert attach(node, source).batch_set_v1(KEYS, slots(5, 0, 2)) == [True] * 3
    storage, neighbours = attach(node, target), contents(target, 0, 2, 5, 7)
    assert storage.batch_exists([*KEYS[:2], "absent", KEYS[2]]) == 2
    assert storage.batch_get_v1([*KEYS, "absent"], slots(1, 6, 3, 4)) == [True, True, True, False]
    assert torch.equal(contents(target, 1, 6, 3), contents(source, 5, 0, 2))
    assert torch.equal(contents(target, 0, 2, 5, 7), neighbours)


def test_pages_move_through_the_older_interface(node: Node) -> None:
    pool = host_pool("layer_first")
    storage = attach(node, pool, interface_v1=0)
    assert storage.batch_set(["key"], [pool.get_data_page(PAGE)])
    page, miss = storage.batch_get(["key", "absent"], [pool.get_dummy_flat_data_page() for _ in range(2)])
    assert torch.equal(page, contents(pool, 1)) and miss is None
    storage.clear()
    assert not storage.exists("key")


def test_ranks_share_a_page_only_if_it_has_the_same_bytes_for_them(node: Node) -> None:
    pool, mla = host_pool(), {"is_mla_model": True}
    sharded = {**mla, "dcp_size": 2, "logical_page_size": 2 * PAGE}
    others: list[dict[str, Any]] = [
        {},
        {"tp_rank": 1},
        {"pp_size": 2},
        {"model_name": "other"},
        mla,
        sharded,
        {**sharded, "tp_rank": 1, "dcp_rank": 1},
    ]
    for changes in others:
        storage = attach(node, pool, 1, **changes)
        assert not storage.exists("key") and storage.batch_set_v1(["key"], slots(0)) == [True]
    assert attach(node, pool, tp_rank=1, is_mla_model=True).exists("key")
    assert not attach(node, host_pool("layer_first")).exists("key")


def test_what_it_cannot_store_is_refused_at_the_start(node: Node) -> None:
    pool = host_pool()
    with pytest.raises(ValueError, match="key-scheme"):
        attach(node, pool, unified_suffixes=["layers-0-5"])
    with pytest.raises(ValueError, match="also has a pool 'mamba'"):
        attach(node, pool).register_mem_host_pool_v2(pool, "mamba")


def test_an_evicted_page_or_a_node_that_is_down_is_a_miss(tmp_path: Path) -> None:
    with Node(tmp_path / "node", "--when-full", "evict") as node:
        storage = attach(node, host_pool())
        for number in range(400):
            assert storage.batch_set_v1([f"{key}{number}" for key in KEYS], slots(0, 1, 2)) == [True] * 3
        assert storage.batch_get_v1(["a0", "a399"], slots(0, 1)) == [False, True]
        node.kill()
        assert storage.batch_exists(["a399"]) == 0 and storage.batch_set_v1(["new"], slots(0)) == [False]
        node.start()
        wait_for("a hit", lambda: storage.batch_get_v1(["a399"], slots(0)) == [True])
