"""Turns a request into the tokens that the server will see, with the server's own template."""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec

from policies.prompts.fingerprint import TEMPLATE_SWITCHES, CutPoints, Fingerprint, Json, text_of
from policies.prompts.tokens import Tokens, before_picture, common_prefix, has_picture, occurrences, pack
from proxy.llama.client import Llama, Refused, Unrenderable
from proxy.upstream.pictures import Pictures
from proxy.upstream.tokenizer import LocalTokenizer, PromptTokenizer

_MARK = "\u2042"  # starts no real message, so a variant parts from the prompt right where it stands
_USER: Json = {"role": "user", "content": _MARK}
_REPLY: Json = {"role": "assistant", "content": _MARK * 2}
_HEADER_TOKENS = 16  # at most this many lie between two messages' texts
_SEARCHED_CHARS = 96
_CONCURRENT_PROMPTS = 3


class Renderer:
    def __init__(self, llama: Callable[[], Llama], local: LocalTokenizer, media_marker: str | None) -> None:
        self._llama, self._pictures = llama, Pictures(llama, media_marker)
        self.tokenizer = PromptTokenizer(llama, local, self._pictures)
        self._encoded: deque[tuple[Tokens, int, bytes]] = deque(maxlen=_CONCURRENT_PROMPTS)  # the latest prefixes sent
        self._turnstile = asyncio.Semaphore(_CONCURRENT_PROMPTS)
        self._last_suffix: tuple[Json, str] | None = None

    async def render(self, chat: Json, fingerprint: Fingerprint | None = None) -> tuple[Tokens, CutPoints | None]:
        """The cut points need the fingerprint. Raises Refused for a prompt that the server will not render."""
        async with self._turnstile:
            if "messages" not in chat:
                ids = await self._llama().tokenize(chat["prompt"])
                tokens = pack(ids if min(ids, default=0) >= 0 else ())
                tail = max(0, len(tokens) - 1)
                return tokens, CutPoints(0, 0, 0, 0, tail, tail)
            text = await self._pictures.render(chat)
            suffix = await self._generation_suffix(chat)
            tokens = await self.tokenizer.tokenize(text)
            return tokens, await self._cut_points(
                fingerprint, chat, text, tokens, suffix
            ) if fingerprint and tokens else None

    async def as_prompt(self, tokens: Tokens, end: int) -> object:
        """`tokens[:end]` as the server takes it. Of a prompt that goes in chunks, only the new part is encoded."""
        earlier = (each for each in self._encoded if each[0] is tokens and each[1] <= end)
        _, start, encoded = max(earlier, key=lambda each: each[1], default=(tokens, 0, b""))
        if has_picture(new := tokens[start:end]):
            text, prompt = await self._pictures.spell(tokens[:end])
            if tokens[end - 1] < 0 or await self.tokenizer.tokenize(text, remember=False) != tokens[:end]:
                raise Unrenderable("a prompt cannot end there")
            return prompt
        encoded = b",".join(filter(None, (encoded, msgspec.json.encode(new.tolist())[1:-1])))
        self._encoded.append((tokens, end, encoded))
        return msgspec.Raw(b"[%b]" % encoded)

    async def delimiter(self, tokens: Tokens, start: int, at: int, end: int) -> tuple[int, str] | None:
        """Text that matches `tokens[start:end]` once, at `at` or just before. The server puts a checkpoint there."""
        span = tokens[start:end]
        for before, after in ((0, 4), (0, 16), (1, 4), (3, 4), (4, 16), (12, 16), (28, 32)):
            piece = tokens[max(0, at - before) : min(at + after, end)]
            if at - before >= start and piece and not has_picture(piece) and occurrences(piece, span) == 1:
                text = await self._llama().detokenize(piece)
                if await self._llama().tokenize(text, add_special=False) == piece.tolist():
                    return at - before, text
        return None

    async def _generation_suffix(self, chat: Json) -> str:
        """What ends a prompt but is missing once the reply is history, such as thinking tags."""
        switches = {name: chat[name] for name in TEMPLATE_SWITCHES if name in chat}
        if self._last_suffix is None or self._last_suffix[0] != switches:
            asked = await self._llama().render(switches | {"messages": [_USER]})
            answered = await self._llama().render(switches | {"messages": [_USER, _REPLY, _USER]})
            if self.tokenizer.boundary is None:
                await self.tokenizer.learn_boundary(answered.partition(_REPLY["content"])[2])
            self._last_suffix = switches, asked[common_prefix(asked, answered) :]
        return self._last_suffix[1]

    async def _cut_points(
        self, fingerprint: Fingerprint, chat: Json, text: str, tokens: Tokens, suffix: str
    ) -> CutPoints:
        async def position(chars: int) -> int:
            """One token early, since the token at a cut can merge with what follows it."""
            if chars >= len(text):
                return len(tokens) - 1
            start = await self.tokenizer.tokenize(text[:chars], remember=False)
            return before_picture(tokens, max(0, common_prefix(start, tokens) - 1))

        async def parting(variant: list[Json], otherwise: int) -> int:
            try:
                return await position(common_prefix(text, await self._pictures.render(chat | {"messages": variant})))
            except Refused:  # some templates insist on an order of roles
                return otherwise

        async def start_of(index: int) -> int:
            """A render costs the server milliseconds, so it is the fallback for a text that is not unique."""
            opening = text_of(messages[index].get("content")).strip()[:_SEARCHED_CHARS]
            if len(opening) > _SEARCHED_CHARS // 4 and text.count(opening) == 1:
                return await position(text.index(opening))
            return await parting([*messages[:index], messages[index] | {"content": _MARK}], 0)

        messages = chat["messages"]
        tail = await position(len(text.removesuffix(suffix)))
        preamble = await start_of(fingerprint.system_count) if fingerprint.messages else tail
        if len(fingerprint.messages) <= 1:
            return CutPoints(preamble, 0, preamble, preamble, tail, tail)
        last_message = self._before_header(tokens, await start_of(len(messages) - 1))
        last_user, next_user_turn = last_message, tail
        if 0 <= fingerprint.last_user < len(fingerprint.messages) - 1:
            at = await start_of(fingerprint.system_count + fingerprint.last_user) if fingerprint.last_user else preamble
            last_user = self._before_header(tokens, at)
            next_user_turn = min(tail, await parting([*messages, _REPLY, _USER], tail))
        return CutPoints(
            preamble, self._last_reply(messages, tokens, last_message), last_user, last_message, next_user_turn, tail
        )

    def _last_reply(self, messages: list[Json], tokens: Tokens, last_message: int) -> int:
        """Roughly: it counts back one boundary per message."""
        position = last_message
        for message in reversed(messages[:-1]):
            position = self._boundary_before(tokens, position - 1, 0)
            if message["role"] == "assistant":
                break
        return position

    def _before_header(self, tokens: Tokens, position: int) -> int:
        """So that the client's request still meets the message's header, where the server makes a checkpoint."""
        return self._boundary_before(tokens, position, max(0, position - _HEADER_TOKENS))

    def _boundary_before(self, tokens: Tokens, position: int, earliest: int) -> int:
        boundary = self.tokenizer.boundary[1] if self.tokenizer.boundary else None
        return next((i for i in range(position, earliest, -1) if tokens[i] == boundary), earliest)
