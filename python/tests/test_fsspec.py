import os
import signal
import subprocess
import sys
from typing import Any

import fsspec
import pytest
from nodes import MIB, Node, wait_for

import nvmerail

LARGE = 70 * MIB + 1


def test_a_large_file_is_read_at_any_place_and_renamed_with_no_copy(roomy_node: Node) -> None:
    url, data = f"nvmerail://{roomy_node.address}/run/part.tmp", os.urandom(LARGE)
    with fsspec.open(url, "wb") as file:
        file.write(data[:5])
        file.write(data[5:])
    fs, path = fsspec.core.url_to_fs(url)
    received = roomy_node.total("workers", "bytes_in")
    fs.rename(path, "run/final")
    assert roomy_node.total("workers", "bytes_in") < received + MIB
    assert [(each["name"], each["size"]) for each in fs.ls("run")] == [("run/final", LARGE)]
    with fs.open("run/final") as file:
        file.seek(4 * MIB - 1)
        assert file.read(2) == data[4 * MIB - 1 :][:2] and file.read() == data[4 * MIB + 1 :]
    assert fs.cat_file("run/final", -3) == data[-3:]
    fs.rm("run", recursive=True)
    assert roomy_node.total("drives", "keys") == 0


def test_text_can_be_appended_and_a_transaction_stores_at_its_end(node: Node) -> None:
    fs = fsspec.filesystem("nvmerail", address=node.address)
    for line in ["é\n", "2\n"]:
        with fs.open("log", "a", encoding="utf-8") as file:
            file.write(line)
    with fs.transaction:
        fs.pipe_file("log", b"replaced")
        assert fs.cat_file("log") == "é\n2\n".encode()
    assert fs.cat_file("log") == b"replaced"


@pytest.mark.parametrize("mode", ["wb", "w"])
def test_an_exception_while_writing_leaves_the_old_file(node: Node, mode: str) -> None:
    url = f"nvmerail://{node.address}/file"
    try:
        raise RuntimeError("a program may save its state while it handles an error")
    except RuntimeError:
        with fsspec.open(url, "wb") as file:
            file.write(b"old")
    with pytest.raises(KeyboardInterrupt), fsspec.open(url, mode) as file:
        file.write(b"half" if mode == "wb" else "half")
        raise KeyboardInterrupt
    assert nvmerail.Client(node.url).get("file") == b"old"


def test_a_node_that_is_down_is_not_a_file_that_is_missing(node: Node) -> None:
    fs = fsspec.filesystem("nvmerail", address=node.address)
    node.kill()
    with pytest.raises(ConnectionError):
        fs.exists("checkpoint")


def test_a_killed_writer_leaves_the_old_file_and_its_room_comes_back(roomy_node: Node) -> None:
    client = nvmerail.Client(roomy_node.url)
    client.put("file", b"old")
    script = f"""if True:
        import fsspec, os, signal
        with fsspec.open("nvmerail://{roomy_node.address}/file", "wb") as file:
            file.write(bytes({3 * LARGE}))
            os.kill(os.getpid(), signal.SIGKILL)"""
    assert (
        subprocess.run([sys.executable, "-c", script], timeout=120, check=False).returncode == -signal.SIGKILL
    )
    assert roomy_node.total("workers", "bytes_in") > LARGE
    wait_for("the room", lambda: roomy_node.total("drives", "keys") == 1)
    assert client.get("file") == b"old"


@pytest.mark.parametrize(
    "source, target, expected",
    [
        ("d/a", "d/", "d/a d/s/b"),
        ("d/a", "d/s", "d/s/a d/s/b"),
        ("d/*", "d", "d/a d/s/b"),
        ("d/s", "d", "d/a d/s/b"),
        ("d", "d/old", "d/old/a d/old/s/b"),
        ("d", "e", "e/a e/s/b"),
        (["d/a", "d/s/b"], "e/", "e/a e/b"),
    ],
)
def test_a_move_loses_nothing_wherever_it_goes(node: Node, source: Any, target: str, expected: str) -> None:
    fs = fsspec.filesystem("nvmerail", address=node.address)
    fs.pipe({"d/a": b"a", "d/s/b": b"b"})
    fs.mv(source, target)
    assert fs.cat(fs.find("")) == {path: path[-1].encode() for path in expected.split()}


def test_what_would_lose_or_misplace_a_file_is_refused(node: Node) -> None:
    fs, files = fsspec.filesystem("nvmerail", address=node.address), {"a": b"1", "b": b"2"}
    fs.pipe(files)
    for targets in (["b", "a"], ["b", "b"], ["c", "c"]):
        with pytest.raises(FileExistsError):
            fs.mv(["a", "b"], targets)
    with pytest.raises(FileNotFoundError):
        fs.mv("absent", "a")
    for call in (fs.cat, fs.rm, lambda url: fs.cp("b", url), lambda url: fs.open(url, "wb")):
        with pytest.raises(ValueError, match="not at 127.0.0.1:1;"):
            call("nvmerail://127.0.0.1:1/a")
    assert fs.cat(fs.find(f"nvmerail://{node.address}/")) == files


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("compression", [None, "gzip", "xz"])
@pytest.mark.parametrize("kind, old, new", [("b", b"old", b"new"), ("t", "old", "new")])
def test_a_file_is_stored_exactly_if_its_writer_closes_it(
    node: Node, kind: str, old: Any, new: Any, compression: str | None
) -> None:
    fs = fsspec.filesystem("nvmerail", address=node.address)
    with fs.open("file", "w" + kind, compression=compression) as file:
        file.write(old)
    with pytest.raises(KeyError), fs.open("file", "w" + kind, compression=compression) as file:
        file.write(new)
        raise KeyError
    with pytest.warns(RuntimeWarning, match="never closed"):
        fs.open("file", "w" + kind, compression=compression).write(new)
    with fs.open("file", "r" + kind, compression=compression) as file:
        assert file.read() == old
