"""A user's llama-server command: what it sets, what its build offers, and so what to add to it."""

import contextlib
import os
import re
import signal
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired

from policies.flags.recommended import Flags, recommended_flags
from policies.flags.settings import ServerSettings
from proxy.llama.gguf_header import sliding_window

_HELP_TIMEOUT_S = 60  # a GPU build first looks for its devices


class ServerCommand:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)

    @cached_property
    def settings(self) -> ServerSettings:
        own_config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        configs = [_text(folder / "llama.cpp" / "config.ini") for folder in (Path("/etc"), own_config)]
        presets = ServerSettings.read(self.words, os.environ, configs).get("--models-preset")
        return ServerSettings.read(self.words, os.environ, configs, _text(Path(presets)) if presets else "")

    @cached_property
    def offered_flags(self) -> set[str]:
        """From the command's own `--help`. Empty if it gives none."""
        # Without the user's flags where possible, so that a mistake in one of them does not hide the list.
        end = next((i + 1 for i, word in enumerate(self.words) if Path(word).name == "llama-server"), None)
        command = [*self.words[:end], "--help"]
        with (
            contextlib.suppress(OSError),
            Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True) as process,
        ):
            try:
                usage = process.communicate(timeout=_HELP_TIMEOUT_S)[0].decode(errors="replace")
                return set(re.findall(r"--[a-z][\w-]+", usage))
            except TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        return set()

    def flags_to_add(self, slot_dir: str, model_path: str | None = None) -> Flags:
        """`model_path` is for a command that leaves the choice of the file to the server, as `-hf` does."""
        model = model_path or self.settings.get("--model")
        has_window = bool(model and sliding_window(Path(model)))
        return recommended_flags(self.settings, slot_dir, has_window=has_window, offered=self.offered_flags)

    def without_address(self) -> list[str]:
        address = {i + offset for i, word in enumerate(self.words) if word in ("--host", "--port") for offset in (0, 1)}
        return [word for i, word in enumerate(self.words) if i not in address]


def _text(path: Path) -> str:
    """The server itself reports a file that it needs and cannot read."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
