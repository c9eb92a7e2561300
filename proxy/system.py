"""All that differs between Linux, macOS and Windows."""

import asyncio
import contextlib
import ctypes
import os
import plistlib
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import psutil

_WANTED_FILES = 10240  # each stream takes two sockets, and macOS allows 256 by default
_NPM_SHIM = re.compile(r'"%~?dp0%?\\([^"]+)"\s+%\*')
# On Windows llama-server checks a folder's name in the ANSI code page, and then opens its files in UTF-8.
SERVER_NEEDS_ASCII_FOLDERS = sys.platform == "win32"

if sys.platform == "win32":
    import msvcrt

    # Ctrl-C must reach only the proxy, which still has slots to save.
    OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    SYNC_MODE = "r+b"  # only a file that is open for writing can be flushed
    _kernel = ctypes.WinDLL("kernel32")
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = ctypes.c_void_p

    def run(main: Coroutine[Any, Any, None]) -> None:
        asyncio.run(main)

    def on_stop_signals(handler: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(handler))

    def raise_open_file_limit() -> int:
        return _WANTED_FILES

    def user_id() -> int:
        """Returns the user id that `stat` reports for this user's files, which on Windows is 0 for everyone."""
        return 0

    def user_cache() -> Path:
        return Path(os.environ["LOCALAPPDATA"])

    def changed_ns(path: Path) -> int:
        """Returns when a file's content or metadata last changed, in nanoseconds since 1970.

        It asks the kernel, since on Windows `st_ctime` is only when the file was made.
        """
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, in steps of 100 ns since 1601
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            if not _kernel.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times)):
                raise OSError(f"cannot read the change time of {path}")
        return int(times[3]) * 100 - 11_644_473_600 * 10**9

    def short_path(path: Path) -> Path:
        """Returns Windows' short (8.3) form of an existing path, or the path itself if its volume keeps none."""
        short = ctypes.create_unicode_buffer(32768)
        return Path(short.value) if _kernel.GetShortPathNameW(str(path), short, len(short)) else path

    def config_folders() -> list[Path]:
        return [Path(os.environ[name]) for name in ("PROGRAMDATA", "APPDATA") if name in os.environ]

    def hand_over(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
        """Runs a program on this console, and exits with its code. Windows cannot replace a process.

        The console sends Ctrl-C to both processes, so this process ignores it.
        """
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        sys.exit(subprocess.call(command, env=env))

    class ProcessGroup:
        """A process and all that it starts, kept in a job object. They end when the job's last handle is closed."""

        def __init__(self, pid: int) -> None:
            self._pid, self._job = pid, ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            limits[4] = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            _kernel.SetInformationJobObject(self._job, 9, limits, ctypes.sizeof(limits))
            process = ctypes.c_void_p(_kernel.OpenProcess(0x0101, False, pid))  # to set quotas, and to terminate
            _kernel.AssignProcessToJobObject(self._job, process)
            _kernel.CloseHandle(process)

        def note_members(self) -> None:
            """Does nothing, since Windows tracks a server's child processes by itself, in a job object.

            The version for other systems records the children here, so that they can be stopped with the server.
            """

        def ask_to_end(self) -> None:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.CTRL_BREAK_EVENT)

        def kill(self) -> None:
            _kernel.TerminateJobObject(self._job, 1)

else:
    import resource

    import uvloop

    OWN_GROUP: dict[str, Any] = {"start_new_session": True}
    SYNC_MODE = "rb"

    def run(main: Coroutine[Any, Any, None]) -> None:
        uvloop.run(main)

    def on_stop_signals(handler: Callable[[], None]) -> None:
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)):
            asyncio.get_running_loop().add_signal_handler(number, handler)

    def raise_open_file_limit() -> int:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def user_id() -> int:
        return os.geteuid()

    def user_cache() -> Path:
        return Path.home() / ".cache"

    def changed_ns(path: Path) -> int:
        return path.stat().st_ctime_ns

    def short_path(path: Path) -> Path:
        return path

    def config_folders() -> list[Path]:
        with contextlib.suppress(RuntimeError):  # a user with no home folder, as systemd's dynamic ones can be
            return [Path("/etc"), Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")]
        return [Path("/etc")]

    def hand_over(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
        """Replaces this process with a program, which takes over the terminal and the signals."""
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], list(command), env)

    class ProcessGroup:
        """All the processes of one session, which can be signalled together.

        A watching shell reads the session's process groups from a pipe, and kills them when the proxy ends in any way.
        """

        def __init__(self, pid: int) -> None:
            self._session, self._groups, (watched, held) = pid, {pid}, os.pipe()
            self._pipe = os.fdopen(held, "w", buffering=1)
            watch = f'all=-{pid}; while read group <&3; do all="$all -$group"; done; kill -KILL $all'
            script = f"exec 3<&0; ({watch}) >/dev/null 2>&1 &"
            subprocess.run(["/bin/sh", "-c", script], stdin=watched, start_new_session=True, check=False)
            os.close(watched)

        def note_members(self) -> None:
            """Records new process groups in a started program's Unix session, so that they are stopped with it.

            Programs such as `timeout` start a group of their own.
            """
            for pid in () if self._pipe.closed else psutil.pids():
                with contextlib.suppress(OSError):
                    if pid and os.getsid(pid) == self._session and (group := os.getpgid(pid)) not in self._groups:
                        self._groups.add(group)
                        print(group, file=self._pipe)

        def ask_to_end(self) -> None:
            self._send(signal.SIGTERM)

        def kill(self) -> None:
            self._send(signal.SIGKILL)
            self._pipe.close()

        def _send(self, number: int) -> None:
            self.note_members()
            for group in () if self._pipe.closed else self._groups:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)


def find_program(name: str) -> list[str] | None:
    """Returns the command line, as a list, that starts the named program on the PATH, or None if there is none.

    On Windows npm installs a batch file, whose arguments cmd.exe would parse again. So the command names the program
    that the batch file would start.
    """
    if (found := shutil.which(name)) is None:
        return None
    path = Path(found)
    started = path.suffix.lower() == ".cmd" and _NPM_SHIM.search(path.read_text(errors="replace"))
    if not started:
        return [found]
    target = path.parent.joinpath(*started[1].split("\\"))
    if target.suffix.lower() == ".exe":
        return [str(target)]
    return [shutil.which("node", path=path.parent) or shutil.which("node") or "node", str(target)]


def qwen_folder() -> Path:
    """Returns where Qwen Code looks for the settings of the whole machine."""
    folders = {"win32": r"C:\ProgramData\qwen-code", "darwin": "/Library/Application Support/QwenCode"}
    return Path(folders.get(sys.platform, "/etc/qwen-code"))


def exclude_from_backups(path: Path) -> None:
    """Keeps a file or a folder out of Time Machine, if its file system allows that. Outside macOS it does nothing.

    It sets the attribute that `tmutil addexclusion` sets, since running `tmutil` would start a process for each file.
    """
    if sys.platform == "darwin":
        name = b"com.apple.metadata:com_apple_backup_excludeItem"
        value = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)
        ctypes.CDLL(None).setxattr(os.fsencode(path), name, value, ctypes.c_size_t(len(value)), 0, 0)


def started_at(process: psutil.Process) -> float:
    """Returns a process's start time as a Unix timestamp, rounded up so that it is never before the true start.

    On Linux psutil counts whole clock ticks, from a boot time that is cut to whole seconds.
    """
    moment = process.create_time()
    if sys.platform == "linux":
        moment += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
        moment += 1 / os.sysconf("SC_CLK_TCK")
    return moment
