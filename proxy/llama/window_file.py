"""Makes the file of a sliding-window slot reusable.

Newer builds save the window from position N - n_swa on, but reuse a slot only if it holds an earlier position. So one
cell of zeros is added before the window. No later token can see it, and a rollback into it is computed afresh.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from proxy.llama.state_file import MAGIC, VERSIONS

_CELL = struct.Struct("<iIi")  # position, number of sequences, sequence


class UnknownFormat(Exception):
    pass


def pad_window(path: Path, window_tokens: int) -> int:
    """Rewrites only the window's section, which is the last. Returns the file's new size."""
    with path.open("r+b") as file:
        magic, version, words = _read(file, "<4sII")
        if magic != MAGIC or version not in VERSIONS:
            raise UnknownFormat(f"the file has version {version}")
        file.seek(4 * words, os.SEEK_CUR)
        for _ in _insertions(file, version):  # the layers that see the whole context
            pass
        start, insertions = file.tell(), list(_insertions(file, version))
        if file.tell() != os.fstat(file.fileno()).st_size or not insertions:
            raise UnknownFormat("the file does not end with a window")
        if _CELL.unpack(insertions[0][1])[0] < 0:
            raise UnknownFormat("the prompt fits into the window")
        file.seek(start)
        section = bytearray(file.read())
        count_at = insertions[0][0] - start - 4
        if (count := struct.unpack_from("<I", section, count_at)[0]) != window_tokens:
            raise UnknownFormat(f"its window has {count} cells, not {window_tokens}")
        struct.pack_into("<I", section, count_at, count + 1)
        file.seek(done := start)
        for at, data in insertions:
            file.writelines((section[done - start : at - start], data))
            done = at
        file.write(section[done - start :])
        return file.tell()


def _insertions(file: BinaryIO, version: int) -> Iterator[tuple[int, bytes]]:
    """Passes over one attention cache. Yields where a first cell's parts would go, and those parts."""
    (streams,), has_cells = _read(file, "<I"), False
    for _ in range(streams):
        if not (count := _read(file, "<I")[0]):
            continue
        at, cells = file.tell(), [_read(file, _CELL.format) for _ in range(count)]
        first, _, sequence = min(cells)
        if has_cells or sorted(cells) != [(first + index, 1, sequence) for index in range(count)]:
            raise UnknownFormat("its cells are not one run of positions")
        has_cells = True
        yield at, _CELL.pack(first - 1, 1, sequence)
        is_transposed, layers, *_ = _read(file, "<IIII" if version >= 4 else "<II")
        for index in range(2 * layers):  # the keys of each layer, then the values
            by_columns = index >= layers and is_transposed
            _, width, *columns = _read(file, "<iII" if by_columns else "<iQ")
            if (at := file.tell()) + (columns or [1])[0] * count * width > os.fstat(file.fileno()).st_size or not width:
                raise UnknownFormat("a layer goes beyond the file's end")
            for _ in range((columns or [1])[0]):
                yield at, bytes(width)
                at += count * width
            file.seek(at)


def _read(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    try:
        return struct.unpack(layout, file.read(struct.calcsize(layout)))
    except struct.error:
        raise UnknownFormat("the file ends early") from None
