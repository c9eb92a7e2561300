"""Sends the client's own request, and relays the reply while watching it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import aiohttp
import orjson

from policies.calls import Answered, Failed, Failure, Forward
from policies.commands import Send
from policies.events import CallProgressed, RunSuspected
from policies.prompts.fingerprint import Json
from policies.prompts.repetition import Hold, RunWatch, ends_in_run, may_end_in_nan
from proxy import clock
from proxy.http import bodies
from proxy.http.dialects.base import Reply
from proxy.http.incoming import Incoming
from proxy.http.own_prefill import OwnPrefill
from proxy.llama import sse
from proxy.llama.client import POOL_OVERFLOW, Llama, Refused, Unreachable
from proxy.telemetry import metrics
from proxy.telemetry.trace import Trace
from proxy.upstream.driver import Driver

_SLOT_HEADER_WAIT_S = 0.1
_MALFORMED = (TypeError, KeyError, AttributeError)


@dataclass(frozen=True, slots=True)
class Remainder:
    """The part of a reply that has not been sent to the client yet.

    It is sent only once the slot is free, so that the client's next turn finds the slot free.
    """

    headers: Mapping[str, str]
    data: bytes
    is_whole_body: bool


class Relay:
    """Sends a client's request to the server once, and relays the reply. A retry gets a new instance."""

    def __init__(self, incoming: Incoming, command: Send, driver: Driver, trace: Trace, own: OwnPrefill) -> None:
        assert isinstance(command.call, Forward)
        self._incoming, self._downstream, self._command, self._call = (
            incoming,
            incoming.downstream,
            command,
            command.call,
        )
        self._driver, self._trace, self._own_prefill = driver, trace, own
        self._is_single = incoming.width == 1
        self._watch = RunWatch(holds_start=command.call.holds_start)
        self._suspected_run: int | None = None
        self._token_at = 0.0
        self.reply = Reply()
        self.pieces: list[str] = []  # the generated text, piece by piece
        self.accepted_headers: Mapping[str, str] | None = None  # once the server has begun a stream
        self.refusal: Refused | None = None
        self.remainder: Remainder | None = None

    async def run(self, llama: Llama) -> Answered | Failed:
        incoming = self._incoming
        fields: Json = {"id_slot": self._command.slot} if self._call.adds_slot else {}
        fields |= {} if self._call.is_cached or not incoming.fields else {"cache_prompt": False}
        fields |= {} if self._call.may_shift or not incoming.fields else {"n_cache_reuse": 0}
        body = bodies.with_fields(incoming.body, fields)
        async with llama.open("POST", incoming.target, incoming.headers, body) as response:
            if response.status != 200:
                self.refusal = Refused(response.status, await response.read(), response.headers)
                raise self.refusal
            if response.content_type != "text/event-stream":
                return await self._read_whole(response)
            self._driver.tell(CallProgressed(self._command.ticket))  # only a stream's headers mark its start
            await self._driver.wait_until_assigned(self._trace, _SLOT_HEADER_WAIT_S if incoming.width else 0)
            self.accepted_headers = response.headers
            await self._own_prefill.flush()
            if not await self._relay_stream(response):
                return Failed(Failure.SUSPECT_RUN, partial=replace(self.so_far(), ends_in_run=True))
        if not self.reply.is_finished and self.reply.error is None:
            raise Unreachable(f"{llama.url}: the reply ended before it was complete")
        if (overflowed := POOL_OVERFLOW in (self.reply.error or "")) and not self._downstream.has_content:
            return Failed(Failure.OVERFLOW)
        watch = self._watch
        looks_like_nan = may_end_in_nan("".join(self.pieces[-2:])) or watch.length > 1
        answer = self._ended(not watch.is_leading, watch.ends_suspiciously, looks_like_nan)
        return replace(answer, overflowed=overflowed)

    def so_far(self) -> Answered:
        return self.reply.answered(reached_client=self._downstream.has_content)

    def clear_run(self, run: int) -> None:
        if run == self._watch.run:
            self._watch.clear()

    def _ended(self, is_varied: bool, has_run: bool, looks_like_nan: bool) -> Answered:
        """Returns the summary of a reply that has ended, with flags that tell whether the model may have produced NaN.

        The engine uses the flags to decide whether to test the server. NaN output ends only at the reply's token limit,
        or by matching a stop word. If the request asked for several replies, any of them may hold NaN.
        """
        limit, stops_on_nan = self._incoming.max_tokens, self._incoming.stops_on_punctuation
        is_in_limit = not self.reply.was_cut_off and (limit is None or self.reply.reply_tokens < limit)
        return replace(
            self.so_far(),
            is_varied=is_varied,
            ends_in_run=has_run,
            may_end_in_nan=looks_like_nan or not self._is_single or (stops_on_nan and is_in_limit),
            ended_itself=is_in_limit and not stops_on_nan,
        )

    async def _read_whole(self, response: aiohttp.ClientResponse) -> Answered:
        chunks = []
        async for chunk in response.content.iter_any():
            self._incoming.share.take(len(chunk))
            chunks.append(chunk)
        body, text = b"".join(chunks), ""
        with contextlib.suppress(*_MALFORMED):
            text = self._incoming.dialect.read_body(sse.json_object(body), self.reply)
        self.pieces.append(text)
        self.remainder = Remainder(response.headers, self._own_prefill.add_to(body), is_whole_body=True)
        is_varied = self.reply.reply_tokens > 1 and len(set(text)) > 1
        return self._ended(is_varied, self._is_single and ends_in_run(text), may_end_in_nan(text))

    async def _relay_stream(self, response: aiohttp.ClientResponse) -> bool:
        """Relays the server's stream to the client, but holds back events whose repeated token suggests NaN output.

        What is unsent at the end is stored in `remainder`, and True is returned. Returns False if the stream was
        stopped to test the server for NaN. That is done only while the client has none of the reply, so the request can
        be resent.
        """
        splitter, held, reply = sse.EventSplitter(), list[bytes](), self.reply
        hold = Hold.FOR_NOW  # sending the events before the first token would rule out a retry
        async for chunk in response.content.iter_any():
            for event in splitter.feed(chunk):
                data = sse.data_of(event)
                piece = "" if data is None else self._read_event(data)
                is_progress = not self.pieces and data is not None and b'"prompt_progress"' in data
                if data is None or (is_progress and self._incoming.dialect.may_repeat_progress and not held):
                    await self._open(response)
                    await self._downstream.write_comment(self._own_prefill.add_to(event))  # no obstacle to a retry
                    continue
                hold = self._see(piece) if piece else Hold.NO if is_progress else hold
                held.append(self._own_prefill.add_to(event))
            is_varied = bool(self.pieces) and (not self._is_single or self._watch.is_varied)
            self._driver.tell(CallProgressed(self._command.ticket, 0, len(self.pieces), is_varied))
            if hold is Hold.FOR_CHECK and not reply.is_finished:
                if self._call.holds_start and not self._downstream.has_content:
                    return False
                self._incoming.share.take(len(chunk))
                if self._suspected_run != self._watch.run:
                    self._suspected_run = self._watch.run
                    self._driver.tell(RunSuspected(self._command.ticket, self._watch.run))
            is_held = hold is not Hold.NO or self._call.holds_all or (reply.is_finished and self._is_single)
            if held and not is_held and reply.error is None:
                await self._open(response)
                await self._downstream.write(b"".join(held))
                held.clear()
        self.remainder = Remainder(response.headers, b"".join(held) + splitter.rest, is_whole_body=False)
        return True

    async def _open(self, response: aiohttp.ClientResponse) -> None:
        """Sends the client the stream's headers.

        Call it only when there is something to send, so that until then a failure can have its own status.
        """
        await self._downstream.open(200, response.headers)
        self._trace.status = 200

    def _see(self, piece: str) -> Hold:
        if self.pieces[-2:] == [piece, piece]:
            self._watch.is_exposed = self._driver.view(self._trace).is_exposed
        return self._watch.see(piece) if self._is_single else Hold.NO

    def _read_event(self, data: bytes) -> str:
        """Parses one event of the server's stream, records its contents in `reply`, and returns its generated text."""
        now, reply, piece = clock.now(), self.reply, ""
        event = sse.json_object(data)
        if "error" in event or event.get("event") == "error" or ("code" in event and "message" in event):
            reply.error = orjson.dumps(event).decode()
            return ""
        with contextlib.suppress(*_MALFORMED):
            piece = self._incoming.dialect.read_event(event, reply)
        self._trace.reply_id = reply.head.get("id")
        if piece:
            self.pieces.append(piece)
            reply.reply_tokens += not reply.is_finished
            if self._token_at:
                metrics.token_gap.observe(now - self._token_at)
            self._token_at = now
        return piece
