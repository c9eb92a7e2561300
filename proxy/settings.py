"""The settings of `usher run` or `usher serve`. The options in `commands/serve` give the defaults and the help."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

from policies.flags.settings import ServerSettings
from policies.prompts.profiles import Profile
from policies.views import Feature


@dataclass(frozen=True, slots=True)
class Front:
    """How clients reach the proxy."""

    hosts: tuple[str, ...]  # a path that ends in .sock is a Unix socket
    port: int
    prefix: str = ""
    tls: ssl.SSLContext | None = None
    reuses_port: bool = False
    is_drop_in: bool = False  # the proxy stands in for the server, so it answers as the server would


@dataclass(frozen=True, slots=True)
class Settings:
    upstream: tuple[str, ...]
    front: Front
    upstream_api_key: str | None = field(repr=False)
    ubatch: int
    tokenizer: str | None
    slot_dir: Path | None
    slot_dir_size: int
    write_budget: int
    profile: tuple[Profile, ...]
    without: tuple[Feature, ...]
    keep_alive: float
    show_prompt_text: bool
    max_body_size: int
    max_buffered: int
    max_nesting: int
    max_queue: int
    max_conversations: int
    client_timeout: float
    stall_timeout: float
    drain_timeout: float
    save_timeout: float
    server: ServerSettings | None = field(default=None, repr=False)  # the server's settings, if the proxy starts it
    closes_slot_routes: bool = False  # the user's own server command has no --slot-save-path
