"""What is particular to a client, as data. The built-in profiles are the files in `clients/`."""

import codecs
import itertools
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal

import msgspec

from policies.prompts.compaction import Compaction, Marker
from policies.prompts.echo import Stopped
from policies.prompts.fingerprint import Json, text_of

KeepAlive = Literal["event", "comment", "none"]
_MARKER_REACH = 2000  # characters searched for a side request's marker


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    user_agent: tuple[str, ...] = ()
    conversation_headers: tuple[str, ...] = ()
    parent_headers: tuple[str, ...] = ()
    sub_agent_headers: tuple[str, ...] = ()
    side_headers: dict[str, tuple[str, ...]] = {}
    side_prompts: tuple[str, ...] = ()
    side_system_prompts: tuple[str, ...] = ()
    keep_alive: KeepAlive | None = None
    openings: tuple[str, ...] = ()
    side_openings: tuple[str, ...] = ()
    summary_headers: dict[str, tuple[Marker, ...]] = {}
    summary_prompts: tuple[Marker, ...] = ()
    compaction: Compaction | None = None
    stopped_reply: Stopped | None = None
    reminders: tuple[tuple[Marker, Marker], ...] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,32}", self.name):
            raise ValueError("`name` takes 1 to 32 letters, digits, dots, hyphens and underscores")


@dataclass(frozen=True, slots=True)
class Hints:
    conversation: int | None = None
    parent: int | None = None
    is_side: bool = False
    is_known_client: bool = False  # the client has its own profile, so `is_side` is more than a guess
    is_summary: bool = False  # the request asks for a summary, which will replace the history
    compaction: Compaction | None = None
    stopped_reply: Stopped | None = None


def parse_profile(data: bytes) -> Profile:
    """Returns a client's profile, which describes how that client behaves, parsed from TOML in UTF-8 or UTF-16.

    Raises ValueError with the cause if the profile is invalid.
    """
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None
    fields = tomllib.loads("\n".join(text.splitlines()))
    return msgspec.convert(fields, Profile)


def built_in_profiles() -> list[Profile]:
    """Returns the descriptions of known clients that ship with the proxy, read from the TOML files in `clients/`.

    The one named `other` comes last, since it is for every client that matches no other.
    """
    paths = sorted(files("policies").joinpath("clients").iterdir(), key=lambda p: (p.name == "other.toml", p.name))
    return [parse_profile(path.read_bytes()) for path in paths]


def profile_for(headers: Mapping[str, str], profiles: Sequence[Profile], chat: Json | None = None) -> Profile:
    """Returns the profile of the client that sent a request, going by its user agent, else headers, else text.

    If none matches, it returns the last of the profiles. `headers` must ignore the case of names.
    """
    agent = headers.get("user-agent", "").lower()
    by_agent = (p for p in profiles if any(_names_agent(part.lower(), agent) for part in p.user_agent))
    by_header = (p for p in profiles if any(name in headers for name in p.conversation_headers))
    by_text = (p for p in profiles if chat and (_opens_with(p.openings, chat) or _opens_side_request(p, chat)))
    return next(by_agent, None) or next(by_header, None) or next(by_text, profiles[-1])


def read_hints(profile: Profile, headers: Mapping[str, str], chat: Json | None) -> Hints:
    def first(names: tuple[str, ...]) -> str | None:
        return next((headers[name] for name in names if headers.get(name)), None)

    def is_marked(marks: dict[str, tuple[str, ...]]) -> bool:
        return any(mark in headers.get(name, "") for name, texts in marks.items() for mark in texts)

    own, parent = first(profile.conversation_headers), first(profile.parent_headers)
    if sub_agent := first(profile.sub_agent_headers):
        own, parent = f"{own}/{sub_agent}", own
    return Hints(
        conversation=hash(own) if own else None,
        parent=hash(parent) if parent else None,
        is_side=is_marked(profile.side_headers) or (chat is not None and _reads_like_side_request(profile, chat)),
        is_known_client=profile.name != "other",
        is_summary=is_marked(profile.summary_headers) or (chat is not None and _asks_for_summary(profile, chat)),
        compaction=profile.compaction,
        stopped_reply=profile.stopped_reply,
    )


def _asks_for_summary(profile: Profile, chat: Json) -> bool:
    """True if a chat request asks for a summary of the history, going by the phrases that its client is known to use.

    The phrases are matched against the start of the last content part of the first message, and of the last user
    message.
    """
    starts = tuple(each.lower() for each in profile.summary_prompts)
    last_users = itertools.islice((each for each in reversed(chat["messages"]) if each["role"] == "user"), 1)
    contents = (message.get("content") for message in (*chat["messages"][:1], *last_users))
    texts = (text_of(content[-1:] if isinstance(content, list) else content) for content in contents)
    return any(text[:_MARKER_REACH].lstrip().lower().startswith(starts) for text in texts)


def _names_agent(part: str, agent: str) -> bool:
    return agent.startswith(part[1:]) if part.startswith("^") else part in agent


def _first_texts(chat: Json) -> list[str]:
    return [text_of(message.get("content"))[:_MARKER_REACH].lower() for message in chat["messages"][:2]]


def _opens_with(openings: tuple[str, ...], chat: Json) -> bool:
    starts = tuple(opening.lower() for opening in openings)
    return bool(starts) and any(text.lstrip().startswith(starts) for text in _first_texts(chat))


def _opens_side_request(profile: Profile, chat: Json) -> bool:
    """True if a chat starts like one of its client's automatic side requests, such as the one for a chat title.

    It must also have at most two messages and no tools. A chat that only quotes such a prompt, or goes on after it, is
    a person's own.
    """
    return len(chat["messages"]) <= 2 and not chat.get("tools") and _opens_with(profile.side_openings, chat)


def _reads_like_side_request(profile: Profile, chat: Json) -> bool:
    if _opens_side_request(profile, chat):
        return True
    texts = _first_texts(chat)
    if any(marker.lower() in text for marker in profile.side_system_prompts for text in texts[:1]):
        return True
    return not chat.get("tools") and any(marker.lower() in text for marker in profile.side_prompts for text in texts)
