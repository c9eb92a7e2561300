"""The snapshot index: one SQLite file, which several proxies can share and a crash leaves whole. All calls block."""

import contextlib
import sqlite3
import sys
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path

import msgspec
import orjson

from policies.prompts.tokens import Tokens, pack
from policies.records import BUDGET_PERIOD_S, Drafts, Kind, Reference, Snapshot, StoredModel

FILE_NAME = "usher-index.sqlite"
_BUSY_S, _TRIES = 2.0, 3
# Entry N brings format N to format N + 1.
_MIGRATIONS = (
    """
CREATE TABLE models (namespace TEXT PRIMARY KEY, identity TEXT NOT NULL, canary BLOB NOT NULL);
-- A row is written before its file, with only the name, so that a crash leaves no file without a row.
CREATE TABLE snapshots (
    name TEXT PRIMARY KEY, scope TEXT, kind TEXT, tokens BLOB,
    held_tokens INTEGER, size_bytes INTEGER, modified_ns INTEGER, used_at REAL
);
""",
    """
ALTER TABLE models ADD COLUMN settings TEXT;  -- those that change the state; NULL if they are not known
ALTER TABLE models ADD COLUMN predates_references INTEGER NOT NULL DEFAULT 0;
UPDATE models SET predates_references = 1;
ALTER TABLE snapshots ADD COLUMN reference BLOB;
""",
    """
ALTER TABLE models ADD COLUMN proven_window BLOB;
CREATE TABLE writes (at REAL NOT NULL, size_bytes INTEGER NOT NULL);  -- of the last day
""",
    """
ALTER TABLE snapshots ADD COLUMN run TEXT;  -- of the proxy that wrote it
ALTER TABLE snapshots ADD COLUMN unsynced_at_boot REAL;  -- until it is on the disk: when the system had started
ALTER TABLE writes ADD COLUMN run TEXT;
ALTER TABLE models ADD COLUMN name TEXT;
""",
    "ALTER TABLE models ADD COLUMN seconds_per_prompt_token REAL;",
)
FORMAT_VERSION = len(_MIGRATIONS)
# An earlier release can share the folder: it ignores a table that it does not know, but refuses a higher version.
_ADDED_TABLES = """
CREATE TABLE IF NOT EXISTS model_files (
    path TEXT NOT NULL, stamp TEXT NOT NULL, size_bytes INTEGER NOT NULL, label TEXT NOT NULL, digest TEXT,
    PRIMARY KEY (path, stamp)
);
CREATE TABLE IF NOT EXISTS model_drafts (namespace TEXT PRIMARY KEY, drafts BLOB NOT NULL);
"""
_STAMPS_PER_PATH = 16


@dataclass(frozen=True, slots=True)
class KnownFile:
    """A model file that a server has loaded; see `proxy.storage.labels`."""

    path: str
    stamp: str
    size_bytes: int
    label: str
    digest: str | None  # None until the whole file has been read


class NewerFormat(Exception):
    """The index was written by a later release."""


class Damaged(sqlite3.DatabaseError):
    """The index file is corrupt. A file that is locked, read-only or on a full disk does not raise this."""


