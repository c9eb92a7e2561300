"""Parses the addresses that people type, and probes ports on loopback."""

import socket

from yarl import URL

SERVER_PORTS = (8080, 9931)  # llama-server's default port, and the one that it has announced as its next


def upstream_url(text: str) -> str:
    """Turns a server address that a user typed into the server's root URL, or raises ValueError if it is malformed.

    The text may lack a scheme, and may end in `/` or `/v1`.
    """
    typed = text.strip()
    try:
        url = URL(typed if "://" in typed else f"http://{typed}")
    except ValueError as error:
        raise ValueError(f"{text!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or " " in typed:
        raise ValueError(f"{text!r} is not a URL such as http://127.0.0.1:8080")
    if url.user or url.query_string or url.fragment:
        raise ValueError("the URL must not hold a user name, a query or a fragment")
    return str(url.origin()) + url.raw_path.rstrip("/").removesuffix("/v1")


def listen_address(text: str) -> tuple[str, int]:
    """Parses `HOST:PORT`, `[::1]:PORT`, `:PORT` or `PORT` into a host and a port. The host defaults to loopback."""
    host, _, port = text.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8081")
    return host.strip("[]") or "127.0.0.1", int(port)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Tells whether anything accepts connections on this port of 127.0.0.1."""
    with socket.socket() as probe:
        probe.settimeout(0.5)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def first_listening(*ports: int) -> str:
    """Returns `http://127.0.0.1:PORT` for the first of `ports` on which something listens, or else for the first."""
    return f"http://127.0.0.1:{next(filter(is_listening, ports), ports[0])}"


def url_of(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
