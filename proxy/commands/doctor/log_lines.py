"""Extracts llama-server's own lines from a saved log, whatever its encoding, compression or wrapping."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator

from proxy.llama import sse

# The escape character as it is, and as syslog, `cat -v` and JSON write it.
_COLOUR = re.compile(r"(?:\x1b|#033|\^\[|\\u001b|\\x1b)\[[0-9;]*[A-Za-z]")


def read_lines(file: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """Yields each line of a log with its number, decoded and without colours.

    Prefixes stay, since the patterns that read a line match anywhere in it.
    """
    file = io.BufferedReader(file)  # not every standard input can peek
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    text = io.TextIOWrapper(source, _encoding(source.peek(4096)), errors="replace")
    for number, line in enumerate(text, 1):
        # `>>` in PowerShell appends UTF-16 to a file of any encoding.
        message = _unwrap(line.replace("\0", "").lstrip("\ufeff"))
        yield number, _COLOUR.sub("", message).replace("\xa0", " ")  # web pages turn spaces into no-break ones


def _encoding(start: bytes) -> str:
    """Returns a log's encoding, judged by its byte order mark.

    Without a mark the answer is UTF-8, since UTF-16 reads as UTF-8 once its zero bytes are dropped.
    """
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"


def _unwrap(line: str) -> str:
    """Returns the message in a JSON line of Docker, journald or the server itself, or else the line unchanged."""
    record = sse.json_object(line.encode()) if line.startswith("{") else {}
    match record.get("log") or record.get("MESSAGE") or record.get("msg"):
        case str(message):
            return message
        case list(codes) if all(isinstance(code, int) and 0 <= code < 256 for code in codes):
            return bytes(codes).decode(errors="replace")  # journald's form for a line with colours
    return line
