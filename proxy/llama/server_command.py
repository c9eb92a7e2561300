"""A user's llama-server command: what it sets, what its build offers, and so what to add to it."""

import contextlib
import csv
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from typing import Any

from policies.flags.recommended import Flags, as_words, recommended_flags
from policies.flags.settings import PREDICTION_PORT, ServerSettings, without_options
from proxy import system
from proxy.addresses import SERVER_PORTS, free_port
from proxy.llama.gguf_header import sliding_window

_HELP_TIMEOUT_S = 60  # a GPU build first looks for its devices
# The variables that tell where `-hf` keeps its files, each with the path below it. The first that is set counts.
_HUB_CACHES = (
    *((name, "") for name in ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")),
    ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"),
    *((name, ".cache/huggingface/hub") for name in ("USERPROFILE", "HOME")),
)
_SERVING = ("serve", "server")  # the subcommands of `llama` that are llama-server
_PATH_IN_CONFIG = re.compile(r"^(path|LLAMA_ARG_STATIC_PATH)[ \t]*=", re.MULTILINE)


@dataclass(frozen=True)
class Invocation:
    """How the server itself is started, which a wrapper script may hide."""

    words: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    folder: Path = field(default_factory=Path)


@dataclass(frozen=True, slots=True)
class PrivateAddress:
    """A free port on loopback, and all that it takes to make a server listen there."""

    port: int = field(default_factory=free_port)

    @property
    def words(self) -> list[str]:
        """Returns the `--host` and `--port` flags that make a server listen on this loopback port.

        They must end the command, since the last of a repeated flag wins.
        """
        return ["--host", "127.0.0.1", "--port", str(self.port)]

    def environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        """Returns a copy of the environment `base` with `AIP_HTTP_PORT` set to the port that the server is to use.

        In llama-server's mode for Vertex AI, that variable overrides `--port`. It is set even outside that mode, since
        a script may turn the mode on.
        """
        return {**base, PREDICTION_PORT: str(self.port)}


def server_words(words: Sequence[str]) -> slice | None:
    """Returns the slice of a command's words that is `llama-server` or `llama serve`, or None if neither occurs."""
    for index, word in enumerate(words):
        if (name := Path(word).stem.lower()) == "llama-server":
            return slice(index, index + 1)
        if name == "llama" and any(following in _SERVING for following in words[index + 1 : index + 2]):
            return slice(index, index + 2)
    return None


def is_server(words: Sequence[str]) -> bool:
    """Tells whether a command begins with `llama-server` or `llama serve`."""
    return (found := server_words(words[:2])) is not None and found.start == 0


def spelled_for_server(folder: Path, working_folder: Path = Path()) -> str | None:
    """Returns a path to an existing folder in a form that a server running in `working_folder` accepts.

    That is the absolute path. Where the server takes only ASCII, it may be a short or relative path, or None if no form
    is ASCII.
    """
    if not system.SERVER_NEEDS_ASCII_FOLDERS:
        return str(folder.absolute())
    names = [str(folder.absolute()), str(system.short_path(folder.absolute()))]
    with contextlib.suppress(ValueError):  # no relative path leads to another drive
        names.append(os.path.relpath(folder, working_folder))
    return next((name for name in names if name.isascii()), None)


class ServerCommand:
    def __init__(self, words: Sequence[str], inner: Invocation | None = None) -> None:
        """Wraps the user's command that starts llama-server, so that its settings can be read and its flags edited.

        If `words` run a script, `inner` is how that script starts the server.
        """
        self.words, self._inner, self._is_script = list(words), inner or Invocation(words), inner is not None

    def edited(self, removed: Collection[str], added: Flags) -> "ServerCommand":
        """Returns a copy of the server's command without the options in `removed`, and with the flags in `added`.

        Options that a wrapper script itself passes to the server cannot be removed.
        """

        def edit(words: Sequence[str], *, is_own: bool) -> list[str]:
            start = found.stop if (found := server_words(words)) else 0
            kept = without_options(words[start:], {*removed, *added}) if is_own else words[start:]
            return [*words[:start], *kept, *as_words(added)]

        # Under a program such as `taskset`, the words after the server's name are its own flags too.
        is_own = not self._is_script or (server_words(self.words) is not None and not is_server(self.words))
        inner = replace(self._inner, words=edit(self._inner.words, is_own=is_own)) if self._is_script else None
        other = ServerCommand(edit(self.words, is_own=is_own), inner)
        other._usage = self._usage
        return other

    @property
    def folder(self) -> Path:
        """The server's working folder."""
        return self._inner.folder

    def has_gpu(self) -> bool:
        """Tells whether llama-server finds a GPU, meaning that `--list-devices` shows a device with memory of its own.

        A BLAS library is listed too, but with no memory.
        """
        return re.search(r"\([1-9]\d* MiB", self._printed_by("--list-devices")) is not None

    @cached_property
    def settings(self) -> ServerSettings:
        words, environment = self._inner.words, self._inner.environment
        configs = _configs()
        presets = ServerSettings.read(words, environment, configs).get("--models-preset")
        return ServerSettings.read(words, environment, configs, _text(self._inner.folder / presets) if presets else "")

    def path(self, flag: str) -> Path | None:
        return self._inner.folder / value if (value := self.settings.get(flag)) else None

    def values(self, flag: str) -> list[str]:
        return [value for value in next(csv.reader([self.settings.get(flag) or ""]), []) if value]

    @property
    def api_key(self) -> str | None:
        """Returns one of the API keys that the server takes, or None if it has none that can be sent in a header.

        Of the keys in a file the last is preferred, since the server keeps a BOM as part of the first.
        """
        lines = _text(path).splitlines() if (path := self.path("--api-key-file")) else []
        keys = self.values("--api-key") + [line for line in lines[::-1] if line and line[0] != "#"]
        # A header could not carry any other key.
        return next((key for key in keys if key == key.strip() and key.isprintable()), None)

    @property
    def default_port(self) -> int:
        return self.default_of("--port") or SERVER_PORTS[0]

    def default_of(self, flag: str) -> int | None:
        """Returns the number that the server's `--help` gives as a flag's default, or None if it gives none."""
        return int(found[1]) if (found := re.search(rf"{flag}(?![\w-]).*default: (\d+)", self._usage)) else None

    @property
    def offered_flags(self) -> set[str]:
        """Returns the set of long flags that the server's `--help` lists, which is empty if it prints no help."""
        return set(re.findall(r"--[a-z][\w-]+", self._usage))

    def spelling_of(self, folder: Path) -> str | None:
        return spelled_for_server(folder, self._inner.folder)

    def flags_to_add(self, slot_dir: str | None, model_path: str | None = None) -> Flags:
        """Returns the recommended cache flags to add to this command, given its model and what its build offers.

        `model_path` names the model of a command that leaves the choice of the file to the server, as `-hf` does.
        """
        model = self._inner.folder / model_path if model_path else self.path("--model") or self._downloaded_model()
        has_window = bool(model and sliding_window(model))
        return recommended_flags(self.settings, slot_dir, has_window=has_window, offered=self.offered_flags)

    @property
    def flags_against_tls(self) -> Flags:
        """Returns flags that set the command's TLS key and certificate files to "", so that the server uses plain HTTP.

        The loopback port on which the proxy reaches the server has no TLS.
        """
        return {flag: "" for flag in ("--ssl-key-file", "--ssl-cert-file") if self.settings.get(flag)}

    @property
    def is_only_on_sockets(self) -> bool:
        """Tells whether the server listens only on Unix sockets and has no API key.

        Nothing but the sockets' permissions then keeps others from using it.
        """
        has_keys = self.settings.get("--api-key") or self.settings.get("--api-key-file")
        hosts = self.values("--host")
        return bool(hosts) and not has_keys and all(host.strip().endswith(".sock") for host in hosts)

    @property
    def serves_folder(self) -> bool:
        """Tells whether `--path` replaces the server's web page with the files of a folder."""
        is_in_config = any(_PATH_IN_CONFIG.search(config) for config in _configs())
        return "--path" in self._inner.words or "LLAMA_ARG_STATIC_PATH" in self._inner.environment or is_in_config

    def without_address(self, *, keeps_prefix: bool = True) -> list[str]:
        flags = ("--host", "--port") if keeps_prefix else ("--host", "--port", "--api-prefix")
        address = {i + offset for i, word in enumerate(self.words) if word in flags for offset in (0, 1)}
        return [word for i, word in enumerate(self.words) if i not in address]

    def _downloaded_model(self) -> Path | None:
        """Returns an already downloaded sliding-window model file of the command's Hugging Face repository, or None.

        The server then need not be started twice to show that its model has a sliding window.
        """
        if not (repo := self.settings.get("--hf-repo")):
            return None
        variables = self._inner.environment
        cache = next((Path(variables[name], below) for name, below in _HUB_CACHES if variables.get(name)), Path())
        files = (cache / f"models--{repo.partition(':')[0].replace('/', '--')}" / "snapshots").rglob("*.gguf")
        return next((file for file in sorted(files) if sliding_window(file)), None)

    @cached_property
    def _usage(self) -> str:
        return self._printed_by("--help")

    def _printed_by(self, flag: str) -> str:
        """Runs the server with one flag, and returns what it prints, or "" if it cannot run or takes too long.

        The user's flags are left out, so that a mistake in them does not hide the text.
        """
        inner = self._inner
        end = found.stop if (found := server_words(inner.words)) else None
        command = [*inner.words[:end], flag]
        options: dict[str, Any] = {"cwd": inner.folder, "env": inner.environment, **system.OWN_GROUP}
        with (
            contextlib.suppress(OSError, TimeoutExpired),
            Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, **options) as process,
        ):
            group = system.ProcessGroup(process.pid)
            try:
                return str(process.communicate(timeout=_HELP_TIMEOUT_S)[0].decode(errors="replace"))
            finally:
                group.kill()
        return ""


def _configs() -> list[str]:
    return [_text(folder / "llama.cpp" / "config.ini") for folder in system.config_folders()]


def _text(path: Path) -> str:
    """Returns a file's text, or "" if it cannot be read. The server itself reports such a file if it needs it."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