class Index:
    def __init__(self, path: Path | None, run: str = "") -> None:
        """Opens the SQLite database that lists the snapshots, and migrates it to the present format.

        Without a path the database is kept in memory, and lasts only until the proxy stops.
        """
        if path is not None:
            path.touch(mode=0o600)
        self._db, self._run = sqlite3.connect(path or ":memory:", timeout=_BUSY_S, isolation_level=None), run
        try:
            for _ in range(_TRIES - 1):
                with contextlib.suppress(sqlite3.OperationalError):  # another proxy may be migrating it too
                    self._migrate()
                    break
                self._db.rollback()
                time.sleep(_BUSY_S / 20)
            else:
                self._migrate()
        except BaseException as error:
            self._db.close()
            if isinstance(error, sqlite3.DatabaseError) and not isinstance(error, sqlite3.OperationalError):
                raise Damaged(str(error)) from None
            raise

    @classmethod
    def copy_of(cls, path: Path) -> "Index":
        """Returns an in-memory copy of the snapshot database at `path`, whose file is neither written nor migrated."""
        copy = cls(None)
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as source:
            source.backup(copy._db)
        copy._migrate()
        return copy

    def _migrate(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise NewerFormat(f"it has format {version}, and this release reads up to {FORMAT_VERSION}")
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
        if changes := "".join(_MIGRATIONS[version:]):
            self._db.executescript(f"BEGIN EXCLUSIVE; {changes} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
        self._db.executescript(_ADDED_TABLES)
        if self._db.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it is damaged")

    def version(self) -> int:
        """Returns a number that changes whenever another process has written to the snapshot database."""
        return int(self._db.execute("PRAGMA data_version").fetchone()[0])

    def close(self) -> None:
        self._db.close()

    def models(self) -> list[StoredModel]:
        rows = self._db.execute(
            "SELECT models.*, drafts FROM models LEFT JOIN model_drafts USING (namespace) ORDER BY models.rowid DESC"
        )
        return [
            StoredModel(
                namespace,
                identity,
                dict(orjson.loads(fingerprint)),
                settings,
                tuple(orjson.loads(window)) if window else None,
                name or "",
                rate,
                msgspec.json.decode(drafts, type=Drafts) if drafts else Drafts(),
            )
            for namespace, identity, fingerprint, settings, _, window, name, rate, drafts in rows
        ]

    def keep_model(self, m: StoredModel) -> None:
        """Stores a model's record in the snapshot database, in place of any earlier record with its id (`namespace`).

        The column `predates_references` is always written as 0. It stays because earlier releases read it.
        """
        row = [m.namespace, m.identity, orjson.dumps([*m.fingerprint.items()]), m.settings]
        more = [m.proven_window and orjson.dumps(m.proven_window), m.name, m.seconds_per_prompt_token]
        self._db.execute("INSERT OR REPLACE INTO models VALUES (?, ?, ?, ?, 0, ?, ?, ?)", [*row, *more])
        self._db.execute("INSERT OR REPLACE INTO model_drafts VALUES (?, ?)", [m.namespace, orjson.dumps(m.drafts)])

    def known_files(self, path: str) -> list[KnownFile]:
        """Lists the recorded versions of the model file at this path, the latest first."""
        query = "SELECT path, stamp, size_bytes, label, digest FROM model_files WHERE path = ? ORDER BY rowid DESC"
        return [KnownFile(*row) for row in self._db.execute(query, [path])]

    def keep_file(self, file: KnownFile) -> None:
        self._db.execute("INSERT OR REPLACE INTO model_files VALUES (?, ?, ?, ?, ?)", astuple(file))
        for old in self.known_files(file.path)[_STAMPS_PER_PATH:]:
            self._db.execute("DELETE FROM model_files WHERE path = ? AND stamp = ?", [old.path, old.stamp])

    def others_writes(self) -> tuple[tuple[float, int], ...]:
        return tuple(self._db.execute("SELECT at, size_bytes FROM writes WHERE run IS NOT ?", [self._run]))

    def keep_write(self, at: float, size_bytes: int) -> None:
        self._db.execute("DELETE FROM writes WHERE at < ?", [at - BUDGET_PERIOD_S])
        self._db.execute("INSERT INTO writes VALUES (?, ?, ?)", [at, size_bytes, self._run])

    def unfinished(self) -> list[tuple[str, str | None]]:
        """Lists the names of the snapshots whose save is unfinished, each with the id of the proxy that began it."""
        return self._db.execute("SELECT name, run FROM snapshots WHERE scope IS NULL").fetchall()

    def unsynced(self) -> list[tuple[str, float]]:
        return self._db.execute("SELECT name, unsynced_at_boot FROM snapshots WHERE unsynced_at_boot").fetchall()

    def uses(self) -> dict[str, tuple[float, bool]]:
        """Maps each fully saved snapshot's name to its time of last use, and whether it is its model's reference.

        A model's reference is the snapshot that is used to check its output after a server restart.
        """
        rows = self._db.execute("SELECT name, used_at, reference IS NOT NULL FROM snapshots WHERE scope IS NOT NULL")
        return {name: (used_at, bool(is_reference)) for name, used_at, is_reference in rows}

    def finished(self, names: Iterable[str]) -> list[tuple[Snapshot, int]]:
        """Loads the named snapshots from the database, each with its file's recorded modification time.

        Their saves must have finished.
        """
        rows = (self._db.execute("SELECT * FROM snapshots WHERE name = ?", [name]).fetchone() for name in names)
        found = []
        for name, scope, kind, blob, held, size, modified_ns, used, reference, *_ in filter(None, rows):
            tokens = _little_endian(pack(memoryview(blob).cast("i")))
            reference = msgspec.json.decode(reference, type=Reference) if reference else None
            found.append((Snapshot(name, scope, tokens, Kind(kind), held, size, used, reference), modified_ns))
        return found

    def begin(self, name: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO snapshots (name, run) VALUES (?, ?)", [name, self._run])

    def finish(self, s: Snapshot, modified_ns: int, boot: float) -> None:
        self._db.execute(
            "UPDATE snapshots SET scope = ?, kind = ?, tokens = ?, held_tokens = ?, size_bytes = ?, modified_ns = ?,"
            " used_at = ?, unsynced_at_boot = ? WHERE name = ?",
            [
                s.scope,
                s.kind,
                _little_endian(s.tokens),
                s.held_tokens,
                s.size_bytes,
                modified_ns,
                s.used_at,
                boot,
                s.name,
            ],
        )

    def mark_synced(self, name: str) -> None:
        self._db.execute("UPDATE snapshots SET unsynced_at_boot = NULL WHERE name = ?", [name])

    def update(self, s: Snapshot) -> None:
        row = [s.kind, s.used_at, s.reference and msgspec.json.encode(s.reference), s.name]
        self._db.execute("UPDATE snapshots SET kind = ?, used_at = ?, reference = ? WHERE name = ?", row)

    def remove(self, name: str) -> None:
        self._db.execute("DELETE FROM snapshots WHERE name = ?", [name])

    def empty_log(self) -> None:
        """Empties SQLite's write-ahead log. Until that is done, removed rows can still be read from the files."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _little_endian(tokens: Tokens) -> Tokens:
    if sys.byteorder == "big":
        tokens = tokens[:]
        tokens.byteswap()
    return tokens
