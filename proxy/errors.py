"""Errors that the proxy itself answers with."""

from enum import StrEnum

RETRY_AFTER_S = 2  # Claude Code exits if it is told to wait long


class Code(StrEnum):
    BAD_REQUEST = "bad_request"
    FORBIDDEN = "forbidden"
    CLIENT_TIMEOUT = "client_timeout"
    BODY_TOO_LARGE = "body_too_large"
    QUEUE_FULL = "queue_full"
    NON_FINITE_LOGITS = "non_finite_logits"
    UPSTREAM_DOWN = "upstream_down"
    UPSTREAM_LOADING = "upstream_loading"
    UPSTREAM_FAULTY = "upstream_faulty"
    BUFFERS_FULL = "buffers_full"
    SHUTTING_DOWN = "shutting_down"
    UPSTREAM_STALLED = "upstream_stalled"


_STATUS = {
    Code.BAD_REQUEST: 400,
    Code.FORBIDDEN: 403,
    Code.CLIENT_TIMEOUT: 408,
    Code.BODY_TOO_LARGE: 413,
    Code.QUEUE_FULL: 429,
    Code.NON_FINITE_LOGITS: 502,
    Code.UPSTREAM_DOWN: 502,
    Code.UPSTREAM_STALLED: 504,
}


class ProxyError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = _STATUS.get(code, 503)

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(RETRY_AFTER_S)} if self.status in (429, 503) else {}


class ClientGone(Exception):
    """The client hung up, or stopped reading."""
