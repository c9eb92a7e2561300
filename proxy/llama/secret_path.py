"""Hides routes on the private port of a server that the proxy starts, behind a path that only the proxy knows.

The secret is part of the server's `--api-prefix`. It travels in the environment, which other users cannot read and
which a router hands on to its models.

The server reads a route as a regular expression, unless the route has a parameter, as `/slots/:id_slot` has. So under
the prefix `/SECRET|` all other routes stay where they are, with the same rules for keys, and the slot routes need that
very text before them. Without the bar, every route needs the secret.
"""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote

from yarl import URL

VARIABLE = "LLAMA_ARG_API_PREFIX"
_SECRET = re.compile(r"/usher-[0-9a-f]{32}\|?")


@dataclass(slots=True)
class SecretPath:
    """The secret prefix of one server's routes. An empty text hides nothing.

    All clients of a server share one instance, since the text is emptied if the server ignores it.
    """

    text: str = field(default="", repr=False)

    @classmethod
    def new(cls, *, hides_all: bool) -> Self:
        return cls(f"/usher-{secrets.token_hex(16)}{'' if hides_all else '|'}")

    @classmethod
    def found_in(cls, environment: Mapping[str, str]) -> Self:
        return cls(found[0] if (found := _SECRET.match(environment.get(VARIABLE, ""))) else "")

    def base_for(self, url: str, method: str, target: str) -> str:
        """Returns the base URL for a request to the server, with a secret path prefix if the request's route needs it.

        The prefix hides routes from everyone but the proxy. `url` is the server's URL, with the user's own prefix.
        """
        is_slot_action = method == "POST" and target.startswith("/slots/")
        if not self.text or (self.text.endswith("|") and not is_slot_action):
            return url
        origin = str(URL(url).origin())
        return origin + quote(self.text) + url.removeprefix(origin)
