"""Makes the file of a sliding-window slot reusable.

Newer builds save the window from position N - n_swa on, but reuse a slot only if it holds an earlier position. So one
cell of zeros is added before the window. No later token can see it, and a rollback into it is computed afresh.
"""

import hashlib
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from policies.calls import Window
from proxy.llama.state_file import MAGIC, VERSIONS

_CELL = struct.Struct("<iIi")  # position, number of sequences, sequence
_BUFFER_BYTES = 2**20
_MAX_CELLS, _MAX_LAYERS = 2**24, 2**12  # far above any model's, so that a damaged file cannot ask for much memory


class UnknownFormat(Exception):
    pass


@dataclass(frozen=True, slots=True)
class _Table:
    """Columns that follow each other in the file, each with `width` bytes for every cell."""

    start: int
    width: int
    columns: int = 1


@dataclass(slots=True)
class _Cache:
    """Where one attention cache lies in a file. The first table describes the cells, and the others hold their data."""

    cells: int = 0
    first_position: int = 0
    sequence: int = 0
    tables: list[_Table] = field(default_factory=list)


def read_window(path: Path) -> Window | None:
    """Returns the token count and a hash of the sliding-window cache in a snapshot file, with blocking I/O.

    Returns None if the whole prompt fits into the window.
    """
    with path.open("rb") as file:
        if (window := _find_window(file)).first_position < 1:
            return None
        file.seek(window.tables[0].start)
        return Window(window.cells, hashlib.file_digest(file, "sha256").hexdigest())


def pad_window(path: Path, window_tokens: int) -> int:
    """Inserts one token's worth of zeros before a snapshot file's sliding-window cache, and returns the new size.

    Newer servers reuse the file only with that padding. Only the window's section is rewritten, which is the last. The
    section can have gigabytes, so it is moved in place through a small buffer, from its end to its start. The I/O
    blocks.
    """
    with path.open("r+b") as file:
        if (window := _find_window(file)).first_position < 1:
            raise UnknownFormat("the prompt fits into the window")
        if window.cells != window_tokens:
            raise UnknownFormat(f"its window has {window.cells} cells, not {window_tokens}")
        return _add_cell(file, window, file.tell())


def _find_window(file: BinaryIO) -> _Cache:
    """Parses a snapshot file to its end, and returns where the parts of its sliding-window cache lie in the file.

    Raises UnknownFormat if the file has an unknown version, or does not end with such a cache.
    """
    magic, version, words = _read(file, "<4sII")
    if magic != MAGIC or version not in VERSIONS:
        raise UnknownFormat(f"the file has version {version}")
    size = os.fstat(file.fileno()).st_size
    file.seek(4 * words, os.SEEK_CUR)
    _read_cache(file, version, size)  # the layers that see the whole context
    window = _read_cache(file, version, size)
    if file.tell() != size or not window.cells:
        raise UnknownFormat("the file does not end with a window")
    return window


def _add_cell(file: BinaryIO, window: _Cache, size: int) -> int:
    """Rewrites a snapshot file's sliding-window cache in place with one more token in front; returns the new size.

    The token's keys and values are zeros, which are inserted at the start of every column of data.
    """
    shift = added = sum(table.width * table.columns for table in window.tables)
    end = size  # all that follows this offset has been moved
    for table in reversed(window.tables):
        column_bytes, zeros = window.cells * table.width, bytes(table.width)
        _move(file, table.start + table.columns * column_bytes, end, shift)
        step = max(1, _BUFFER_BYTES // column_bytes)  # transposed values have thousands of short columns
        for first in reversed(range(0, table.columns, step)):
            start, columns = table.start + first * column_bytes, min(step, table.columns - first)
            if columns == 1:
                _move(file, start, start + column_bytes, shift)
                data = zeros
            else:
                file.seek(start)
                data = b"".join(zeros + file.read(column_bytes) for _ in range(columns))
            shift -= columns * table.width
            file.seek(start + shift)
            file.write(data)
        end = table.start
    file.seek(end - 4)
    file.write(struct.pack("<I", window.cells + 1) + _CELL.pack(window.first_position - 1, 1, window.sequence))
    return size + added


def _move(file: BinaryIO, start: int, end: int, shift: int) -> None:
    for at in reversed(range(start, end, _BUFFER_BYTES)):
        file.seek(at)
        data = file.read(min(_BUFFER_BYTES, end - at))
        file.seek(at + shift)
        file.write(data)


def _read_cache(file: BinaryIO, version: int, size: int) -> _Cache:
    """Skips over one attention cache in a snapshot file, and returns where its parts lie in the file.

    The cache's keys and values are not read.
    """
    cache = _Cache()
    for _ in range(_read(file, "<I")[0]):
        if not (count := _read(file, "<I")[0]):
            continue
        if cache.cells or count > _MAX_CELLS:
            raise UnknownFormat("its cells are not one run of positions")
        tables = [_Table(file.tell(), _CELL.size)]
        cache = _Cache(count, *_read_cells(file, count), tables)
        is_transposed, layers, *_ = _read(file, "<IIII" if version >= 4 else "<II")
        if layers > _MAX_LAYERS:
            raise UnknownFormat(f"it has {layers} layers")
        for index in range(2 * layers):  # the keys of each layer, then the values
            _, *shape = _read(file, "<iII" if index >= layers and is_transposed else "<iQ")
            tables.append(table := _Table(file.tell(), *shape))
            end = table.start + table.columns * count * table.width
            if end > size or not 0 < table.width <= _BUFFER_BYTES:
                raise UnknownFormat("a layer goes beyond the file's end")
            file.seek(end)
    return cache


def _read_cells(file: BinaryIO, count: int) -> tuple[int, int]:
    """Reads `count` cached tokens' headers from a snapshot file; returns their lowest position and sequence id.

    Raises UnknownFormat unless they have consecutive positions in one sequence. Their order does not matter.
    """
    first, sequences, sequence = _read(file, _CELL.format)
    last, is_one_sequence, seen = first, sequences == 1, bytearray(count)
    seen[first % count] = 1
    for done in range(1, count, step := _BUFFER_BYTES // _CELL.size):
        for position, sequences, other in _CELL.iter_unpack(_read_bytes(file, min(step, count - done) * _CELL.size)):
            first, last = min(first, position), max(last, position)
            is_one_sequence &= sequences == 1 and other == sequence
            seen[position % count] = 1
    if not is_one_sequence or last - first != count - 1 or 0 in seen:
        raise UnknownFormat("its cells are not one run of positions")
    return first, sequence


def _read(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, _read_bytes(file, struct.calcsize(layout)))


def _read_bytes(file: BinaryIO, count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise UnknownFormat("the file ends early")
    return data
