"""Turns a request into the tokens that the server will see, with the server's own template."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable

import msgspec

from policies.prompts.echo import MARK, Guess
from policies.prompts.fingerprint import TEMPLATE_SWITCHES, CutPoints, Fingerprint, Json, text_of
from policies.prompts.tokens import Tokens, before_picture, common_prefix, has_picture, occurrences, pack
from proxy.llama.client import Llama, Refused, Unrenderable
from proxy.upstream.pictures import Pictures
from proxy.upstream.system_messages import merged
from proxy.upstream.tokenizer import LocalTokenizer, PromptTokenizer

_MARK = "\u2042"  # starts no real message, so a chat with this text diverges from the real one right at it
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
        """Returns the tokens of a request's prompt, and the positions at which a later prompt may diverge from it.

        For a chat the positions are None unless `fingerprint` is given. Raises Refused for a prompt that the server
        will not render.
        """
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

    async def render_guess(self, guess: Guess) -> tuple[Tokens, CutPoints]:
        """Tokenizes the prompt that a client is expected to send next, up to the first text that cannot be known yet.

        Returns the tokens, and the positions at which a real prompt may diverge from them. The position `tail` is the
        end of what every next prompt will share.
        """
        async with self._turnstile:
            assert isinstance(guess.source, dict)
            chat = {name: value for name, value in guess.source.items() if guess.has_tools or name != "tools"}
            try:
                text = await self._pictures.render(chat | {"messages": (messages := guess.messages)})
            except Refused:  # the real request will be refused too, and then have its system messages merged
                text = await self._pictures.render(chat | {"messages": (messages := merged(guess.messages))})
            texts = (text_of(message.get("content")) for message in reversed(guess.messages))
            marks = text.rsplit(MARK, len(list(itertools.takewhile(lambda each: each.endswith(MARK), texts))))
            if len(marks) == 1:
                raise Unrenderable("the template drops the next message")
            tokens = await self.tokenizer.tokenize(marks[0] + MARK)
            next_user_turn = tail = await self._position(marks[0], tokens)
            if messages[-1]["role"] == "tool":
                with contextlib.suppress(Refused):
                    later = await self._pictures.render(chat | {"messages": [*messages, _REPLY, _USER]})
                    next_user_turn = await self._position(text[: common_prefix(marks[0], later)], tokens)
            repeats = guess.held_tokens > tail - _HEADER_TOKENS and await self._ends_reply(tokens, guess.held_tokens)
            return tokens, CutPoints(0, 0, 0, await self._header(tokens, tail), next_user_turn, tail, repeats)

    async def _ends_reply(self, tokens: Tokens, position: int) -> bool:
        """Tells whether the token at `position` is the special token that ends a reply.

        That token is all that a slot lacks of the reply that it has generated.
        """
        boundary = self.tokenizer.boundary
        if (
            position >= len(tokens)
            or tokens[position] < 0
            or (boundary and boundary[1] in tokens[position - 4 : position])
        ):
            return False
        return await self.tokenizer.special_text(tokens[position]) is not None

    async def _position(self, start: str, tokens: Tokens) -> int:
        """Returns the index in a prompt's `tokens` at which `start`, a prefix of the prompt's text, ends.

        The index is one token early, since the token at a cut can merge with what follows. It is never inside a
        picture.
        """
        shared = common_prefix(await self.tokenizer.tokenize(start, remember=False), tokens)
        return before_picture(tokens, max(0, shared - 1))

    async def as_prompt(self, tokens: Tokens, end: int) -> object:
        """Returns `tokens[:end]` in the form that the server takes as a prompt.

        Of a prompt that is sent in chunks, only the new part is encoded each time.
        """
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
        """Finds a text for `message_delimiters` that makes the server checkpoint its state at or before token `at`.

        Returns the checkpoint's position, at most a few dozen tokens early, and a text whose tokens occur only at that
        position in `tokens[start:end]`. Returns None if there is no such text.
        """
        span = tokens[start:end]
        for before, after in ((0, 4), (0, 16), (1, 4), (3, 4), (4, 16), (12, 16), (28, 32)):
            piece = tokens[max(0, at - before) : min(at + after, end)]
            if at - before >= start and piece and not has_picture(piece) and occurrences(piece, span) == 1:
                text = await self._llama().detokenize(piece)
                if await self._llama().tokenize(text, add_special=False) == piece.tolist():
                    return at - before, text
        return None

    async def _generation_suffix(self, chat: Json) -> str:
        """Returns the text that the chat template puts at the end of a prompt but omits once the reply is history.

        An example is the tag that opens a thinking model's thoughts.
        """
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
            return len(tokens) - 1 if chars >= len(text) else await self._position(text[:chars], tokens)

        async def parting(variant: list[Json], otherwise: int) -> int:
            try:
                return await position(common_prefix(text, await self._pictures.render(chat | {"messages": variant})))
            except Refused:  # some templates insist on an order of roles
                return otherwise

        async def start_of(index: int) -> int:
            """Returns the token index in the prompt at which the text of the chat's message number `index` starts.

            The text is searched for. Only if it is short or not unique is the chat rendered again with another text in
            its place, to see where the two differ, since a rendering costs the server milliseconds.
            """
            opening = text_of(messages[index].get("content")).strip()[:_SEARCHED_CHARS]
            if len(opening) > _SEARCHED_CHARS // 4 and text.count(opening) == 1:
                return await position(text.index(opening))
            return await parting([*messages[:index], messages[index] | {"content": _MARK}], 0)

        messages = chat["messages"]
        tail = await position(len(text.removesuffix(suffix)))
        preamble = await start_of(fingerprint.system_count) if fingerprint.messages else tail
        if len(fingerprint.messages) <= 1:
            return CutPoints(preamble, 0, preamble, preamble, tail, tail)
        last_message = await self._header(tokens, await start_of(len(messages) - 1))
        last_user, next_user_turn = last_message, tail
        if 0 <= fingerprint.last_user < len(fingerprint.messages) - 1:
            at = await start_of(fingerprint.system_count + fingerprint.last_user) if fingerprint.last_user else preamble
            last_user = await self._header(tokens, at)
            next_user_turn = min(tail, await parting([*messages, _REPLY, _USER], tail))
        return CutPoints(
            preamble, self._last_reply(messages, tokens, last_message), last_user, last_message, next_user_turn, tail
        )

    def _last_reply(self, messages: list[Json], tokens: Tokens, last_message: int) -> int:
        """Estimates the token index at which a prompt's last assistant message starts.

        It counts back from the last message, one end-of-message token for each message.
        """
        position = self._boundary_before(tokens, last_message, 0)
        for message in reversed(messages[:-1]):
            position = self._boundary_before(tokens, position - 1, 0)
            if message["role"] == "assistant":
                break
        return position

    async def _header(self, tokens: Tokens, position: int) -> int:
        """Returns the token index at which a message's role header begins, given the `position` where its text starts.

        The server makes a checkpoint at that index. The header begins at the first special token after the token that
        ends the previous message, or else at that ending token.
        """
        end = self._boundary_before(tokens, position, max(0, position - _HEADER_TOKENS))
        for at in range(end + 1, min(end + 3, position + 1)):
            if tokens[at] >= 0 and await self.tokenizer.special_text(tokens[at]):
                return at
        return end

    def _boundary_before(self, tokens: Tokens, position: int, earliest: int) -> int:
        boundary = self.tokenizer.boundary[1] if self.tokenizer.boundary else None
        return next((i for i in range(position, earliest, -1) if tokens[i] == boundary), earliest)
