"""The history of requests: their counts and times, and each day's totals. It holds no prompt text."""

import asyncio
import contextlib
import sqlite3
import uuid
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import Any

import orjson

from policies.prompts.fingerprint import Json
from proxy.telemetry.logs import log, warn_once
from proxy.telemetry.trace import Trace

FILE_NAME = "usher-history.sqlite"
_KEPT_REQUESTS, _SHOWN_REQUESTS = 10_000, 300
_BUSY_S = 2.0
_TABLES = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS requests (
    id INTEGER PRIMARY KEY, run TEXT NOT NULL, conversation INTEGER, model TEXT, prompt_tokens INTEGER NOT NULL,
    prefilled_tokens INTEGER NOT NULL, reply_tokens INTEGER NOT NULL, record BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_conversation ON requests (run, conversation);
CREATE TABLE IF NOT EXISTS days (
    day TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, seconds REAL NOT NULL, PRIMARY KEY (day, kind, name)
);
"""
_ADD_SECONDS = "INSERT INTO days VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET seconds = seconds + excluded.seconds"
Totals = defaultdict[str, dict[str, float]]  # seconds, by the kinds and names of `Trace.seconds_by_kind`


class History:
    """Stores ended requests and each day's totals in an SQLite file, which several proxies can share.

    Without a folder, or with a file that cannot be used, the history stays in memory and lasts one run.
    """

    def __init__(self, folder: Path | None) -> None:
        self._path = folder / FILE_NAME if folder is not None else None
        self._run, self._disk = uuid.uuid4().hex, ThreadPoolExecutor(1, "history")
        self._opening = self._disk.submit(self._open)

    @property
    def is_persistent(self) -> bool:
        return self._path is not None

    def add(self, trace: Trace, record: Json) -> None:
        """Stores an ended request in the history database, and adds its times to the day's totals, in the background.

        `record` must hold no prompt text.
        """
        job, day = trace.job, date.fromtimestamp(trace.started_at).isoformat()
        counts = job.prompt_tokens, job.prefilled_tokens, job.reply_tokens
        row = self._run, job.conversation, trace.model_name, *counts, orjson.dumps(record)
        amounts = [(day, kind, name, seconds) for kind, name, seconds in trace.seconds_by_kind() if seconds]
        self._disk.submit(self._write, row, amounts)

    async def totals(self, first: date, last: date) -> Totals:
        """Returns the seconds that requests waited, gained and lost on the days `first` through `last`, by cause."""
        query = "SELECT kind, name, SUM(seconds) FROM days WHERE day BETWEEN ? AND ? GROUP BY kind, name"
        totals: Totals = defaultdict(dict)
        for kind, name, seconds in await self._read(query, first.isoformat(), last.isoformat()):
            totals[kind][name] = seconds
        return totals

    async def requests_of(self, conversation: int) -> list[Json]:
        """Returns the stored records of a conversation's latest requests since the proxy started, newest first."""
        query = "SELECT record FROM requests WHERE run = ? AND conversation = ? ORDER BY id DESC LIMIT ?"
        return [orjson.loads(record) for (record,) in await self._read(query, self._run, conversation, _SHOWN_REQUESTS)]

    async def close(self) -> None:
        await asyncio.wrap_future(self._disk.submit(lambda: self._opening.result().close()))

    async def _read(self, query: str, *values: object) -> list[Any]:
        try:
            rows = self._disk.submit(lambda: self._opening.result().execute(query, values).fetchall())
            return await asyncio.wrap_future(rows)
        except sqlite3.Error as error:
            warn_once("history not read", type(error).__name__, why=str(error))
            return []

    def _open(self) -> sqlite3.Connection:
        if self._path is not None:
            try:
                self._path.touch(mode=0o600)
                return _connect(self._path)
            except (OSError, sqlite3.Error) as error:
                log.warning("the history lasts for this run only", why=f"cannot use {self._path}: {error}")
                self._path = None
        return _connect(":memory:")

    def _write(self, row: tuple[object, ...], amounts: list[tuple[str, str, str, float]]) -> None:
        try:
            with self._opening.result() as database:
                added = database.execute("INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
                database.execute("DELETE FROM requests WHERE id <= ? - ?", [added, _KEPT_REQUESTS])
                database.executemany(_ADD_SECONDS, amounts)
        except sqlite3.Error as error:
            warn_once("history not written", type(error).__name__, why=str(error))


def recorded_counts(folder: Path, model_names: Collection[str], limit: int) -> list[tuple[int, int, int]]:
    """Reads the token counts of a model's latest answered requests from the history database, with blocking I/O.

    Each tuple holds one request's numbers of prompt tokens, prefilled tokens and reply tokens.
    """
    if not (path := folder / FILE_NAME).is_file():
        return []
    query = (
        "SELECT prompt_tokens, prefilled_tokens, reply_tokens FROM requests"
        f" WHERE prompt_tokens AND model IN ({', '.join('?' * len(model_names))}) ORDER BY id DESC LIMIT ?"
    )
    with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_S)) as database:
        return database.execute(query, [*model_names, limit]).fetchall()


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=_BUSY_S)
    try:
        database.executescript(_TABLES)
        if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("the file is damaged")
        with database:
            database.execute("DELETE FROM days WHERE false")  # this fails if the file cannot be written
    except sqlite3.Error:
        database.close()
        raise
    return database
