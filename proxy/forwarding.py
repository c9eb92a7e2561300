"""Sends the client's own request, and relays the reply while watching it."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson

from policies import learning, recovery, trust
from policies.contents import Content
from policies.prompts import Json
from policies.repetition import RunWatch, Verdict, ends_in_run, may_end_in_nan
from policies.turns import Lease
from proxy import bodies, clock, metrics, sse
from proxy.dialects.base import Reply
from proxy.errors import FalseAlarm, NonFinite, PoolOverflow
from proxy.incoming import Incoming
from proxy.llama import Refused, Unreachable
from proxy.own_prefill import OwnPrefill
from proxy.station import Guard, Station
from proxy.trace import Phase, Trace

_SLOT_HEADER_WAIT_S = 0.1
_MALFORMED = (TypeError, KeyError, AttributeError)


@dataclass(slots=True)
class Remainder:
    """What is still to be sent. It goes once the slot is free, so that the client's next turn finds it so."""

    headers: Mapping[str, str]
    data: bytes
    is_whole_body: bool
    text: str
    is_suspicious: bool


@dataclass(slots=True)
class _Held:
    events: list[bytes] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    check: "asyncio.Task[bool] | None" = None


class Forwarding:
    def __init__(
        self, incoming: Incoming, station: Station, lease: Lease, trace: Trace, guard: Guard, own_prefill: OwnPrefill
    ) -> None:
        self._own_prefill = own_prefill
        self._incoming, self._station, self._lease, self._trace, self._guard = incoming, station, lease, trace, guard
        self._downstream = incoming.downstream
        self.reply = Reply()
        self.accepted_headers: Mapping[str, str] | None = None  # once the server has begun a stream
        self._token_at = 0.0

    async def run(
        self, holds_start: bool, is_finite_elsewhere: Callable[[str], Coroutine[Any, Any, bool]]
    ) -> Remainder:
        """Raises Refused for the server's own error."""
        incoming, station, lease, turn = self._incoming, self._station, self._lease, self._lease.turn
        is_ours_to_pin = turn.can_be_pinned and turn.prompt is not None and not station.state.traits.picks_slots
        pins = turn.client_slot is not None or (lease.slot is not None and is_ours_to_pin)
        self._trace.step("forward")
        self._trace.enter(Phase.PREFILL)
        async with station.call(lease, pins=pins, floats=not pins or turn.width != 1, width=turn.width):
            body = bodies.with_fields(incoming.body, self._steering(pins))
            lease.outcome, lease.was_forwarded = self.reply.outcome, True
            async with station.connection.llama.open("POST", incoming.target, incoming.headers, body) as response:
                if response.status != 200:
                    lease.outcome, lease.has_failed = None, response.status >= 500
                    raise Refused(response.status, await response.read(), response.headers)
                station.started(lease)
                if pins:
                    learning.observe_launch(lease.slot, station.state)
                if response.content_type != "text/event-stream":
                    return await self._read_whole(response)
                await self.wait_for_slot()
                self.accepted_headers = response.headers
                await self._own_prefill.flush()
                remainder = await self._relay(response, RunWatch(holds_start=holds_start), is_finite_elsewhere)
        if self.reply.error is not None and PoolOverflow.MESSAGE in self.reply.error:
            station.state.traits.shares_pool = True
            if not self._downstream.has_content:
                raise PoolOverflow
        return remainder

    def note_slot(self) -> None:
        slot = self._lease.slot
        if slot is not None and not self._station.state.table.is_floating(self._lease):
            self._trace.slot = slot.id
        self._downstream.own_headers["X-Usher-Slot"] = "unknown" if self._trace.slot is None else str(self._trace.slot)

    async def wait_for_slot(self) -> None:
        if self._station.state.table.is_floating(self._lease) and self._lease.turn.width:
            self._trace.slot = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SLOT_HEADER_WAIT_S):
                    await self._station.located(self._lease)
        self.note_slot()

    def _steering(self, pins: bool) -> Json:
        """The fields to add: the slot, and as a last resort one that keeps the server from reusing unsafe state."""
        lease, turn, traits = self._lease, self._lease.turn, self._station.state.traits
        fields: Json = {}
        if pins and lease.slot is not None:
            is_safe = lease.is_vouched_for = trust.may_answer_from(lease.slot.content, turn, traits)
            if not is_safe:
                self._station.state.replace(lease.slot, Content(is_known=False))
            fields = {"id_slot": lease.slot.id} if turn.client_slot is None else {}
        else:
            is_safe = not traits.distrusts_ram_cache  # unsafe slots were emptied before it got its turn
        is_needless = is_safe or not turn.can_be_pinned or not self._incoming.fields
        return fields if is_needless else fields | {"cache_prompt": False}

    def _note_variety(self, is_varied: bool) -> None:
        was_varied, self._lease.has_varied_reply = self._lease.has_varied_reply, is_varied
        if is_varied and not was_varied:
            self._lease.has_sound_prompt = True
            self._station.notify()

    def _may_end_in_nan(self, looks_like_it: bool) -> bool:
        """NaN ends a reply only at its limit, or by matching a stop word. Of several choices, any may hold it."""
        lease, limit, reply = self._lease, self._lease.turn.max_tokens, self.reply
        is_in_limit = not reply.was_cut_off and (limit is None or reply.outcome.reply_tokens < limit)
        stops_on_nan = self._incoming.stops_on_punctuation
        lease.has_ended_itself = is_in_limit and not stops_on_nan
        is_doubtful = looks_like_it or lease.turn.width != 1 or (stops_on_nan and is_in_limit)
        return is_doubtful and not lease.has_ended_itself and recovery.is_exposed(lease, self._station.state)

    async def _read_whole(self, response: aiohttp.ClientResponse) -> Remainder:
        chunks = []
        async for chunk in response.content.iter_any():
            self._incoming.share.take(len(chunk))
            chunks.append(chunk)
        body, text = b"".join(chunks), ""
        with contextlib.suppress(*_MALFORMED):
            text = self._incoming.dialect.read_body(sse.json_object(body), self.reply)
        outcome = self.reply.outcome
        self._trace.first_token_at = max(self._trace.spans[-1].start, clock.now() - (outcome.reply_seconds or 0))
        self._trace.split(self._trace.first_token_at, Phase.GENERATE)
        self._lease.has_first_token = True
        is_suspicious = self._may_end_in_nan(may_end_in_nan(text)) or (
            self._lease.turn.width == 1 and ends_in_run(text)
        )
        self._note_variety(not is_suspicious)
        outcome.is_sound = not is_suspicious and outcome.reply_tokens > 1 and len(set(text)) > 1
        return Remainder(response.headers, self._own_prefill.add_to(body), True, text, is_suspicious)

    async def _open_stream(self, response: aiohttp.ClientResponse) -> None:
        """Not before there is something to send, so that until then a failure can have its own status."""
        await self._downstream.open(200, response.headers)
        self._trace.status = 200

    async def _relay(
        self,
        response: aiohttp.ClientResponse,
        watch: RunWatch,
        is_finite_elsewhere: Callable[[str], Coroutine[Any, Any, bool]],
    ) -> Remainder:
        reply, splitter, held = self.reply, sse.EventSplitter(), _Held()
        is_single = self._lease.turn.width == 1
        verdict = Verdict.HOLD  # the events before the first token are not worth giving up a retry for
        try:
            async for chunk in response.content.iter_any():
                for event in splitter.feed(chunk):
                    if (data := sse.data_of(event)) is None:
                        await self._open_stream(response)
                        await self._downstream.write_comment(event)
                        continue
                    event = self._own_prefill.add_to(event)
                    if piece := self._read_event(data):
                        held.pieces.append(piece)
                        watch.is_exposed = recovery.is_exposed(self._lease, self._station.state)
                        verdict = watch.see(piece) if is_single else Verdict.PASS
                        self._note_variety(not is_single or watch.is_varied)
                    elif not watch.pieces and b'"prompt_progress"' in data:
                        if self._incoming.dialect.may_repeat_progress and not held.events:
                            await self._open_stream(response)
                            await self._downstream.write_comment(event)  # it does not stand in the way of a retry
                            continue
                        verdict = Verdict.PASS
                    held.events.append(event)
                if verdict is Verdict.SUSPECT and not reply.is_finished:
                    if recovery.ran_beside_fault(self._lease, self._station.state):
                        raise NonFinite  # a replay would come after the cleaning, and find nothing
                    if not self._downstream.has_content:
                        raise FalseAlarm("".join(held.pieces))  # stopping is free; the caller probes this very slot
                    self._incoming.share.take(len(chunk))
                    held.check = held.check or asyncio.create_task(is_finite_elsewhere("".join(held.pieces)))
                    if held.check.done():
                        if not held.check.result():
                            raise NonFinite
                        watch.clear()
                        verdict = Verdict.PASS
                is_ending = reply.error is not None or (reply.is_finished and is_single)
                if verdict is Verdict.PASS and held.events and not is_ending:
                    if held.check is not None:
                        held.check.cancel()
                        held.check = None
                    await self._open_stream(response)
                    await self._downstream.write(b"".join(held.events))
                    held.events.clear()
        finally:
            if held.check is not None:
                held.check.cancel()
        if not reply.is_finished and reply.error is None:
            raise Unreachable(f"{self._station.connection.label}: the reply ended before it was complete")
        is_suspicious = (
            self._may_end_in_nan(may_end_in_nan("".join(held.pieces[-2:])) or watch.length > 1)
            or watch.ends_suspiciously
        )
        self._note_variety(not is_suspicious)
        reply.outcome.is_sound = not is_suspicious and not watch.is_leading
        data = b"".join(held.events) + splitter.rest
        return Remainder(response.headers, data, False, "".join(held.pieces), is_suspicious)

    def _read_event(self, data: bytes) -> str:
        now, reply, piece = clock.now(), self.reply, ""
        self._station.progress_at = now
        event = sse.json_object(data)
        if "error" in event or event.get("event") == "error" or ("code" in event and "message" in event):
            reply.error = orjson.dumps(event).decode()
            return ""
        with contextlib.suppress(*_MALFORMED):
            piece = self._incoming.dialect.read_event(event, reply)
        if not piece:
            return ""
        if not reply.is_finished:
            reply.outcome.reply_tokens += 1
        if self._token_at:
            metrics.token_gap.observe(now - self._token_at)
        else:
            self._lease.has_first_token = True
            self._trace.first_token_at = now
            self._trace.enter(Phase.GENERATE)
        self._guard.is_answering = not self._station.state.table.is_floating(self._lease)
        self._token_at = now
        return piece
