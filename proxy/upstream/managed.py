"""A llama-server that the proxy starts, restarts and stops."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

from policies.flags.recommended import as_words
from proxy.addresses import free_port
from proxy.llama.client import Llama, Refused, ServerError
from proxy.llama.server_command import ServerCommand
from proxy.telemetry.logs import log

_STOP_S = 5.0
_RESTART_DELAY_S = 1.0
_PR_SET_PDEATHSIG = 1


class ServerFailed(Exception):
    """The server ended before it had ever been ready."""


class ManagedServer:
    def __init__(self, command: ServerCommand, slot_dir: Path) -> None:
        self.command = command
        self._slot_dir = str(slot_dir)
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}{command.settings.get('--api-prefix') or ''}"
        self._process: asyncio.subprocess.Process | None = None
        self._added = command.flags_to_add(self._slot_dir)
        self.is_settled = asyncio.Event()  # its flags are final, and it has loaded its model

    async def run(self, llama: Llama) -> None:
        """Until cancelled."""
        try:
            while True:
                process = await self._start()
                if not self.is_settled.is_set() and await self._needs_other_flags(process, llama):
                    await self._stop()
                    continue
                status = await process.wait()
                if not self.is_settled.is_set():
                    raise ServerFailed(f"{self.command.words[0]} ended with status {status} before it was ready")
                log.warning("server ended; restarting it", status=status)
                await asyncio.sleep(_RESTART_DELAY_S)
        finally:
            await self._stop()

    def restart(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _start(self) -> asyncio.subprocess.Process:
        settings = self.command.settings
        added = [*as_words(self._added), "--host", "127.0.0.1", "--port", str(self._port)]
        log.info("starting server", added_flags=" ".join(added), ubatch=settings.ubatch)
        if not self.command.offered_flags:
            log.warning("no cache flags are added", why="the command does not list its flags when given --help")
        if settings.get("--port") or settings.get("--host"):
            log.warning("the server's --host and --port are replaced", why="clients reach it through --listen")
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self.command.without_address(),
                *added,
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C must reach only the proxy, which still has slots to save
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
        except OSError as error:
            raise ServerFailed(f"cannot run {self.command.words[0]}: {error.strerror}") from None
        return self._process

    async def _needs_other_flags(self, process: asyncio.subprocess.Process, llama: Llama) -> bool:
        """`-hf` picks its own file, so the kind of model may show only once it is loaded."""
        props = None
        while props is None and process.returncode is None:
            try:
                props = await llama.get("/props")
            except Refused as refusal:
                props = None if refusal.status == 503 else {}
            except ServerError:
                pass
            await asyncio.sleep(0.05 if props is None else 0)
        if props is None:
            return False
        if self._added != (flags := self.command.flags_to_add(self._slot_dir, props.get("model_path"))):
            self._added = flags
            return True
        self.is_settled.set()
        return False

    async def _stop(self) -> None:
        process = self._process
        if process is None or process.returncode is not None:
            return
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _STOP_S)
        except TimeoutError:
            self.restart()
            await process.wait()


_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def _die_with_parent() -> None:
    """A killed proxy must not leave a server that holds the GPU."""
    assert _libc is not None
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
