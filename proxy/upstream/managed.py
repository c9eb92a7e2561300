"""A llama-server that the proxy starts, restarts and stops."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from policies.flags.recommended import Flags, as_words
from proxy import system
from proxy.llama.client import Llama, Malformed, Refused, ServerError
from proxy.llama.secret_path import VARIABLE, SecretPath
from proxy.llama.server_command import PrivateAddress, ServerCommand
from proxy.llama.wrappers import find_server, is_wrapper
from proxy.telemetry.logs import log
from proxy.upstream.server_output import ServerOutput

_STOP_S = 5.0
_RESTART_DELAY_S = 1.0
_LOOK_S = 0.05
_LONGEST_LINE_BYTES = 2**20
_IS_OPEN = "the private port is open"


class ServerFailed(Exception):
    """The server ended before it had ever been ready."""


class ManagedServer:
    def __init__(self, command: ServerCommand, slot_dir: Path | None) -> None:
        """Prepares to run the user's llama-server command on a private port, and chooses the flags to add to it.

        Nothing is started yet. `slot_dir` is the folder for saved slots, and must exist. With None the server gets none
        of the proxy's cache flags.
        """
        self.command, self._slot_dir, self._address = command, slot_dir, PrivateAddress()
        self._prefix = command.settings.get("--api-prefix") or ""
        self.url = f"http://127.0.0.1:{self._address.port}{self._prefix}"
        self._process: asyncio.subprocess.Process | None = None
        self._group: system.ProcessGroup | None = None
        self._logging: asyncio.Task[None] | None = None
        self._slot_dir_name = command.spelling_of(slot_dir) if slot_dir else None
        self._added = self._flags_to_add()
        self.secret, self.output = self._new_secret(), ServerOutput(command.words)
        self.is_settled = asyncio.Event()  # set once the server's flags are final and its model is loaded

    async def run(self, llama: Llama, on_death: Callable[[str], None]) -> None:
        """Starts llama-server, and restarts it whenever it ends, until cancelled.

        `on_death` is called with the reason as soon as the process has ended, before any clean-up. Raises ServerFailed
        if the server cannot be started, or ends before it has ever been ready.
        """
        try:
            while True:
                process = await self._start()
                if await self._needs_other_flags(process, llama):
                    await self._stop()
                    continue
                status = await _exit_of(process)
                on_death(f"it ended with status {status}")
                await self._stop()
                if not self.is_settled.is_set():
                    self.output.show_held()
                    raise ServerFailed(
                        f"{self.command.words[0]} ended with status {status} before it was ready{self._hint(status)}"
                    )
                log.warning("server ended; restarting it", status=status)
                await asyncio.sleep(_RESTART_DELAY_S)
        finally:
            await self._stop()

    def restart(self) -> None:
        if self._group is not None:
            self._group.kill()

    def _hint(self, status: int) -> str:
        is_script = not status and is_wrapper(self.command.words)
        return ". A script must keep the server in the foreground" if is_script else ""

    def _flags_to_add(self, model_path: str | None = None) -> Flags:
        flags = self.command.flags_to_add(self._slot_dir_name, model_path) if self._slot_dir else {}
        return flags | self.command.flags_against_tls

    def _new_secret(self) -> SecretPath:
        """Returns a random URL prefix that hides the server's `/slots/ID` routes from everyone but the proxy.

        It hides all routes if the user's command opens no TCP port. The prefix is empty where none is needed, or where
        the server could not work under one.
        """
        command = self.command
        has_folder = "--slot-save-path" in self._added or command.settings.is_set("--slot-save-path")
        is_wanted = (self._slot_dir is not None and has_folder) or command.is_only_on_sockets
        if not is_wanted or command.settings.serves_predictions or "--api-prefix" not in command.offered_flags:
            return SecretPath()
        if command.serves_folder:
            log.warning(_IS_OPEN, why="under a secret --api-prefix the server would not find the files of --path")
            return SecretPath()
        return SecretPath.new(hides_all=command.is_only_on_sockets)

    async def _start(self) -> asyncio.subprocess.Process:
        added = [*as_words(self._added), *self._address.words]
        log.info("starting server", added_flags=" ".join(added), ubatch=self.command.settings.ubatch)
        if not self.command.offered_flags:
            log.warning("no cache flags are added", why="the command does not list its flags when given --help")
        program, *words = self.command.without_address(keeps_prefix=not self.secret.text)
        hidden = {VARIABLE: self.secret.text + self._prefix} if self.secret.text else {}
        try:
            self._process = await asyncio.create_subprocess_exec(
                program,
                *words,
                *added,
                stdin=asyncio.subprocess.DEVNULL,
                env=self._address.environment() | hidden,
                limit=_LONGEST_LINE_BYTES,
                **system.OWN_GROUP,
                **self.output.pipes,
            )
        except OSError as error:
            raise ServerFailed(f"cannot run {self.command.words[0]}: {error.strerror}") from None
        self._group = system.ProcessGroup(self._process.pid)
        self._logging = asyncio.create_task(self.output.follow(self._process))
        return self._process

    async def _needs_other_flags(self, process: asyncio.subprocess.Process, llama: Llama) -> bool:
        """Waits until the server is ready, and tells whether it must be started again with other flags.

        `-hf` picks its own file, so the kind of model may show only once the server is ready.
        """
        props = None
        while props is None and process.returncode is None and self._group is not None:
            self._group.note_members()
            try:
                props = await llama.get("/props")
            except Refused as refusal:
                props = None if refusal.status == 503 else {}
            except ServerError:
                find_server(process.pid, self._address.port)
            await asyncio.sleep(_LOOK_S if props is None else 0)
        if props is None or self.is_settled.is_set():
            return False
        if self.secret.text and await self._needs_plain_prefix(llama):
            return True
        if "--slot-save-path" in self._added and await _has_foreign_slots(llama):
            why = "it can only be relayed, and a fork may open that folder to clients; --without all spares this start"
            log.warning("starting the server again without --slot-save-path", why=why)
            self._slot_dir = None
        if self._added != (flags := self._flags_to_add(props.get("model_path"))):
            self._added = flags
            return True
        self.is_settled.set()
        return False

    async def _needs_plain_prefix(self, llama: Llama) -> bool:
        """Tests whether the server uses the secret URL prefix that it was given, and drops the prefix if it does not.

        Returns True if the server must be started again, which is only when its ordinary routes are then missing too.
        """
        if await _is_missing(llama.get("/props")) or await _is_missing(llama.post("/slots/0?action=none", {})):
            log.warning(_IS_OPEN, why=f"the server does not follow {VARIABLE}; a script must leave that to the proxy")
            self.secret.text = ""
            return await _is_missing(llama.get("/props"))
        return False

    async def _stop(self) -> None:
        """Stops the server and all processes that it has started, by force after `_STOP_S`."""
        if self._process is None or self._group is None or self._logging is None:
            return
        try:
            self._group.ask_to_end()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STOP_S):
                    await _exit_of(self._process)
                    await asyncio.shield(self._logging)  # the output ends when the last process has ended
        finally:
            self._group.kill()
        await _exit_of(self._process)


async def _is_missing(call: Awaitable[object]) -> bool:
    try:
        await call
    except ServerError as error:
        return isinstance(error, Refused) and error.status == 404
    return False


async def _has_foreign_slots(llama: Llama) -> bool:
    try:
        await llama.slots()
    except ServerError as error:
        return isinstance(error, Malformed)
    return False


async def _exit_of(process: asyncio.subprocess.Process) -> int:
    """Waits for a process to end, and returns its status.

    A plain `wait` may also wait for the process's output to close, and a child of the process can hold that open.
    """
    while process.returncode is None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _RESTART_DELAY_S)
    return process.returncode
