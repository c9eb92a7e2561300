"""Snapshot files on the disk. The engine decides their names, and which to keep."""

import asyncio
import contextlib
import math
import os
import sqlite3
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from policies.calls import Transferred
from policies.events import RoomChanged, StoreChanged, StoreOpened
from policies.records import Snapshot, StoredModel
from proxy import system
from proxy.storage import backups, files
from proxy.storage.index import FILE_NAME, Damaged, Index, KnownFile, NewerFormat
from proxy.storage.room import Room
from proxy.storage.runs import Run, living_runs
from proxy.telemetry.logs import log, warn_once

_WATCH_S = 1.0
_BOOT_DRIFT_S = 10  # the system works out its start from the clock, which is adjusted
_ROOM_STEP_BYTES = 2**20  # the engine is not told of a smaller change
_LAYOUT_BYTES = 2**16  # more than the caches of an empty slot take in a file
_Stamp = tuple[int, int]  # a file's size and modification time


class Store:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.is_persistent = False
        self._disk = ThreadPoolExecutor(1, "store")  # one thread keeps the writes in order
        self._syncing = ThreadPoolExecutor(1, "sync")  # a sync takes seconds, and the next save must not wait for it
        self._stamps: dict[str, _Stamp] = {}  # of the files that are kept
        self._saved: dict[str, _Stamp] = {}  # of the files that are whole, until they are kept or deleted
        self._run = Run()
        self._uses: dict[str, tuple[float, bool]] = {}  # `Index.uses` at the last look
        self._version = 0
        self._is_out_of_backups = False  # the whole folder is excluded from backups
        self._room, self._told_room_bytes = Room(folder), math.inf
        self._sizes: dict[str, int] = {}  # of the finished snapshots with their extra files, until they are gone
        self._expected: dict[str, int] = {}  # the sizes of the saves that are under way
        self._writers: set[int] = set()  # the users that the servers have written their scratch files as

    async def open(self) -> StoreOpened:
        return await asyncio.wrap_future(self._disk.submit(self._load))

    async def watch(self, tell: Callable[[StoreChanged | RoomChanged], None]) -> None:
        """Polls the snapshot folder until cancelled, and reports changes made by other processes to `tell`.

        These are snapshots that were added, used or deleted, and changes in the disk space left for snapshots.
        """
        while True:
            await asyncio.sleep(_WATCH_S)
            with contextlib.suppress(OSError, sqlite3.Error):
                if self.is_persistent and (change := await asyncio.wrap_future(self._disk.submit(self._look))):
                    tell(change)
            with contextlib.suppress(OSError, sqlite3.Error):
                if self.folder is not None and (room := await asyncio.wrap_future(self._disk.submit(self._new_room))):
                    tell(room)

    async def close(self) -> None:
        for name in () if self.is_persistent else list(self._stamps):
            self.delete(name)
        await asyncio.to_thread(self._syncing.shutdown)
        for work in (self._run.leave, self._clear_up):
            self._later(work)
        await asyncio.wrap_future(self._later(self._index.close))

    async def begin(self, name: str) -> None:
        """Records in the snapshot database that a save is starting; call it before the server writes the file."""
        await asyncio.wrap_future(self._later(partial(self._begin, name)))

    async def wait_for_room(self, name: str, size_bytes: int) -> bool:
        """Tells whether a new snapshot of this size fits on the disk.

        If it does not fit at once, pending deletions are awaited, and it may then use half of the space kept free.
        """
        self._expected[name] = size_bytes
        if await asyncio.to_thread(self._room.fits, sum(self._expected.values())):
            return True
        for queue in (self._syncing, self._disk):  # a deletion passes through both
            await asyncio.wrap_future(queue.submit(lambda: None))
        return await asyncio.to_thread(self._room.fits, size_bytes, at_a_pinch=True)

    async def inspect(self, name: str, saved: Transferred) -> Transferred:
        """Checks that a just saved snapshot is in the folder with the reported size, and returns the save's result.

        If it is, the result gets `is_seen` and the size of any extra files beside the snapshot. This must be called
        before `keep`.
        """
        self._expected.pop(name, None)
        stamp = await asyncio.to_thread(self._stamp, name)
        if self.folder is None or stamp is None or stamp[0] != saved.size_bytes:
            return saved
        extras = await asyncio.to_thread(files.extra_bytes, self.folder, name)
        self._saved[name] = stamp
        return replace(saved, is_seen=True, extra_bytes=extras[name])

    async def is_intact(self, name: str) -> bool:
        """Tells whether a snapshot file still has the size and modification time with which it was saved.

        A file in a folder that the proxy cannot see counts as intact.
        """
        return (stamp := self._stamps.get(name)) is None or await asyncio.to_thread(self._stamp, name) == stamp

    def keep(self, snapshot: Snapshot) -> None:
        if (stamp := self._saved.pop(snapshot.name, None)) is None:
            self._later(partial(self._write, snapshot, None))
        else:
            self._stamps[snapshot.name] = stamp
            self._later(partial(self._write, snapshot, stamp[1]))
            self._syncing.submit(_attempt, partial(self._sync, snapshot.name))

    def keep_model(self, model: StoredModel) -> None:
        self._later(partial(self._index.keep_model, model))

    async def known_files(self, path: Path) -> list[KnownFile]:
        with contextlib.suppress(sqlite3.Error):
            return await asyncio.wrap_future(self._disk.submit(self._index.known_files, str(path)))
        return []

    def keep_file(self, file: KnownFile) -> None:
        self._later(partial(self._index.keep_file, file))

    def keep_write(self, at: float, size_bytes: int) -> None:
        self._later(partial(self._index.keep_write, at, size_bytes))

    def delete(self, name: str) -> None:
        self._expected.pop(name, None)
        self._saved.pop(name, None)
        self._after_syncs(partial(self._delete, name, self._stamps.pop(name, None)))

    async def take_scratch(self, name: str) -> bytes:
        """Deletes a slot's file that was saved only to be measured, and returns its first bytes (up to 64 KiB)."""
        self._saved.pop(name, None)
        return await asyncio.wrap_future(self._disk.submit(self._take_scratch, name))

    def _stamp(self, name: str) -> _Stamp | None:
        try:
            stat = (self.folder / name).stat() if self.folder is not None else None
        except OSError:
            return None
        return (stat.st_size, stat.st_mtime_ns) if stat else None

    def _later(self, work: Callable[[], None]) -> Future[None]:
        return self._disk.submit(_attempt, work)

    def _after_syncs(self, work: Callable[[], None]) -> None:
        """Schedules `work` to run on the disk thread after all snapshots saved so far have been flushed to the disk.

        That way a crash never loses an old snapshot before the snapshot that replaces it is safe.
        """
        self._syncing.submit(self._later, work)

    def _sync(self, name: str) -> None:
        assert self.folder is not None
        for path in (self.folder / name, *files.extra_files(self.folder, name)):
            if not self._is_out_of_backups:
                system.exclude_from_backups(path)
            with contextlib.suppress(PermissionError, FileNotFoundError):  # the server may run as another user
                with path.open(system.SYNC_MODE) as file:
                    os.fsync(file.fileno())
                path.chmod(0o600)
        self._later(partial(self._index.mark_synced, name))

    # The methods below run on the disk thread.

    def _begin(self, name: str) -> None:
        """Adds a new snapshot's row to the database, and creates its empty file with mode 600 for the server to fill.

        The file is created only if all servers are known to run as this user, since another user could not write to it.
        A file that is saved only to be measured is never created.
        """
        self._index.begin(name)
        if self.folder is not None and self._writers == {system.user_id()} and not name.endswith("scratch.bin"):
            with contextlib.suppress(OSError):
                (self.folder / name).touch(mode=0o600, exist_ok=False)

    def _write(self, snapshot: Snapshot, modified_ns: int | None) -> None:
        if modified_ns is not None:
            self._sizes[snapshot.name] = snapshot.disk_bytes
            self._index.finish(snapshot, modified_ns, psutil.boot_time())
        self._index.update(snapshot)
        self._uses[snapshot.name] = snapshot.used_at, snapshot.reference is not None

    def _take_scratch(self, name: str) -> bytes:
        assert self.folder is not None
        data = b""
        with contextlib.suppress(OSError), (self.folder / name).open("rb") as file:
            data = file.read(_LAYOUT_BYTES)
        with contextlib.suppress(OSError):
            self._writers.add((self.folder / name).stat().st_uid)
        _attempt(partial(self._delete, name, None))
        return data

    def _load(self) -> StoreOpened:
        _attempt(self._room.free_for_index)
        self._index = self._open_index()
        with contextlib.suppress(OSError):
            self._is_out_of_backups = self.folder is not None and backups.exclude_folder(self.folder)
        if self.folder is not None and self.is_persistent:
            _attempt(partial(files.delete_strays, self.folder))
        for name, boot in self._index.unsynced():
            if abs(boot - psutil.boot_time()) < _BOOT_DRIFT_S:
                self._syncing.submit(_attempt, partial(self._sync, name))
            else:  # the power may have failed before all of it was on the disk
                _attempt(partial(self._delete, name, None))
        found = self._look(always=True)
        assert found is not None
        self._new_room()
        has_folder, room_bytes = self.folder is not None, self._told_room_bytes
        return StoreOpened(found.snapshots, found.models, has_folder, self.is_persistent, found.writes, room_bytes)

    def _new_room(self) -> RoomChanged | None:
        """Measures how many bytes of disk snapshots may take, and returns an event with that number, or None.

        The event is returned only if the number has changed enough since the last event. A save that another proxy has
        under way lessens the number, since this proxy does not count that save otherwise.
        """
        own = [name for name, run in self._index.unfinished() if run == self._run.id and name not in self._sizes]
        room_bytes = self._room.measure(sum(self._sizes.values()) + sum(map(self._bytes_of, own)))
        told = self._told_room_bytes
        if room_bytes == told or (abs(room_bytes - told) < _ROOM_STEP_BYTES and room_bytes and told):
            return None
        self._told_room_bytes = room_bytes
        return RoomChanged(room_bytes)

    def _bytes_of(self, name: str) -> int:
        assert self.folder is not None
        return files.size_of(self.folder / name) + files.extra_bytes(self.folder, name)[name]

    def _look(self, *, always: bool = False) -> StoreChanged | None:
        _attempt(self._clear_up)
        if (version := self._index.version()) == self._version and not always:
            return None
        before, self._uses, self._version = self._uses, self._index.uses(), version
        stored, extras = [], files.extra_bytes(self.folder) if self.folder is not None else Counter[str]()
        for snapshot, modified_ns in self._index.finished(n for n, use in self._uses.items() if before.get(n) != use):
            stamp = self._stamps[snapshot.name] = snapshot.size_bytes, modified_ns
            if self._stamp(snapshot.name) == stamp:
                stored.append(replace(snapshot, extra_bytes=extras[snapshot.name]))
                self._sizes[snapshot.name] = stored[-1].disk_bytes
            else:
                self.delete(snapshot.name)
        removed = tuple(before.keys() - self._uses.keys())
        for name in removed:
            self._room.note_deletion(self._sizes.pop(name, 0))
        return StoreChanged(tuple(stored), removed, tuple(self._index.models()), self._index.others_writes())

    def _clear_up(self) -> None:
        """Deletes the unfinished snapshots of proxy processes that ended during a save.

        The database rows are read before the lock files that show who is alive, since a proxy has its lock before it
        has any row.
        """
        unfinished = self._index.unfinished()
        alive = living_runs(self.folder) if self.folder is not None and self.is_persistent else {self._run.id}
        for name in (name for name, run in unfinished if run not in alive):
            self._delete(name, None)

    def _open_index(self) -> Index:
        if self.folder is None:
            return Index(None, self._run.id)
        path = self.folder / FILE_NAME
        try:
            self._run.enter(self.folder)
            try:
                index = Index(path, self._run.id)
            except Damaged:
                log.warning("snapshot index damaged", kept_as=str(path.replace(path.with_suffix(".damaged"))))
                index = Index(path, self._run.id)
        except (OSError, sqlite3.Error, NewerFormat) as error:
            log.warning("snapshots last for this run only", why=f"cannot use {path}: {error}")
            return Index(None, self._run.id)
        self.is_persistent = True
        return index

    def _delete(self, name: str, stamp: _Stamp | None) -> None:
        """Deletes a snapshot's files and its row in the database.

        A file whose size and modification time no longer match `stamp` stays: someone else has written it, so it is not
        the proxy's to delete.
        """
        assert self.folder is not None
        self._sizes.pop(name, None)
        if stamp is None or self._stamp(name) in (stamp, None):
            self._room.note_deletion(self._bytes_of(name))
            files.delete_snapshot(self.folder, name)
        self._index.remove(name)
        self._uses.pop(name, None)


def _attempt(work: Callable[[], None]) -> None:
    try:
        work()
    except (OSError, sqlite3.Error) as error:
        warn_once("snapshot index not written", type(error).__name__, why=str(error))
