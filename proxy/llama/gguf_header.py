"""Reads one fact from a GGUF file's header. The `gguf` package would bring NumPy, and parse the whole vocabulary."""

import struct
from pathlib import Path
from typing import BinaryIO

_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_STRING, _ARRAY = 8, 9
_MAX_KEY_BYTES = 1024
_BUILT_IN_WINDOW = (b"llama4.", b"gemma2.", b"exaone", b"smallthinker.")  # these have one by default


def sliding_window(path: Path) -> int | None:
    """The model's window in tokens: 0 if it has none, and None if the file does not tell."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            magic, _, _, count = struct.unpack("<4sIQQ", file.read(24))
            if magic != b"GGUF":
                return None
            window: int | None = 0
            for _ in range(count):
                key, kind = file.read(min(_number(file, 8), _MAX_KEY_BYTES)), _number(file, 4)
                if key.endswith(b".attention.sliding_window") and kind in _SIZES:
                    return _number(file, _SIZES[kind])
                if key.startswith(_BUILT_IN_WINDOW):
                    window = None
                _skip(file, kind)
            return window
    except (OSError, KeyError, ValueError, OverflowError, struct.error):
        return None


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
