"""Reads one fact from a GGUF file's header. The `gguf` package would bring NumPy, and parse the whole vocabulary."""

import struct
from pathlib import Path
from typing import BinaryIO

_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_STRING, _ARRAY = 8, 9
_MAX_KEY_BYTES = 1024


def has_sliding_window(path: Path) -> bool:
    """False also for a file that cannot be read."""
    try:
        with path.open("rb") as file:
            magic, _, _, count = struct.unpack("<4sIQQ", file.read(24))
            for _ in range(count if magic == b"GGUF" else 0):
                key, kind = file.read(min(_number(file, 8), _MAX_KEY_BYTES)), _number(file, 4)
                if key.endswith(b".attention.sliding_window") and kind in _SIZES:
                    return _number(file, _SIZES[kind]) > 0
                _skip(file, kind)
    except (OSError, KeyError, ValueError, OverflowError, struct.error):
        pass
    return False


def _number(file: BinaryIO, size: int) -> int:
    if len(data := file.read(size)) < size:
        raise ValueError("the header is cut short")
    return int.from_bytes(data, "little")


def _skip(file: BinaryIO, kind: int) -> None:
    if kind != _ARRAY:
        file.seek(_number(file, 8) if kind == _STRING else _SIZES[kind], 1)
        return
    item_kind, count = _number(file, 4), _number(file, 8)
    if item_kind in _SIZES:
        file.seek(count * _SIZES[item_kind], 1)
        return
    for _ in range(count):
        _skip(file, item_kind)
