"""Tokenizes rendered prompts: locally if a tokenizer agrees with the server's, and only the part that is new."""

import asyncio
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from policies.prompts.tokens import Tokens, common_prefix, pack
from proxy.llama.client import Llama
from proxy.telemetry.logs import warn_once
from proxy.upstream.pictures import Pictures

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

_REMEMBERED_CHARS = 8_000_000
_REMEMBERED_PROMPTS = 16
_SAMPLE = "def f(x):\n\treturn  x**2  # 12345.678, naïve 日本語 🦙\r\n\n\n    It's a <b>test</b>. "


class LocalTokenizer:
    """The tokenizer that `--tokenizer` names. It is loaded in the background, since a download can be slow or fail."""

    def __init__(self, source: str | None) -> None:
        self._source = source
        self.compiled: CompiledTokenizer | None = None

    def load(self) -> None:
        if self._source is None:
            return
        from tokenizers import Tokenizer

        path = Path(self._source).expanduser()
        try:
            if path.exists() or path.is_absolute() or path.suffix == ".json":
                tokenizer = Tokenizer.from_file(path / "tokenizer.json" if path.is_dir() else path)
            else:
                tokenizer = Tokenizer.from_pretrained(self._source)
            tokenizer.truncation = tokenizer.padding = None
            self.compiled = tokenizer.compile()
        except Exception as error:  # the library and the hub raise many kinds
            warn_once("using the server's tokenizer", "", why=f"--tokenizer {self._source} did not load: {error}")


class PromptTokenizer:
    def __init__(self, llama: Callable[[], Llama], local: LocalTokenizer, pictures: Pictures) -> None:
        self._llama, self._pictures = llama, pictures
        self._local = local
        self._local_agrees: bool | None = None
        self._start: list[int] = []  # what the server puts before every prompt
        self._special_texts: dict[int, str | None] = {}  # by token
        self._recent: deque[tuple[str, Tokens]] = deque(maxlen=_REMEMBERED_PROMPTS)
        self.boundary: tuple[str, int] | None = None  # the special token that ends a message

    @property
    def is_local(self) -> bool:
        return bool(self._local_agrees)

    async def learn_boundary(self, between_messages: str) -> None:
        """Finds and stores the special token that ends a message, given the chat template's text between two messages.

        A tokenizer never merges text across a special token, so the text after that token can be tokenized alone.
        """
        for token in (await self._llama().tokenize(between_messages, add_special=False))[:2]:
            if text := await self.special_text(token):
                self.boundary = text, token
                return

    async def special_text(self, token: int) -> str | None:
        """Returns the text of a special token, or None for a token of ordinary text."""
        if token not in self._special_texts:
            text = await self._llama().detokenize([token])
            as_text = text.strip() and await self._llama().tokenize(text, add_special=False, parse_special=False)
            self._special_texts[token] = text if as_text and as_text != [token] else None
        return self._special_texts[token]

    async def tokenize(self, text: str, *, remember: bool = True) -> Tokens:
        if self._local.compiled is not None and self._local_agrees is None:
            await self._check_local(text)
        known, rest = self._split(text)
        compiled = self._local.compiled
        if self._pictures.are_in(rest):
            tokens = known + await self._pictures.tokenize(rest, add_special=not known)
        elif compiled is not None and self._local_agrees:
            new = await asyncio.to_thread(lambda: pack(compiled.encode_batch([rest], add_special_tokens=False)[0].ids))
            tokens = (known or pack(self._start)) + new
        else:
            tokens = known + pack(await self._llama().tokenize(rest, add_special=not known))
        if remember and self.boundary and text.count(self.boundary[0]) == tokens.count(self.boundary[1]):
            self._recent.append((text, tokens))
            while sum(len(each) for each, _ in self._recent) > _REMEMBERED_CHARS:
                self._recent.popleft()
        return tokens

    def distrust_local(self) -> None:
        self._local_agrees = False
        self._recent.clear()
        warn_once("using the server's tokenizer", "", why="--tokenizer gives other tokens than the server's model")

    def _split(self, text: str) -> tuple[Tokens, str]:
        """Splits `text` into a start whose tokens are known from a recent prompt, and the rest that must be tokenized.

        Returns those tokens and the remaining text. The split is at the last end of a message that both prompts share.
        """
        if self.boundary is None or not self._recent:
            return pack(), text
        shared, tokens = max(((common_prefix(old, text), tokens) for old, tokens in self._recent), key=lambda m: m[0])
        mark, token = self.boundary
        cut = text.rfind(mark, 0, shared)
        if cut <= 0:
            return pack(), text
        position = -1
        for _ in range(text.count(mark, 0, cut) + 1):
            position = tokens.index(token, position + 1)
        return tokens[:position], text[cut:]

    async def _check_local(self, first_prompt: str) -> None:
        assert self._local.compiled is not None
        sample = first_prompt[:4000] + _SAMPLE + first_prompt[-4000:]
        self._start = await self._llama().tokenize("")
        encoding = await asyncio.to_thread(self._local.compiled.encode, sample, add_special_tokens=False)
        if [*self._start, *encoding.ids] == await self._llama().tokenize(sample):
            self._local_agrees = True
        else:
            self.distrust_local()
