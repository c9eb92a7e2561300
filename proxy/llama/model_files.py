"""Finds the files that a server has loaded, and tells when they last changed. All calls block."""

import contextlib
import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil
from yarl import URL

from policies.flags.settings import ServerSettings
from proxy import system
from proxy.llama.server_command import Invocation, is_server

_LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1", "0.0.0.0")
_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd)[-.\w]*?\.(so[.\d]*|dylib|dll)")
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True, slots=True)
class ModelFile:
    """A file as it was at one moment."""

    path: Path
    size_bytes: int
    stamp: str  # changes with every write or replacement, since no program can set a file's change time

    @classmethod
    def at(cls, path: Path) -> "ModelFile":
        """Returns a record of a file's present size and of a stamp, made of its inode and times, that shows any change.

        Raises OSError if the file does not exist.
        """
        stat = path.stat()
        return cls(path, stat.st_size, f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {system.changed_ns(path)}")

    def is_unchanged(self) -> bool:
        try:
            return self == ModelFile.at(self.path)
        except OSError:
            return False

    def is_older_than(self, moment: float) -> bool:
        """Tells whether the file, and the links and folders that lead to it, last changed before `moment`.

        The answer is only as good as the change times of the file system.
        """
        return max(system.changed_ns(self.path), *_redirections_ns(self.path), 0) / 1e9 < moment


@dataclass(frozen=True, slots=True)
class LocalServer:
    invocation: Invocation
    started_at: float  # by the wall clock
    build: Sequence[Path] = ()  # its program and llama.cpp's libraries, since packaged builds report no version


def local_server(url: str, model: str | None, *, is_own: bool) -> LocalServer | None:
    """Returns the command, start time and program files of the local server process that listens at a URL.

    With `model`, it describes the child process that a llama-server router runs for that model. Returns None if the
    proxy cannot see the process. A tunnel or a gateway may be what listens, so a process that the proxy has not started
    must be named like llama-server.
    """
    address = URL(url)
    if address.host not in _LOCAL_HOSTS:
        return None
    for process in psutil.Process().children(recursive=True) if is_own else psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if (is_own or is_server(process.cmdline())) and _listens(process, address.port):
                for each in [process] if model is None else process.children():
                    if model is None or model in _values(each.cmdline(), "--alias", "-a"):
                        invocation = Invocation(each.cmdline(), each.environ(), Path(each.cwd()))
                        return LocalServer(invocation, system.started_at(each), _build_files(Path(each.exe())))
    return None


def loaded_files(weights: str, adapters: Sequence[str], invocation: Invocation, *, has_projector: bool) -> list[Path]:
    """Lists the model files that a server's cached state depends on, such as weights, adapters and a draft model.

    Raises OSError if the model has a multimodal projector whose file cannot be found.
    """
    words, model = invocation.words, invocation.folder / weights
    vectors = _values(words, "--control-vector")
    vectors += [scaled.rpartition(":")[0] for scaled in _values(words, "--control-vector-scaled")]
    projector = _projector(model, words, invocation.environment) if has_projector else []
    draft = filter(None, [ServerSettings.read(words, invocation.environment).get("--spec-draft-model")])
    return [*_shards(model), *(invocation.folder / name for name in (*projector, *adapters, *vectors, *draft))]


def _build_files(program: Path) -> list[Path]:
    beside = (path for folder in (program.parent, program.parent.parent / "lib") for path in folder.glob("*"))
    return [program, *sorted({path.resolve() for path in beside if _LIBRARY.fullmatch(path.name) and path.is_file()})]


def _shards(first: Path) -> list[Path]:
    if (match := _SHARD.fullmatch(first.name)) is None:
        return [first]
    stem, count = match["stem"], match["count"]
    return [first.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)]


def _projector(model: Path, words: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    named = [*filter(None, [environment.get("LLAMA_ARG_MMPROJ")]), *_arguments(words, "--mmproj", "-mm")][-1:]
    if not named and ServerSettings.read(words, environment).is_set("--hf-repo"):
        # The server downloads it beside the weights, or beside their folder.
        beside = sorted(model.parent.glob("*mmproj*.gguf")) or sorted(model.parent.parent.glob("*mmproj*.gguf"))
        named = [str(path) for path in beside]
    if not named:
        raise FileNotFoundError("the projector's file is not known")
    return named


def _arguments(words: Sequence[str], *flags: str) -> list[str]:
    return [value for flag, value in pairwise(words) if flag.replace("_", "-") in flags]


def _values(words: Sequence[str], *flags: str) -> list[str]:
    """Returns all the values that a command line gives to these flags, with comma-separated lists split up."""
    return [value for row in csv.reader(_arguments(words, *flags)) for value in row if value]


def _listens(process: psutil.Process, port: int | None) -> bool:
    return any(each.status == psutil.CONN_LISTEN and each.laddr[1] == port for each in process.net_connections("tcp"))


def _redirections_ns(path: Path) -> Iterator[int]:
    """Yields the times, in nanoseconds, when each symlink in a path was made and each folder in it was moved there.

    Either can put an old file under the path. Moving a folder sets only its change time, while a new entry in the
    folder sets its modification time too.
    """
    for part in (path, *path.absolute().parents):
        stat = part.lstat()
        if part.is_symlink():
            yield stat.st_ctime_ns
            yield from _redirections_ns(part.parent / part.readlink())
        elif stat.st_ctime_ns > stat.st_mtime_ns:
            yield stat.st_ctime_ns
