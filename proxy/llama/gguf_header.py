"""Reads facts from a GGUF file's header. The `gguf` package would bring NumPy, and parse the whole vocabulary."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_STRING, _ARRAY = 8, 9
_MAX_KEY_BYTES = 1024
_BUILT_IN_WINDOW = (b"llama4.", b"gemma2.", b"exaone", b"smallthinker.")  # these have a window by default
_UNREADABLE = (OSError, KeyError, ValueError, OverflowError, struct.error)


def sliding_window(path: Path) -> int | None:
    """Reads the size in tokens of a model's sliding attention window from its GGUF file.

    Returns 0 if the model has no such window, and None if the file does not tell.
    """
    window: int | None = 0
    try:
        for key, value in _entries(path):
            if key.endswith(b".attention.sliding_window") and value is not None:
                return value
            if key.startswith(_BUILT_IN_WINDOW):
                window = None
    except _UNREADABLE:
        return None
    return window


def model_number(path: Path, name: str) -> int | None:
    """Reads an integer about the model's architecture, such as `block_count`, from a GGUF file; None if not found."""
    with contextlib.suppress(*_UNREADABLE):
        return next((value for key, value in _entries(path) if key.partition(b".")[2] == name.encode()), None)
    return None


def _entries(path: Path) -> Iterator[tuple[bytes, int | None]]:
    """Yields each metadata key in a GGUF file's header, with its value as an integer (None for a string or array)."""
    if not path.is_file():
        raise ValueError("there is no such file")
    with path.open("rb") as file:
        magic, _, _, count = struct.unpack("<4sIQQ", file.read(24))
        if magic != b"GGUF":
            raise ValueError("it is no GGUF file")
        for _ in range(count):
            key, kind = file.read(min(_number(file, 8), _MAX_KEY_BYTES)), _number(file, 4)
            yield key, _number(file, _SIZES[kind]) if kind in _SIZES else None
            if kind not in _SIZES:
                _skip(file, kind)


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
