"""One generation request, from its parsed body to its last byte."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import replace

import orjson

from policies.calls import Answered, Failed, Prefilled
from policies.commands import Send
from policies.events import Request
from policies.prompts.fingerprint import Json, text_of
from policies.prompts.profiles import profile_for, read_hints
from policies.prompts.repetition import REPLAYED_TOKENS
from policies.prompts.tokens import Tokens, pack
from policies.views import Party, Verdict
from proxy import headers
from proxy.errors import Code, ProxyError
from proxy.http.dialects.base import COMMENT, Reply
from proxy.http.incoming import Incoming
from proxy.http.own_prefill import OwnPrefill
from proxy.http.passthrough import relay
from proxy.http.relay import Relay
from proxy.http.relay_meter import RelayMeter
from proxy.http.server_headers import server_headers
from proxy.llama.client import POOL_OVERFLOW, Refused, ServerError, Unreachable
from proxy.telemetry.logs import warn_once
from proxy.telemetry.trace import Trace
from proxy.upstream.connection import Connection
from proxy.upstream.fleet import Fleet, RoutedClient
from proxy.upstream.upstream import Upstream

_FIRST_WORDS_CHARS = 60
_OVERFLOW = orjson.dumps({"error": {"code": 500, "message": f"{POOL_OVERFLOW}.", "type": "server_error"}})


class Exchange(RoutedClient):
    def __init__(self, incoming: Incoming, fleet: Fleet, trace: Trace) -> None:
        super().__init__(trace, incoming.model, incoming.request.query)
        self._incoming, self._fleet, self._downstream = incoming, fleet, incoming.downstream
        self._credentials = headers.credentials_of(incoming.request.headers)
        self._chat = incoming.prompt.chat if incoming.prompt else None
        self._profile = profile_for(
            incoming.request.headers, fleet.settings.profile, self._chat if self._is_chat else None
        )
        self._rendered: tuple[Connection, Tokens] | None = None
        self._relay: Relay | None = None
        self._own_prefill = OwnPrefill(incoming)
        self._downstream.own_headers = self._own_headers
        trace.client = self._profile.name

    async def run(self) -> None:
        """Serves a text generation request to its end: picks a server, forwards the request and relays the reply.

        Raises Refused for the server's own error, and ProxyError for the proxy's.
        """
        keeping_alive = self._start_keep_alive()
        try:
            upstreams = await self.upstreams()
            verdict = await self._fleet.run(self._request(upstreams), self, upstreams)
        finally:
            self._own_prefill.stop()
            if keeping_alive is not None:
                keeping_alive.cancel()
        if verdict is not None:
            await self._send_remainder(verdict)

    async def upstreams(self) -> list[Upstream]:
        return await self._fleet.serving(self.model, self._credentials)

    async def only_relay(self, upstream: Upstream) -> None:
        incoming, trace = self._incoming, self.trace
        meter = RelayMeter(incoming.dialect, trace, self._fleet.driver.view(trace))
        try:
            trace.status = await relay(incoming.request, incoming.body, upstream, self._downstream, meter.see)
            trace.result = "relayed"
        except Unreachable as error:
            if self._downstream.has_content:
                raise ProxyError(Code.UPSTREAM_DOWN, f"lost llama-server ({error})") from None
            trace.is_relayed = False
            raise
        finally:
            meter.finish()

    async def forward(self, command: Send, connection: Connection) -> Answered | Failed:
        driver = self._fleet.driver
        self._relay = Relay(self._incoming, command, driver, self.trace, self._own_prefill)
        return await self._relay.run(connection.llama)

    async def count(self, connection: Connection) -> int:
        incoming, tokens = self._incoming, await self._tokens(connection)
        return len(tokens) or await incoming.dialect.count(connection.llama, incoming.request.path, incoming.fields)

    def answered_so_far(self) -> Answered | None:
        return self._relay.so_far() if self._relay else Answered()

    async def accepts_rendering(self, tokens: Tokens, connection: Connection) -> bool:
        dialect, is_checked = self._incoming.dialect, self._rendered == (connection, tokens)
        self._rendered = connection, pack() if dialect.name in connection.unrenderable_routes else tokens
        if dialect.count_route is not None and self._rendered[1] and not is_checked:
            with contextlib.suppress(Refused):  # older builds cannot count, and are checked by their answer
                self._check_rendering(await connection.llama.count_tokens(dialect.count_route, self._incoming.fields))
        return bool(self._rendered[1])

    async def tokens_to_replay(self, connection: Connection, run: int | None) -> Tokens:
        llama, tokens = connection.llama, await self._tokens(connection)
        if not tokens and self._incoming.dialect.name == "completion":
            tokens = pack(await llama.tokenize(self._incoming.fields["prompt"]))
        if not tokens or self._relay is None:
            return pack()
        reply = "".join(self._relay.pieces[: run and run + 2])
        tokens = (tokens + pack(await llama.tokenize(reply, add_special=False)))[: connection.context_tokens - 3]
        tokens = pack(token for token in tokens[-REPLAYED_TOKENS:] if token >= 0) if run else tokens
        # Add a last token that breaks the run, since older builds abort on a prompt that the slot holds to its end.
        return tokens + pack([int(tokens[-1] == 0)])

    def clear_run(self, run: int) -> None:
        if self._relay is not None:
            self._relay.clear_run(run)

    def prefill_progressed(self, reused: int, held: int) -> None:
        if self._rendered is not None:
            self._own_prefill.show(self._rendered[0].llama, len(self._rendered[1]), reused, held)

    def prefill_ended(self, result: Prefilled) -> None:
        self._own_prefill.count(result.prefilled_tokens, result.seconds)

    @property
    def _is_chat(self) -> bool:
        return self._chat is not None and "messages" in self._chat

    @property
    def _client(self) -> str:
        """A text that tells one client program from another: its API key's hash, its API format and its user agent."""
        agent = self._incoming.request.headers.get("User-Agent", "")[:100]
        return f"{self.trace.owner} {self._incoming.dialect.name} {agent}"

    def _request(self, upstreams: list[Upstream]) -> Request:
        incoming, prompt = self._incoming, self._incoming.prompt
        chat = (incoming.unmerged or self._chat) if self._is_chat else None
        self.trace.owner = self._fleet.owner_of(incoming.request.headers)
        last = chat["messages"][-1].get("content") if chat and chat["messages"] else ""
        if chat and self._fleet.settings.show_prompt_text:
            self.trace.first_words = _first_words(chat)
        return Request(
            owner=self.trace.owner,
            model=self._fleet.model_key(upstreams[0], self.model),
            fingerprint=prompt.fingerprint if prompt else None,
            source=self._chat,
            hints=read_hints(self._profile, incoming.request.headers, chat),
            task=text_of(last[-1:] if isinstance(last, list) else last),  # reminders come first, as parts of their own
            party=Party(self._client, self._profile.name),
            messages=chat["messages"] if chat else None,
            usual_echo=replace(incoming.dialect.usual_echo, reminders=self._profile.reminders),
            is_stream=incoming.is_stream,
            refuses_cache=incoming.refuses_cache,
            lora=incoming.lora,
            client_slot=incoming.client_slot,
            can_be_pinned=incoming.dialect.can_be_pinned,
            width=incoming.width,
            max_tokens=incoming.max_tokens,
            bound_tokens=incoming.bound_tokens,
        )

    async def _send_remainder(self, verdict: Verdict) -> None:
        if verdict is Verdict.NON_FINITE:
            message = "the model produced non-finite logits (NaN), so its output was garbage"
            raise ProxyError(Code.NON_FINITE_LOGITS, message)
        if verdict is Verdict.OVERFLOW:
            raise (self._relay and self._relay.refusal) or Refused(500, _OVERFLOW, {"Content-Type": "application/json"})
        assert self._relay is not None
        if self._relay.refusal is not None:
            raise self._relay.refusal
        remainder, reply = self._relay.remainder, self._relay.reply
        assert remainder is not None
        if reply.prompt_tokens is not None:
            self._check_rendering(reply.prompt_tokens)
        await self._note_divergence()
        self.trace.status, self.trace.result = 200, "upstream_error" if reply.error else "answered"
        if remainder.is_whole_body:
            await self._downstream.send(200, remainder.headers, remainder.data)
        else:
            await self._downstream.open(200, remainder.headers)
            await self._downstream.write(remainder.data)
        await self._downstream.end()

    async def _tokens(self, connection: Connection) -> Tokens:
        """Returns the tokens of the request's prompt, and has the server apply its chat template first if need be.

        The result is empty if the proxy cannot reproduce the prompt that the server will see.
        """
        if self._chat is not None and (self._rendered is None or self._rendered[0] is not connection):
            with contextlib.suppress(Refused):
                await self.accepts_rendering((await connection.renderer.render(self._chat))[0], connection)
        return self._rendered[1] if self._rendered and self._rendered[0] is connection else pack()

    def _check_rendering(self, server_count: int) -> None:
        if self._rendered is None or self._rendered[0] is not self.connection:
            return
        (connection, tokens), dialect = self._rendered, self._incoming.dialect
        if len(tokens) in (0, server_count):
            return
        self._rendered = connection, pack()
        if dialect.count_route is not None:
            if self._relay is not None and self._relay.reply.is_finished:  # the next check would be late too
                connection.unrenderable_routes.add(dialect.name)
            why = "the server renders it differently, so such requests are only forwarded"
            warn_once("cannot reproduce a prompt", dialect.name, route=dialect.name, why=why)
        elif connection.renderer.tokenizer.is_local:
            connection.renderer.tokenizer.distrust_local()

    async def _note_divergence(self) -> None:
        parts, connection = self.trace.job.divergence, self.connection
        if parts is not None and connection is not None and self._fleet.settings.show_prompt_text:
            with contextlib.suppress(ServerError):
                texts = [await connection.llama.detokenize([t for t in part if t >= 0]) for part in parts]
                self.trace.divergence_text = dict(zip(("before", "was", "now"), texts, strict=True))

    def _own_headers(self) -> dict[str, str]:
        job = self._fleet.driver.view(self.trace)
        own = {} if job.conversation is None else {"X-Usher-Conversation": str(job.conversation)}
        if job.is_queued or job.reason is None:
            return own | ({"X-Usher-Reason": "queued"} if self.connection else {})
        return own | {"X-Usher-Reason": job.reason, "X-Usher-Slot": "unknown" if job.slot is None else str(job.slot)}

    def _start_keep_alive(self) -> "asyncio.Task[None] | None":
        dialect, interval_s = self._incoming.dialect, self._fleet.settings.keep_alive
        kind = self._profile.keep_alive or dialect.keep_alive_for(self._incoming.request.headers)
        if not self._incoming.is_stream or not interval_s or kind == "none":
            return None

        def event() -> bytes:
            # The relay may hold the server's first events back, and the client has then seen none of them.
            seen = self._relay.reply if self._relay and self._downstream.has_content else Reply()
            return dialect.keep_alive_event(seen) if kind == "event" else COMMENT

        return asyncio.create_task(self._downstream.keep_alive(interval_s, event, self._early_headers))

    async def _early_headers(self) -> Mapping[str, str] | None:
        """Returns the HTTP headers with which a client's stream may be opened before the server has answered.

        Returns None while the server might still refuse the request: an oversized prompt must get its 400, on which
        agents compact. Only the prompt's size is tested, since the API key was checked before the request was given to
        a server.
        """
        if self._relay is not None and self._relay.accepted_headers is not None:
            return self._relay.accepted_headers
        if (connection := self.connection) is not None and self._incoming.prompt is not None:
            with contextlib.suppress(ServerError):
                if await self.count(connection) < connection.context_tokens:
                    return await server_headers(connection.llama, self._incoming.request)
        return None


def _first_words(chat: Json) -> str:
    """Returns the first few words of a chat's first user message, to label the conversation on the status page.

    Only the message's last part is read, since agents put their own reminders in the parts before it.
    """
    content = next((message.get("content") for message in chat["messages"] if message["role"] == "user"), "")
    return " ".join(text_of(content[-1:] if isinstance(content, list) else content)[:400].split())[:_FIRST_WORDS_CHARS]
