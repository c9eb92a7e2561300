"""How much of their disk snapshots may take, so that it is never filled. All calls block."""

import contextlib
import math
import shutil
import time
from pathlib import Path

from proxy.storage import files

_FREE_SHARE, _MOST_FREE_BYTES = 10, 4 * 2**30  # a tenth of the disk stays free, but no more than 4 GiB
_FREED_WITHIN_S = 40.0  # Btrfs, ZFS and APFS show a deleted file's space only after a while
_INDEX_BYTES = 2**20  # enough to open the index


class Room:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._last_bytes = math.inf
        self._deletions: list[tuple[float, int]] = []  # times and sizes

    def measure(self, held_bytes: int) -> float:
        """Returns the bytes of disk that all snapshots together may take, given that they now take `held_bytes`.

        Saves and deletions leave that number as it is, so it is still right when it is acted on later.
        """
        free_bytes, kept_bytes = self._space()
        measured = free_bytes + held_bytes - kept_bytes
        self._deletions = [each for each in self._deletions if each[0] > time.monotonic() - _FREED_WITHIN_S]
        # Recent deletions count as freed. Otherwise each deletion whose space does not show yet would cause the next.
        hoped = measured + sum(size_bytes for _, size_bytes in self._deletions)
        self._last_bytes = max(0, measured, min(self._last_bytes, hoped))
        return self._last_bytes

    def note_deletion(self, size_bytes: int) -> None:
        self._deletions.append((time.monotonic(), size_bytes))

    def fits(self, size_bytes: int, *, at_a_pinch: bool = False) -> bool:
        """Tells whether `size_bytes` can be written to the snapshots' disk while a reserve of space stays free.

        With `at_a_pinch`, the write may use half of that reserve.
        """
        free_bytes, kept_bytes = self._space()
        return free_bytes - size_bytes >= (kept_bytes / 2 if at_a_pinch else kept_bytes)

    def free_for_index(self) -> None:
        """Deletes the oldest snapshots until the disk has enough free space to open the database that lists them."""
        if self._folder is not None and self._space()[0] < _INDEX_BYTES:
            own = [path for path in self._folder.iterdir() if files.OWN_FILE.fullmatch(path.name)]
            own.sort(key=lambda path: -path.lstat().st_mtime_ns)
            while own and self._space()[0] < _INDEX_BYTES:
                files.delete_snapshot(self._folder, own.pop().name)

    def _space(self) -> tuple[float, int]:
        """Returns the free bytes on the snapshots' disk, and how many must stay free.

        A disk that does not report its size counts as endless.
        """
        with contextlib.suppress(OSError):
            if self._folder is not None and (usage := shutil.disk_usage(self._folder)).total:
                return usage.free, min(usage.total // _FREE_SHARE, _MOST_FREE_BYTES)
        return math.inf, 0
