import multiprocessing
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from nodes import MIB, Node
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.tensor import Shard, distribute_tensor

from nvmerail import Client


def weights(seed: int) -> dict[str, torch.Tensor]:
    """Each of two ranks' halves is a file in parts."""
    torch.manual_seed(seed)
    return {"large": torch.rand(34, MIB), "small": torch.rand(6, 7).bfloat16()}


def are_equal(left: dict[str, torch.Tensor], right: dict[str, torch.Tensor]) -> bool:
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64])
def test_a_tensor_is_a_buffer(client: Client, dtype: torch.dtype) -> None:
    tensor = torch.randn(4, 5000).to(dtype)
    copy = torch.zeros_like(tensor)
    client.register(copy)
    client.put("tensor", tensor[1:])
    assert client.get_into("tensor", copy[:3]) == tensor[1:].nbytes
    assert torch.equal(copy[:3].view(torch.uint8), tensor[1:].view(torch.uint8))
    with pytest.raises(RuntimeError, match="not resizable"):
        copy.resize_(MIB)
    with pytest.raises(ValueError, match="not contiguous"):
        client.put("tensor", tensor.T)
    with pytest.raises(ValueError, match="on meta"):
        client.put("tensor", tensor.to("meta"))


def test_the_forked_workers_of_a_data_loader_use_their_parent_s_client(client: Client) -> None:
    keys = [f"sample/{number}" for number in range(40)]
    client.put_many(keys, [key.encode() * 1000 for key in keys])
    loader = torch.utils.data.DataLoader(
        keys, batch_size=None, collate_fn=client.get, num_workers=2, multiprocessing_context="fork"
    )
    assert list(loader) == [client.get(key) for key in keys] == [key.encode() * 1000 for key in keys]


def test_save_and_load(roomy_node: Node) -> None:
    url = f"nvmerail://{roomy_node.address}/run/step-100.pt"
    with fsspec.open(url, "wb") as file:
        torch.save(weights(1), file)
    with fsspec.open(url) as file:
        assert are_equal(torch.load(file), weights(1))


def save_half(rank: int, meeting: Path, url: str) -> None:
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    halves = {
        name: distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
        for name, whole in weights(1).items()
    }
    dcp.save(halves, storage_writer=FsspecWriter(url))
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint")
def test_a_distributed_checkpoint_of_two_ranks_loads_into_one_and_can_be_replaced(
    roomy_node: Node, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    url, loaded = f"nvmerail://{roomy_node.address}/run/step-100", weights(0)
    spawn = multiprocessing.get_context("spawn")
    ranks = [
        spawn.Process(target=save_half, args=[rank, tmp_path / "meeting", url], daemon=True)
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(240)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    dcp.load(loaded, storage_reader=FsspecReader(url))
    assert are_equal(loaded, weights(1))

    dcp.save(weights(2), checkpoint_id=url)
    dcp.load(loaded, checkpoint_id=url)
    assert are_equal(loaded, weights(2))
