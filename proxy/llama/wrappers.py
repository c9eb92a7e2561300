"""Commands that start llama-server by way of something else: a script, or a container."""

import contextlib
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from proxy import system
from proxy.addresses import free_port, is_listening
from proxy.llama.server_command import Invocation, is_server

_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_SHELLS = ("sh", "bash", "dash", "zsh")
_LOOK_S = 0.05


class BadWrapper(Exception):
    """The proxy cannot steer a server that is started in this way. The message says what works."""


def is_wrapper(program: str) -> bool:
    """Also a script that has the server's name."""
    with contextlib.suppress(OSError), Path(shutil.which(program) or program).open("rb") as file:
        if file.read(2) == b"#!":
            return True
    return not is_server(program) or Path(program).suffix.lower() not in ("", ".exe")


def with_name_for_shell(words: Sequence[str]) -> tuple[str, ...]:
    """After `sh -c SCRIPT`, the next word is the script's name, so that would swallow the first added flag."""
    is_inline = len(words) >= 3 and Path(words[-3]).stem in _SHELLS
    return (*words, "sh") if is_inline and re.fullmatch(r"-\w*c", words[-2]) else tuple(words)


def refuse_container(words: Sequence[str]) -> None:
    tools = [Path(word).stem for word in words[:3] if Path(word).stem in _CONTAINER_TOOLS]
    if tools and {"run", "exec", "compose"} & set(words):
        raise BadWrapper(
            f"the server would run in a {tools[0]} container, where the proxy can give it neither a private port nor "
            "a snapshot folder. Start the container by itself, and then: usher serve --upstream http://127.0.0.1:PORT"
        )


def find_server(pid: int, port: int) -> psutil.Process | None:
    """The process under `pid` that listens on `port`. Raises BadWrapper if the server listens elsewhere."""
    listening: dict[int, psutil.Process] = {}
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                refuse_container(process.cmdline())
                sockets = process.net_connections("tcp")
                listening |= {each.laddr[1]: process for each in sockets if each.status == psutil.CONN_LISTEN}
        for other, process in listening.items() if port not in listening and not is_listening(port) else ():
            if any(map(is_server, process.cmdline()[:2])):
                raise BadWrapper(
                    f"the server listens on port {other}, so the command has not passed on the flags that the proxy "
                    'adds. End the script\'s llama-server line with "$@" (%* in a batch file), or start it by itself, '
                    f"and then: usher serve --upstream http://127.0.0.1:{other}"
                )
    return listening.get(port)


def look_inside(words: Sequence[str]) -> Invocation | None:
    """Runs a wrapper until its server listens, which is before that loads a model. None if that cannot be seen."""
    added = ["--host", "127.0.0.1", "--port", str(port := free_port())]
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | system.OWN_GROUP
    with contextlib.suppress(OSError), subprocess.Popen([*words, *added], **options) as process:
        group = system.ProcessGroup(process.pid)
        try:
            while process.poll() is None and not is_listening(port):
                find_server(process.pid, port)
                time.sleep(_LOOK_S)
            with contextlib.suppress(psutil.Error):
                if (server := find_server(process.pid, port)) is not None:
                    inner = server.cmdline()
                    at = max((i for i in range(len(inner)) if inner[i : i + 4] == added), default=len(inner))
                    return Invocation(inner[:at] + inner[at + 4 :], server.environ(), Path(server.cwd()))
        finally:
            group.kill()
    return None
