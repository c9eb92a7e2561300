"""Which of the proxies that share a folder are still alive. Each holds a lock, which ends with its process."""

import uuid
from pathlib import Path

from filelock import FileLock, Timeout

from policies.records import NAME_PREFIX


class Run:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self._lock: FileLock | None = None

    def enter(self, folder: Path) -> None:
        while self._lock is None or not Path(self._lock.lock_file).exists():  # another proxy may have just deleted it
            self._lock = _lock_of(folder, self.id)
            self._lock.acquire()

    def leave(self) -> None:
        if self._lock is not None:
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)


def living_runs(folder: Path) -> set[str]:
    """Returns the run ids of the living proxy processes that use this folder, judging by their lock files.

    It also deletes the lock files that killed proxies have left.
    """
    alive = set()
    for path in folder.glob(f"{NAME_PREFIX}*.lock"):
        run = path.stem.removeprefix(NAME_PREFIX)
        try:
            with _lock_of(folder, run).acquire(blocking=False):
                pass
            path.unlink(missing_ok=True)
        except (Timeout, PermissionError):
            alive.add(run)
    return alive


def _lock_of(folder: Path, run: str) -> FileLock:
    return FileLock(folder / f"{NAME_PREFIX}{run}.lock", mode=0o600, thread_local=False)
