"""Which headers cross the proxy."""

import hashlib
from collections.abc import Mapping

from multidict import CIMultiDict

RESUME_HEADER = "X-Conversation-Id"  # names a stream that outlives its connection
_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer")
) | {"transfer-encoding", "upgrade"}
_CONSUMED = _HOP_BY_HOP | {"host", "content-length", "content-encoding", "expect"}


def for_upstream(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return _without(headers, _CONSUMED)


def for_client(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return _without(headers, _HOP_BY_HOP)


def credentials_of(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: _encodable(headers[name]) for name in ("Authorization", "X-Api-Key") if headers.get(name)}


def key_digest(credentials: Mapping[str, str]) -> str:
    """Returns a hash of the API key that llama-server would read from these headers."""
    key = (credentials.get("Authorization") or credentials.get("X-Api-Key", "")).removeprefix("Bearer ")
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _without(headers: Mapping[str, str], dropped: frozenset[str]) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    kept = (
        (name, value)
        for name, value in headers.items()
        if (lower := name.lower()) not in dropped and lower not in named
    )
    return CIMultiDict((name, _encodable(value)) for name, value in kept)


def _encodable(value: str) -> str:
    """Replaces a header value's bytes that are not UTF-8, since aiohttp reads such bytes but cannot write them."""
    return value if value.isascii() else value.encode(errors="replace").decode()
