"""The suite that fsspec ships."""

from collections.abc import Iterator

import pytest
from fsspec.tests import abstract
from nodes import Node

from nvmerail.fsspec import FileSystem


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    with Node(tmp_path_factory.mktemp("conformance") / "node") as node:
        yield node


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, shared_node: Node) -> Iterator[FileSystem]:
        fs = FileSystem(shared_node.address)
        yield fs
        fs.client.delete_many([entry.key for entry in fs.client.list()])

    @pytest.fixture
    def fs_path(self) -> str:
        return "top"

    @pytest.fixture
    def supports_empty_directories(self) -> bool:
        return False


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass
