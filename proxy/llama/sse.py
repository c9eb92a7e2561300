"""Server-sent events: cutting a byte stream into whole events, and reading one."""

import re
from typing import Any

import orjson

_EVENT_END = re.compile(rb"\r?\n\r?\n")


class EventSplitter:
    """Cuts a byte stream into events. Each keeps its terminator, so the events and `rest` add up to the input."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def rest(self) -> bytes:
        return bytes(self._buffer)

    def feed(self, chunk: bytes) -> list[bytes]:
        scan_from = max(0, len(self._buffer) - 3)
        self._buffer += chunk
        events, start = [], 0
        for end in [match.end() for match in _EVENT_END.finditer(self._buffer, scan_from)]:
            events.append(bytes(self._buffer[start:end]))
            start = end
        del self._buffer[:start]
        return events


def data_of(event: bytes) -> bytes | None:
    """Returns the content of a server-sent event's `data:` lines, or None if it has none, as in a comment."""
    lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def json_object(data: bytes) -> dict[str, Any]:
    """Returns the JSON object in `data`, or an empty dict if `data` holds anything else."""
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def encode(data: object, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + orjson.dumps(data) + b"\n\n"
