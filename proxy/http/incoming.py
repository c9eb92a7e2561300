"""A generation request, read and checked."""

import contextlib
from dataclasses import dataclass
from string import punctuation

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from policies.prompts.fingerprint import Json
from proxy import headers
from proxy.headers import RESUME_HEADER
from proxy.http import bodies
from proxy.http.dialects.base import Dialect, Prompt
from proxy.http.downstream import Downstream
from proxy.llama.client import NO_REUSE

_TEMPLATE_TOKENS = 1024  # more than a chat template adds by itself


@dataclass(slots=True)
class Incoming:
    request: web.BaseRequest
    dialect: Dialect
    body: bytes
    fields: Json
    share: bodies.Share
    downstream: Downstream
    prompt: Prompt | None = None  # None if it is not one well-formed prompt. The server then has the last word on it.
    unmerged: Json | None = None  # the chat form of what the client sent, if its system messages have been merged

    @property
    def target(self) -> str:
        return target_of(self.request)

    @property
    def headers(self) -> CIMultiDict[str]:
        sent = headers.for_upstream(self.request.headers)
        sent.popall("Accept-Encoding", None)  # the reply must stay readable to the proxy
        if self.downstream.is_resumable:
            sent.popall(RESUME_HEADER)  # the proxy keeps the stream, and stops the server by hanging up
        if self.is_stream:
            sent.update(NO_REUSE)
        return sent

    @property
    def model(self) -> str:
        model = self.fields.get("model")
        return model if isinstance(model, str) else ""

    @property
    def is_stream(self) -> bool:
        return self.fields.get("stream") is True

    @property
    def refuses_cache(self) -> bool:
        return self.fields.get("cache_prompt") is False

    @property
    def client_slot(self) -> int | None:
        slot = bodies.integer(self.fields, "id_slot") if self.dialect.can_be_pinned else None
        return None if slot == -1 else slot

    @property
    def width(self) -> int:
        """The number of the server's slots that the request takes, one for each reply it asks for, or 0 if unknown."""
        choices = max(1, bodies.integer(self.fields, "n_cmpl", "n") or 1) if self.dialect.can_be_pinned else 1
        return choices if self.prompt is not None else 0

    @property
    def max_tokens(self) -> int | None:
        limit = bodies.integer(self.fields, "n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")
        return limit if limit is not None and limit >= 0 else None

    @property
    def stops_on_punctuation(self) -> bool:
        """True if one of the request's stop words is a single punctuation mark, alone or repeated.

        A model whose output has become NaN may repeat such a mark, so its reply could seem to end normally on that
        word.
        """
        stop = self.fields.get("stop") or self.fields.get("stop_sequences")
        words = stop if isinstance(stop, list) else [stop]
        return any(isinstance(word, str) and len(set(word)) == 1 and word[0] in punctuation for word in words)

    @property
    def bound_tokens(self) -> int:
        """An upper bound on the prompt's tokens, from the body's size: a token has at least one byte."""
        return len(self.body) + _TEMPLATE_TOKENS

    @property
    def lora(self) -> str:
        lora = self.fields.get("lora") if self.dialect.can_be_pinned else None
        return msgspec.json.encode(lora, order="sorted").decode() if lora else ""

    def read_prompt(self) -> None:
        with contextlib.suppress(TypeError, KeyError, AttributeError, IndexError):
            self.prompt = self.dialect.prompt(self.fields)
        if self.prompt is not None and self.refuses_cache:
            self.prompt = Prompt(self.prompt.fingerprint)  # the server recomputes it all, so a prefill is wasted


def target_of(request: web.BaseRequest) -> str:
    """Returns the request's path and query alone, so that a host named in it never decides where it goes."""
    return "/" + request.rel_url.raw_path_qs.removeprefix("/")
