"""A child process that serves HTTP on loopback."""

import subprocess
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

_NO_HTTP_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServiceError(Exception):
    """The process ended, or did not become healthy in time."""


class Service:
    def __init__(
        self,
        command: Sequence[str],
        port: int,
        log: Path,
        health: str = "/health",
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.command = list(command)
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self.health = health
        self.env = env
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, timeout_s: float = 600) -> Self:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT, env=self.env
            )
        deadline = time.monotonic() + timeout_s
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
                raise ServiceError(f"{self.command[0]} did not start. The end of its log:\n{last_lines}")
            time.sleep(0.03)
        return self

    def is_healthy(self) -> bool:
        try:
            with _NO_HTTP_PROXY.open(self.url + self.health, timeout=5):
                return True
        except OSError:
            return False

    def stop(self, timeout_s: float = 60) -> None:
        if self.process is not None:
            self.process.terminate()
            try:
                self.process.wait(timeout_s)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
