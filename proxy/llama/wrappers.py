"""Commands that start llama-server by way of something else: a script, or a container."""

import contextlib
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from policies.flags.settings import PREDICTION_PORT
from proxy import system
from proxy.addresses import is_listening
from proxy.llama.server_command import Invocation, PrivateAddress, is_server

_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_SHELLS = ("sh", "bash", "dash", "zsh")
_LOOK_S = 0.05


class BadWrapper(Exception):
    """The proxy cannot steer a server that is started in this way. The message says what works."""


def is_wrapper(words: Sequence[str]) -> bool:
    """Tells whether a command runs a script or another program, and not the llama-server binary itself.

    A script counts even if it is named `llama-server`.
    """
    program = words[0]
    with contextlib.suppress(OSError), Path(shutil.which(program) or program).open("rb") as file:
        if file.read(2) == b"#!":
            return True
    return not is_server(words) or Path(program).suffix.lower() not in ("", ".exe")


def with_name_for_shell(words: Sequence[str]) -> tuple[str, ...]:
    """Appends a script name to a command that ends in `sh -c SCRIPT`, and leaves any other command as it is.

    The shell takes the next word as the script's name, so it would otherwise swallow the first added flag.
    """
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
    """Returns the process, `pid` or a descendant, that listens on `port`, or None if none does.

    Raises BadWrapper if the server listens elsewhere or runs in a container.
    """
    listening: dict[int, psutil.Process] = {}
    with contextlib.suppress(psutil.Error):
        for process in _family(pid):
            with contextlib.suppress(psutil.Error):
                refuse_container(process.cmdline())
                sockets = process.net_connections("tcp")
                listening |= {each.laddr[1]: process for each in sockets if each.status == psutil.CONN_LISTEN}
        for other, process in listening.items() if port not in listening and not is_listening(port) else ():
            if is_server(words := process.cmdline()) or is_server(words[1:]):
                raise BadWrapper(
                    f"the server listens on port {other}, so {_why_elsewhere(process, other)}, or start it by itself, "
                    f"and then: usher serve --upstream http://127.0.0.1:{other}"
                )
    return listening.get(port)


def look_inside(words: Sequence[str], timeout_s: float = math.inf) -> Invocation | None:
    """Runs a wrapper script until it starts llama-server, and returns the server's command, environment and folder.

    Returns None if they cannot be seen. The server is stopped as soon as its process appears, since it downloads its
    model before it listens, and nobody sees this run's output. A server under another name is recognised only once it
    listens.
    """
    address, deadline = PrivateAddress(), time.monotonic() + timeout_s
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | system.OWN_GROUP
    options["env"] = address.environment()
    with contextlib.suppress(OSError), subprocess.Popen([*words, *address.words], **options) as process:
        group = system.ProcessGroup(process.pid)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                was_listening = is_listening(address.port)
                if server := find_server(process.pid, address.port) or _starting_server(process.pid, address.words):
                    return _invocation_of(server, address)
                if was_listening:
                    break
                time.sleep(_LOOK_S)
        finally:
            group.kill()
    return None


def _family(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _starting_server(pid: int, added: list[str]) -> psutil.Process | None:
    """Returns the llama-server process, `pid` or a descendant, whose command has the flags in `added`, or None.

    The flags tell the real server from a script's call of `llama-server --version`.
    """
    for process in reversed(_family(pid)):
        with contextlib.suppress(psutil.Error):
            if is_server(words := process.cmdline()) and _without(words, added) != words:
                return process
    return None


def _invocation_of(server: psutil.Process, address: PrivateAddress) -> Invocation | None:
    """Returns a server process's command, environment and folder, without the host and port that the proxy added.

    Returns None if the process cannot be inspected.
    """
    with contextlib.suppress(psutil.Error):
        environment = server.environ()
        if environment.get(PREDICTION_PORT) == str(address.port):
            environment[PREDICTION_PORT] = os.environ.get(PREDICTION_PORT, "")
        return Invocation(_without(server.cmdline(), address.words), environment, Path(server.cwd()))
    return None


def _why_elsewhere(server: psutil.Process, port: int) -> str:
    if server.environ().get(PREDICTION_PORT) == str(port):
        return f"the command sets {PREDICTION_PORT} over the proxy's private port. Set that variable before `usher`"
    return (
        "the command has not passed on the flags that the proxy adds. "
        'End the script\'s llama-server line with "$@" (%* in a batch file)'
    )


def _without(words: list[str], added: list[str]) -> list[str]:
    at = max((i for i in range(len(words)) if words[i : i + len(added)] == added), default=len(words))
    return words[:at] + words[at + len(added) :]
