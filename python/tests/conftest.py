import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from nodes import Node

import nvmerail

# Or LMCache would report to its makers.
os.environ["LMCACHE_TRACK_USAGE"] = "false"


@pytest.fixture
def node(tmp_path: Path) -> Iterator[Node]:
    with Node(tmp_path / "node") as started:
        yield started


@pytest.fixture
def roomy_node(tmp_path: Path) -> Iterator[Node]:
    with Node(tmp_path / "node", size="400MiB") as started:
        yield started


@pytest.fixture
def client(node: Node) -> Iterator[nvmerail.Client]:
    with nvmerail.Client(node.url) as connected:
        yield connected
