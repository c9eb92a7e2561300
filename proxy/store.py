"""Snapshot files: their names, their bound on the disk, and their index."""

import asyncio
import contextlib
import os
import sqlite3
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from policies.probe import Canary
from policies.snapshots import Catalog, Reference, Snapshot, least_wanted_first
from proxy.index import FILE_NAME, Index, NewerFormat
from proxy.logs import log, warn_once

NAME_PREFIX = "usher-"
MAX_UNSEEN_FILES = 64  # per model, where the proxy cannot delete files
_MAX_SNAPSHOTS = 1024


@dataclass(slots=True)
class Shelf:
    """Where one server's files go."""

    prefix: str
    is_visible: bool = False  # its --slot-save-path is the proxy's --slot-dir
    bytes_per_token: float = 0.0

    @property
    def scratch_name(self) -> str:
        return f"{self.prefix}scratch.bin"


class Store:
    def __init__(self, folder: Path | None, limit_bytes: int) -> None:
        self.folder = folder
        self.limit_bytes = limit_bytes
        self.catalog = Catalog()
        self.is_persistent = False
        self._disk = ThreadPoolExecutor(1, "store")  # one thread keeps the writes in order
        self._modified_ns: dict[str, int] = {}  # of the visible files
        self._being_saved: dict[str, int] = {}  # expected bytes by name

    @property
    def used_bytes(self) -> int:
        return sum(snapshot.size_bytes for snapshot in self.catalog.all())

    async def open(self) -> None:
        for snapshot, modified_ns in await asyncio.wrap_future(self._disk.submit(self._load)):
            self._modified_ns[snapshot.name] = modified_ns
            self.catalog.add(snapshot)
        self._make_room(0)

    async def close(self) -> None:
        if not self.is_persistent:
            for snapshot in self.catalog.all():
                self.drop(snapshot)
        await asyncio.wrap_future(self._later(self._index.close))

    async def namespaces(self, identity: str, canary: Canary, settings: str | None) -> list[tuple[str, bool]]:
        try:
            return await asyncio.wrap_future(self._disk.submit(self._index.namespaces, identity, canary, settings))
        except sqlite3.Error:
            return []

    def new_namespace(self, identity: str, canary: Canary, settings: str | None) -> str:
        namespace = uuid.uuid4().hex
        self._later(lambda: self._index.add_namespace(namespace, identity, canary, settings))
        return namespace

    def note_settings(self, namespace: str, settings: str | None) -> None:
        self._later(lambda: self._index.note_settings(namespace, settings))

    def note_reference(self, snapshot: Snapshot, reference: Reference) -> None:
        """It replaces its model's earlier reference."""
        earlier = [other for other in self.catalog.in_namespace(snapshot.namespace) if other.reference]
        for each, noted in ((snapshot, reference), *((other, None) for other in earlier)):
            each.reference = noted
            self._later(partial(self._index.note_reference, each.name, noted))

    def read_scratch(self, shelf: Shelf) -> bytes:
        """Deletes the file. Empty if it cannot be read."""
        assert self.folder is not None
        data = b""
        with contextlib.suppress(OSError):
            data = (self.folder / shelf.scratch_name).read_bytes()
        self.take_scratch(shelf, len(data))
        return data

    def take_scratch(self, shelf: Shelf, size_bytes: int) -> bool:
        """Whether the scratch file that the server just wrote is in the folder. If so, it is deleted."""
        is_visible = (stat := self._stat(shelf.scratch_name)) is not None and stat.st_size == size_bytes
        if is_visible and self.folder is not None:
            with contextlib.suppress(OSError):
                (self.folder / shelf.scratch_name).unlink()
        return is_visible

    async def reserve(self, shelf: Shelf, tokens: int) -> str | None:
        """A name to save under, with room made for it. Hand it to `commit` or `abandon`."""
        expected = int(tokens * shelf.bytes_per_token)
        if expected > self.limit_bytes:
            warn_once("snapshot too large", "", why="one conversation needs more than --slot-dir-size")
            return None
        self._make_room(expected)
        name = f"{NAME_PREFIX}{uuid.uuid4().hex}.bin" if shelf.is_visible else self._recycled_name(shelf)
        if name is not None:
            self._being_saved[name] = expected
            if shelf.is_visible:
                try:
                    await asyncio.wrap_future(self._later(lambda: self._index.begin(name)))
                except asyncio.CancelledError:
                    self.abandon(shelf, name)
                    raise
        return name

    def commit(self, shelf: Shelf, snapshot: Snapshot) -> bool:
        """False if the file is not whole, as on a full disk."""
        if shelf.is_visible:
            stat = self._stat(snapshot.name)
            if stat is None or stat.st_size != snapshot.size_bytes:
                return False
            self._modified_ns[snapshot.name] = stat.st_mtime_ns
            self._later(lambda: self._seal(snapshot, stat.st_mtime_ns))
        del self._being_saved[snapshot.name]
        rate = snapshot.size_bytes / snapshot.held_tokens  # a fixed part makes this too high for short prompts
        shelf.bytes_per_token = min(rate, shelf.bytes_per_token or rate)
        self.catalog.add(snapshot)
        if snapshot.size_bytes > self.limit_bytes:
            self.drop(snapshot)
        self._make_room(0)
        return snapshot in self.catalog.in_scope(snapshot.scope)

    def abandon(self, shelf: Shelf, name: str) -> None:
        if self._being_saved.pop(name, None) is not None and shelf.is_visible:
            self._later(lambda: self._delete(name))

    def is_intact(self, snapshot: Snapshot) -> bool:
        modified_ns = self._modified_ns.get(snapshot.name)
        return modified_ns is None or self._is_as_saved(snapshot, modified_ns)

    def note_use(self, snapshot: Snapshot) -> None:
        self._later(lambda: self._index.note_use(snapshot))

    def drop(self, snapshot: Snapshot) -> None:
        if self.catalog.remove(snapshot) and (modified_ns := self._modified_ns.pop(snapshot.name, None)) is not None:
            self._later(lambda: self._discard(snapshot, modified_ns))

    def _make_room(self, size_bytes: int) -> None:
        snapshots = self.catalog.all()
        excess = self.used_bytes + sum(self._being_saved.values()) + size_bytes - self.limit_bytes
        count = len(snapshots)
        for snapshot in least_wanted_first(snapshots):
            if excess <= 0 and count <= _MAX_SNAPSHOTS:
                break
            excess, count = excess - snapshot.size_bytes, count - 1
            self.drop(snapshot)

    def _recycled_name(self, shelf: Shelf) -> str | None:
        own = [snapshot for snapshot in self.catalog.all() if snapshot.name.startswith(shelf.prefix)]
        taken = {snapshot.name for snapshot in own} | self._being_saved.keys()
        names = (f"{shelf.prefix}{number}.bin" for number in range(MAX_UNSEEN_FILES))
        if name := next((name for name in names if name not in taken), None):
            return name
        for snapshot in least_wanted_first(own):
            self.drop(snapshot)
            return snapshot.name
        return None

    def _stat(self, name: str) -> os.stat_result | None:
        try:
            return (self.folder / name).stat() if self.folder is not None else None
        except OSError:
            return None

    def _is_as_saved(self, snapshot: Snapshot, modified_ns: int) -> bool:
        stat = self._stat(snapshot.name)
        return stat is not None and (stat.st_size, stat.st_mtime_ns) == (snapshot.size_bytes, modified_ns)

    def _later(self, work: Callable[[], None]) -> Future[None]:
        def attempt() -> None:
            try:
                work()
            except (OSError, sqlite3.Error) as error:
                warn_once("snapshot index not written", type(error).__name__, why=str(error))

        return self._disk.submit(attempt)

    # The methods below run on the disk thread.

    def _load(self) -> list[tuple[Snapshot, int]]:
        self._index = self._open_index()
        for name in self._index.unfinished():
            self._later(partial(self._delete, name))
        stored = []
        for snapshot, modified_ns in self._index.finished():
            if self._is_as_saved(snapshot, modified_ns):
                stored.append((snapshot, modified_ns))
            else:
                self._later(partial(self._discard, snapshot, modified_ns))
        return stored

    def _open_index(self) -> Index:
        if self.folder is None:
            return Index(None)
        path = self.folder / FILE_NAME
        try:
            try:
                index = Index(path)
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):  # locked, read-only or full, but not damaged
                    raise
                log.warning("snapshot index damaged", kept_as=str(path.replace(path.with_suffix(".damaged"))))
                index = Index(path)
        except (OSError, sqlite3.Error, NewerFormat) as error:
            log.warning("snapshots last for this run only", why=f"cannot use {path}: {error}")
            return Index(None)
        self.is_persistent = True
        return index

    def _seal(self, snapshot: Snapshot, modified_ns: int) -> None:
        assert self.folder is not None
        path = self.folder / snapshot.name
        with contextlib.suppress(PermissionError, FileNotFoundError):  # the server may run as another user
            with path.open("rb") as file:
                os.fsync(file.fileno())
            path.chmod(0o600)
        self._index.finish(snapshot, modified_ns)

    def _discard(self, snapshot: Snapshot, modified_ns: int) -> None:
        """A file that someone else has written since is no longer the proxy's to delete."""
        if self._is_as_saved(snapshot, modified_ns):
            self._delete(snapshot.name)
        else:
            self._index.remove(snapshot.name)

    def _delete(self, name: str) -> None:
        assert self.folder is not None
        if name.startswith(NAME_PREFIX) and Path(name).name == name:
            (self.folder / name).unlink(missing_ok=True)
        self._index.remove(name)
