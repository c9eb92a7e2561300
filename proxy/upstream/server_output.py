"""What becomes of the lines that a server prints, if the proxy has started it."""

import asyncio
import contextlib
import re
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from proxy.telemetry.logs import log

_WARNING = re.compile(r"[\d.]+ [WE] ")
_VERBOSE_FLAGS = {"-v", "--verbose", "--log-verbose", "-lv", "--verbosity", "--log-verbosity"}
_HELD_LINES = 200
_LAG_S = 0.1  # the server writes its log from another thread


class ServerOutput:
    """Passes the server's output on: as log events, or as plain lines if standard error is a terminal.

    During a start a terminal gets only the warnings. A start prints some fifty lines for the proxy's test of the model,
    and names a port that no client may use.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._is_holding = _VERBOSE_FLAGS.isdisjoint(words)
        self._held = deque[str](maxlen=_HELD_LINES)

    @property
    def pipes(self) -> dict[str, Any]:
        """The subprocess arguments that send the server's output to the proxy through a pipe.

        On a terminal only stderr is piped, so that the server can show a download's progress on stdout.
        """
        pipe = asyncio.subprocess.PIPE
        return {"stderr": pipe} if self._is_terminal else {"stdout": pipe, "stderr": asyncio.subprocess.STDOUT}

    async def follow(self, process: asyncio.subprocess.Process) -> None:
        stream = process.stdout or process.stderr
        while stream is not None and not stream.at_eof():
            with contextlib.suppress(ValueError):  # an endless line
                if text := (await stream.readline()).decode(errors="replace").rstrip():
                    self._take(text)

    async def show_all(self) -> None:
        """Shows every line of the server's output from now on, and drops the lines held back during its start."""
        await asyncio.sleep(_LAG_S)
        self._is_holding = False
        self._held.clear()

    def show_held(self) -> None:
        """Prints the lines of the server's output that were held back during its start, once that start has failed."""
        while self._held:
            _write(self._held.popleft())

    def _take(self, text: str) -> None:
        if not self._is_terminal:
            log.info("server output", msg=text)
        elif self._is_holding and not _WARNING.match(text):
            self._held.append(text)
        else:
            _write(text)


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # after a SIGHUP the terminal is gone
        print(text, file=sys.stderr)
