"""A real node for a test, on files and loopback. `NVMERAIL_PROGRAM` names the program."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

PROGRAM = os.environ["NVMERAIL_PROGRAM"]
MIB = 1 << 20


def wait_for(what: str, is_ready: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not is_ready():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Node:
    def __init__(self, folder: Path, *options: str, size: str = "48MiB", redis: str = "") -> None:
        self.config = folder / "node.toml"
        init = [
            PROGRAM,
            "init",
            str(folder),
            "--size",
            size,
            "--workers",
            "2",
            "--listen",
            "tcp://127.0.0.1:0",
        ]
        subprocess.run([*init, *options], check=True, capture_output=True, timeout=120)
        made = self.config.read_text().replace("128MiB", "32MiB").replace("[redis]", f"[redis]\n{redis}")
        self.config.write_text(f'upload_timeout = "3s"\n{made}')
        self.start()
        self.config.write_text(self.config.read_text().replace("tcp://127.0.0.1:0", self.url))

    def start(self) -> None:
        self.process = subprocess.Popen(
            [PROGRAM, "serve", "--json", "-c", self.config], stdout=subprocess.PIPE
        )
        assert self.process.stdout
        with self.process.stdout as output:
            lines = [output.readline()]
            while lines[-1] not in (b"}\n", b""):
                lines.append(output.readline())
        self.urls: list[str] = json.loads(b"".join(lines))["shards"][0]["listen"]
        self.url = self.urls[0]
        self.address = self.url.removeprefix("tcp://")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait(120)

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def total(self, part: str, field: str) -> int:
        """Adds up a field of the status over all `drives` or all `workers`."""
        command = [PROGRAM, "status", "--json", "--server", self.url]
        status: Any = json.loads(subprocess.run(command, check=True, capture_output=True, timeout=120).stdout)
        return sum(each[field] for each in status["shards"][0][part])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.config.parent)
