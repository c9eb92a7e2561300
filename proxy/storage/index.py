"""The snapshot index: one SQLite file, so that a crash at any point leaves it whole. All calls block."""

import sqlite3
import sys
from pathlib import Path

import msgspec
import orjson

from policies.prompts.tokens import Tokens, pack
from policies.records import BUDGET_PERIOD_S, Kind, Reference, Snapshot, StoredModel

FILE_NAME = "usher-index.sqlite"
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
)
FORMAT_VERSION = len(_MIGRATIONS)


class NewerFormat(Exception):
    """The index was written by a later release."""


class Index:
    def __init__(self, path: Path | None) -> None:
        """Without a path it lasts for this run only."""
        if path is not None:
            path.touch(mode=0o600)
        self._db = sqlite3.connect(path or ":memory:", timeout=1, isolation_level=None)
        try:
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps a second proxy out
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise NewerFormat(f"it has format {version}, and this release reads up to {FORMAT_VERSION}")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
            changes = "".join(_MIGRATIONS[version:])
            self._db.executescript(f"BEGIN EXCLUSIVE; {changes} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
            if self._db.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it is damaged")
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def models(self) -> list[StoredModel]:
        rows = self._db.execute("SELECT * FROM models ORDER BY rowid DESC")
        return [
            StoredModel(
                namespace,
                identity,
                dict(orjson.loads(fingerprint)),
                settings,
                bool(is_old),
                tuple(orjson.loads(window)) if window else None,
            )
            for namespace, identity, fingerprint, settings, is_old, window in rows
        ]

    def keep_model(self, m: StoredModel) -> None:
        row = [m.namespace, m.identity, orjson.dumps([*m.fingerprint.items()]), m.settings, m.predates_references]
        window = m.proven_window and orjson.dumps(m.proven_window)
        self._db.execute("INSERT OR REPLACE INTO models VALUES (?, ?, ?, ?, ?, ?)", [*row, window])

    def writes(self) -> list[tuple[float, int]]:
        return self._db.execute("SELECT at, size_bytes FROM writes").fetchall()

    def keep_write(self, at: float, size_bytes: int) -> None:
        self._db.execute("DELETE FROM writes WHERE at < ?", [at - BUDGET_PERIOD_S])
        self._db.execute("INSERT INTO writes VALUES (?, ?)", [at, size_bytes])

    def unfinished(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT name FROM snapshots WHERE scope IS NULL")]

    def finished(self) -> list[tuple[Snapshot, int]]:
        """Each with its file's modification time."""
        rows = self._db.execute("SELECT * FROM snapshots WHERE scope IS NOT NULL")
        found = []
        for name, scope, kind, blob, held, size, modified_ns, used, reference in rows:
            tokens = _little_endian(pack(memoryview(blob).cast("i")))
            reference = msgspec.json.decode(reference, type=Reference) if reference else None
            found.append((Snapshot(name, scope, tokens, Kind(kind), held, size, used, reference), modified_ns))
        return found

    def begin(self, name: str) -> None:
        self._db.execute("INSERT INTO snapshots (name) VALUES (?)", [name])

    def finish(self, s: Snapshot, modified_ns: int) -> None:
        self._db.execute(
            "UPDATE snapshots SET scope = ?, kind = ?, tokens = ?, held_tokens = ?, size_bytes = ?, modified_ns = ?,"
            " used_at = ? WHERE name = ?",
            [s.scope, s.kind, _little_endian(s.tokens), s.held_tokens, s.size_bytes, modified_ns, s.used_at, s.name],
        )

    def update(self, s: Snapshot) -> None:
        row = [s.kind, s.used_at, s.reference and msgspec.json.encode(s.reference), s.name]
        self._db.execute("UPDATE snapshots SET kind = ?, used_at = ?, reference = ? WHERE name = ?", row)

    def remove(self, name: str) -> None:
        self._db.execute("DELETE FROM snapshots WHERE name = ?", [name])


def _little_endian(tokens: Tokens) -> Tokens:
    if sys.byteorder == "big":
        tokens = tokens[:]
        tokens.byteswap()
    return tokens
