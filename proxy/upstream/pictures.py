"""Handles pictures in a prompt. Each is a name in the prompt's text, and a run of one negative number in its tokens."""

import hashlib
import itertools
import re
from collections.abc import Callable

from cachetools import LRUCache

from policies.prompts.fingerprint import Json
from policies.prompts.tokens import Tokens, pack
from proxy.llama.client import Llama, Unrenderable

_KEPT_BYTES = 256 * 2**20
_STAND_IN: Json = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


class Pictures:
    def __init__(self, llama: Callable[[], Llama], marker: str | None) -> None:
        """Creates the helper that renders and tokenizes prompts with pictures, and that remembers the pictures' data.

        `marker` is the text that the server puts in a picture's place. It is None on builds that do not tell their
        marker, and those cannot save a picture either.
        """
        self._llama, self._marker = llama, marker
        # Each picture's data and its number of tokens, by its name.
        self._known: LRUCache[int, tuple[str, int]] = LRUCache(_KEPT_BYTES, lambda known: len(known[0]))

    async def render(self, chat: Json) -> str:
        """Returns the prompt text that the server's chat template makes of a chat, with a short hash for each picture.

        The hash is the picture's name. It follows the marker text that the server puts in the picture's place.
        """
        names: list[int] = []
        messages = [await self._without_data(message, names) for message in chat["messages"]]
        text = await self._llama().render(chat | {"messages": messages})
        if not names:
            return text
        first, *rest = text.split(self._marker)
        if len(rest) != len(names):
            raise Unrenderable("the template drops a picture")
        return first + "".join(f"{self._marker}{name:08x}{part}" for name, part in zip(names, rest, strict=True))

    def are_in(self, text: str) -> bool:
        return bool(self._marker and self._marker in text)

    async def tokenize(self, text: str, *, add_special: bool) -> Tokens:
        """Returns the tokens of a prompt text in which each picture is a marker followed by the picture's hash.

        A picture becomes its negated hash, repeated once for each token that the picture takes. As on the server, the
        text between two pictures is tokenized alone.
        """
        first, *rest = re.split(rf"{re.escape(self._marker or '')}([0-9a-f]{{8}})", text)
        tokens = pack(await self._llama().tokenize(first, add_special=add_special))
        for name, part in zip((int(name, 16) for name in rest[::2]), rest[1::2], strict=True):
            tokens += pack([-name]) * self._get(name)[1] + pack(await self._llama().tokenize(part, add_special=False))
        return tokens

    async def spell(self, tokens: Tokens) -> tuple[str, Json]:
        """Turns tokens in which negative numbers stand for pictures back into text, and returns that in two forms.

        The first is a text that names each picture by its hash. The second is a prompt for the server, which holds text
        and the pictures' data, since the server takes no tokens beside pictures.
        """
        named, plain, data = "", "", list[str]()
        start = len(await self._llama().tokenize(""))
        for name, run in itertools.groupby(tokens[start:], lambda token: max(0, -token)):
            if name:
                picture, size = self._get(name)
                count = len(list(run)) // size
                named, plain = named + f"{self._marker}{name:08x}" * count, plain + f"{self._marker}" * count
                data += [picture] * count
            else:
                text = await self._llama().detokenize(list(run))
                named, plain = named + text, plain + text
        return named, {"prompt_string": plain, "multimodal_data": data}

    async def _without_data(self, message: Json, names: list[int]) -> Json:
        content = message.get("content")
        if not isinstance(content, list) or all("text" in part or "refusal" in part for part in content):
            return message
        parts = []
        for part in content:
            if is_picture := "text" not in part and "refusal" not in part:
                names.append(await self._learn(part))
            parts.append(_STAND_IN if is_picture else part)
        return message | {"content": parts}

    async def _learn(self, part: Json) -> int:
        url = source.get("url") if isinstance(source := part.get("image_url"), dict) else None
        if not self._marker or not isinstance(url, str) or not url.startswith("data:image/"):
            raise Unrenderable("only the server can read this part")
        data = url.partition(",")[2]
        name = int.from_bytes(hashlib.sha256(data.encode()).digest()[:4]) % (2**31 - 1) + 1
        if len(data) > _KEPT_BYTES:
            raise Unrenderable("the picture is too large to keep in memory")
        self._known[name] = self._known.get(name) or (data, await self._count(part))
        return name

    async def _count(self, part: Json) -> int:
        llama, alone = self._llama(), {"messages": [{"role": "user", "content": [part]}]}
        before, _, after = (await llama.render(alone)).partition(self._marker or "")
        around = len(await llama.tokenize(before)) + len(await llama.tokenize(after, add_special=False))
        if (size := await llama.count_tokens("/v1/chat/completions/input_tokens", alone) - around) <= 0:
            raise Unrenderable("the server does not count pictures")
        return size

    def _get(self, name: int) -> tuple[str, int]:
        if name not in self._known:
            raise Unrenderable("the picture is no longer in memory")
        return self._known[name]
