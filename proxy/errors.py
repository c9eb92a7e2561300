"""Errors that the proxy itself answers with, and the reasons to try a request again."""

from enum import StrEnum

import orjson

from proxy.llama import Refused

RETRY_AFTER_S = 2  # Claude Code exits on a long one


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


class StationClosed(ProxyError):
    """What was known about the server no longer holds. A request that has sent nothing can start again."""


class Displaced(Exception):
    """The lease lost its slot, or needs room first. Its turn goes back to the head of the queue."""


class PoolOverflow(Exception):
    """The shared context pool was full, and the server dropped every running request."""

    MESSAGE = "Context size has been exceeded"

    @classmethod
    def as_refusal(cls) -> Refused:
        body = {"error": {"code": 500, "message": f"{cls.MESSAGE}.", "type": "server_error"}}
        return Refused(500, orjson.dumps(body), {"Content-Type": "application/json"})


class NonFinite(Exception):
    """A probe has confirmed non-finite logits."""


class FalseAlarm(Exception):
    """A reply was stopped, unsent, for a probe that found nothing wrong."""


class ClientGone(Exception):
    """The client hung up, or stopped reading."""
