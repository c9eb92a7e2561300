"""Gives each model file a label, which two files share only if they have the same content.

Reading a large model takes many seconds, so a label is found by the file's stamp. A digest of the content is computed
once in the background. It lets a file keep its label, and so its snapshots, when it is only touched or copied.
"""

import asyncio
import contextlib
import hashlib
import os
import uuid
from dataclasses import replace
from pathlib import Path

from proxy.llama.model_files import ModelFile
from proxy.storage.index import KnownFile
from proxy.storage.store import Store

_PATIENCE_S = 10.0
_PART_BYTES, _READ_BYTES = 2**26, 2**20
_MOST_READERS = 8


class Labels:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading: dict[ModelFile, asyncio.Task[None]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def is_known(self, file: ModelFile) -> bool:
        """Tells whether a model file has already been given an id for its content, and has not changed since then."""
        return any(each.stamp == file.stamp for each in await self._store.known_files(file.path))

    async def of(self, files: list[ModelFile]) -> list[str]:
        """Returns an id for each model file's content, and makes a new id for a file that has none.

        Two files share an id only if their content is the same. Hashing is awaited only for a file that may be a known
        one that was touched or copied, and only for `_PATIENCE_S` seconds in all.
        """
        deadline = asyncio.get_running_loop().time() + _PATIENCE_S
        return [await self._label(file, deadline) for file in files]

    async def _label(self, file: ModelFile, deadline: float) -> str:
        earlier = await self._store.known_files(file.path)
        if (known := next((each for each in earlier if each.stamp == file.stamp), None)) is None:
            digest = None
            if any(each.digest and each.size_bytes == file.size_bytes for each in earlier):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        digest = await _digest(file, min(_MOST_READERS, os.cpu_count() or 1))
            label = next((each.label for each in earlier if digest and each.digest == digest), uuid.uuid4().hex)
            self._store.keep_file(known := KnownFile(str(file.path), file.stamp, file.size_bytes, label, digest))
        if known.digest is None and file not in self._reading:
            self._reading[file] = asyncio.create_task(self._add_digest(file, known))
        return known.label

    async def _add_digest(self, file: ModelFile, known: KnownFile) -> None:
        """Hashes a model file's content, and stores the hash with the file's record.

        It reads with one thread, since the server needs the other cores.
        """
        async with self._one_at_a_time:
            if digest := await _digest(file, 1):
                self._store.keep_file(replace(known, digest=digest))

    def close(self) -> None:
        for task in self._reading.values():
            task.cancel()


async def _digest(file: ModelFile, readers: int) -> str | None:
    """Returns a digest of the file's content, or None if the file cannot be read or changes meanwhile.

    The file is read in parts, so that stopping the proxy never waits long.
    """
    whole, starts = hashlib.sha256(), range(0, file.size_bytes, _PART_BYTES)
    try:
        for first in range(0, len(starts), readers):
            parts = (asyncio.to_thread(_digest_of_part, file.path, start) for start in starts[first : first + readers])
            whole.update(b"".join(await asyncio.gather(*parts)))
    except OSError:
        return None
    return whole.hexdigest() if await asyncio.to_thread(file.is_unchanged) else None


def _digest_of_part(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as opened:
        opened.seek(start)
        for _ in range(_PART_BYTES // _READ_BYTES):
            digest.update(opened.read(_READ_BYTES))
    return digest.digest()
