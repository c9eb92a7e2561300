"""Starts one llama-server at a time on a private port, and leaves no process behind."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator
from typing import IO, Protocol

import psutil

from proxy import system
from proxy.commands.tune.options import Machine
from proxy.llama.client import Llama, ServerError, bearer, open_session
from proxy.llama.server_command import PrivateAddress, ServerCommand, is_server

_LOOK_S = 0.05
_EXIT_S = 10
# A trial would overwrite the user's log, or add to their prompts.
_WRITING_OPTIONS, _WRITING_VARIABLE = ("--log-file", "--log-prompts-dir"), "LLAMA_ARG_LOG_FILE"


class Dropped(Exception):
    """The server flags under test cannot be used. The message says why."""


class Launcher(Protocol):
    def __call__(self, command: ServerCommand) -> contextlib.AbstractAsyncContextManager[Llama]:
        """Returns a context manager that runs the server command, and yields a client once the server is ready.

        It raises Dropped if the server ends by itself.
        """


@contextlib.asynccontextmanager
async def launch(command: ServerCommand) -> AsyncIterator[Llama]:
    """Starts llama-server on a private port, yields a client for it once it is ready, and kills it afterwards.

    The flags that `usher run` would add are added, so that the server is timed as it will run. Raises Dropped if the
    server ends or a request to it fails.
    """
    address, given = PrivateAddress(), command.settings
    added = command.flags_to_add(None) | command.flags_against_tls
    words = [*command.edited(_WRITING_OPTIONS, added).without_address(), *address.words]
    environment = {name: value for name, value in address.environment().items() if name != _WRITING_VARIABLE}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, **system.OWN_GROUP
        )
        group = system.ProcessGroup(process.pid)
        try:
            async with open_session() as session:
                url = f"http://127.0.0.1:{address.port}{given.get('--api-prefix') or ''}"
                llama = Llama(session, url, bearer(command.api_key))
                while not await _is_ready(llama):
                    group.note_members()
                    if process.poll() is not None:
                        raise Dropped(f"it failed to start: {_cause(log)}")
                    await asyncio.sleep(_LOOK_S)
                yield llama
        except ServerError as error:
            await asyncio.sleep(4 * _LOOK_S)  # a server that crashes closes its connections before it ends
            why = f"it ended: {_cause(log)}" if process.poll() is not None else f"a call failed: {error}"
            raise Dropped(why) from None
        finally:
            _end(process, group)


def running_server() -> psutil.Process | None:
    """Returns a llama-server process that is running on this machine, or None.

    Tuning would compete with such a server for memory and cores.
    """
    for process in psutil.process_iter(["cmdline"]):
        if is_server(process.info["cmdline"] or []):
            return process
    return None


def this_machine(command: ServerCommand) -> Machine:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Machine(min(cpus, psutil.cpu_count(logical=False) or cpus), cpus, command.has_gpu())


async def _is_ready(llama: Llama) -> bool:
    try:
        await llama.get("/health")
    except ServerError:
        return False
    return True


def _end(process: "subprocess.Popen[bytes]", group: system.ProcessGroup) -> None:
    """Kills a started server command with all its child processes, and waits for them to exit.

    If the command is a script, the real server is one of the children, and the next server needs its memory.
    """
    children: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
    group.kill()
    process.wait()
    psutil.wait_procs(children, _EXIT_S)


def _cause(log: IO[bytes]) -> str:
    """Returns the line of a failed server's log that best says why it failed: the first error, or else the last line.

    The lines after the first error only say that the server gave up.
    """
    log.seek(0)
    lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    causes = (line for line in lines if " E " in line[:20] or "error" in line.lower() or "ASSERT" in line)
    return next(causes, lines[-1] if lines else "it printed nothing")[:300]
