"""Command-line values that more than one command takes, or that need parsing."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from policies.prompts.profiles import Profile, parse_profile
from policies.views import Feature
from proxy.addresses import SERVER_PORTS, first_listening, listen_address, upstream_url

PROXY_PORT = 8081  # the default port of `usher serve`
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?")


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A click type made from a parser that raises ValueError with the cause.

    In an environment variable, commas separate several values.
    """

    envvar_list_splitter = ","

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Folder(click.Path):
    """A click path that expands `~` itself, since no shell does that for a path from a unit file or YAML."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(Path(value).expanduser(), param, ctx)


def size_in_bytes(text: str) -> int:
    """Parses a size into bytes. `64MiB`, `64M` and `64Mi` are binary, and `64MB` is decimal."""
    typed = text.strip().upper()
    if (match := _SIZE.fullmatch(typed)) is None or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 20GB")
    base = 1000 if typed.endswith("B") and not match[3] else 1024
    return int(float(match[1]) * base ** " KMGT".index(match[2] or " "))


def _feature(text: str) -> Feature:
    if (name := text.strip().lower()) not in set(Feature):
        raise ValueError(f"{text!r} is not one of {', '.join(Feature)}")
    return Feature(name)


def _key(text: str) -> str:
    if not text.strip().isprintable():
        raise ValueError("it holds a control character")
    return text.strip()


def _profile(path: str) -> Profile:
    try:
        return parse_profile(Path(path.strip()).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


URL = Parsed("url", upstream_url)
ADDRESS = Parsed("host:port", listen_address)
SIZE = Parsed("size", size_in_bytes)
FEATURE = Parsed("feature", _feature)
PROFILE = Parsed("file", _profile)
KEY = Parsed("key", _key)
FOLDER = Folder(file_okay=False, path_type=Path)


def usual_server() -> str:
    return first_listening(*SERVER_PORTS)


proxy_url = click.option(
    "--url",
    type=URL,
    default=lambda: first_listening(PROXY_PORT, *SERVER_PORTS),
    show_default="the first of the local ports 8081, 8080 and 9931 that is in use",
    envvar="USHER_URL",
    show_envvar=True,
    help="The proxy.",
)
