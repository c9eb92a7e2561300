"""Logging: readable on a terminal, JSON lines elsewhere."""

import contextlib
import logging
import sys

import structlog

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()
_said: set[tuple[str, str]] = set()


def configure() -> None:
    is_terminal = sys.stderr.isatty()
    renderers: list[structlog.typing.Processor] = [structlog.processors.format_exc_info]
    if is_terminal:
        # The default traceback shows local variables, and with them prompts and keys.
        renderers = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, sort_keys=False)]
    else:
        renderers.append(structlog.processors.JSONRenderer())
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if is_terminal else "iso", utc=not is_terminal),
            *renderers,
        ],
        logger_factory=lambda: _Writer(sys.stderr),
        cache_logger_on_first_use=True,
    )
    http_log = logging.getLogger("aiohttp")
    http_log.handlers, http_log.propagate = [_HttpLibraryHandler(logging.WARNING)], False


def warn_once(event: str, about: str, **fields: object) -> None:
    if is_news(event, about):
        log.warning(event, **fields)


def is_news(event: str, about: str) -> bool:
    is_new = (event, about) not in _said
    _said.add((event, about))
    return is_new


class _Writer(structlog.WriteLogger):
    def msg(self, message: str) -> None:
        """Writes a line to the log, and ignores a failure to write.

        After a SIGHUP the terminal is gone, but the proxy must live on to save the server's slots.
        """
        with contextlib.suppress(OSError):
            super().msg(message)

    info = warning = error = exception = msg


class _HttpLibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Passes one of aiohttp's records to the proxy's log, with no traceback if the error is aiohttp's own.

        aiohttp logs malformed HTTP with a traceback that quotes the client's bytes.
        """
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and not type(error).__module__.startswith("aiohttp"):
            log.error("internal error", exc_info=error)
        else:
            log.warning("bad http", error=type(error).__name__ if error else record.msg)
