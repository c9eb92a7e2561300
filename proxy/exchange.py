"""One generation request, from recognising it to its last byte."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial

from policies.contents import Scope
from policies.conversations import ChangeKind, Conversations
from policies.preparation import needs_rendering
from policies.profiles import Profile, profile_for, read_hints
from policies.prompts import Prompt, text_of
from policies.turns import MANY_MESSAGES, Lease, Turn
from proxy import clock, headers, metrics, sse
from proxy.dialects.base import COMMENT, Reply
from proxy.errors import Code, Displaced, FalseAlarm, NonFinite, PoolOverflow, ProxyError, StationClosed
from proxy.executor import judge_restore
from proxy.explanation import Explainer
from proxy.fleet import Fleet
from proxy.forwarding import Forwarding, Remainder
from proxy.incoming import Incoming
from proxy.llama import Refused, ServerError, Unreachable
from proxy.logs import warn_once
from proxy.non_finite import Examiner
from proxy.own_prefill import OwnPrefill
from proxy.passthrough import relay
from proxy.station import Guard, Station
from proxy.trace import Phase, Trace
from proxy.upstream import Upstream
from proxy.warming import Warming

_MAX_OVERFLOW_RETRIES = 2
_MIN_TASK_CHARS = 16


class Exchange:
    def __init__(
        self, incoming: Incoming, prompt: Prompt | None, fleet: Fleet, conversations: Conversations, trace: Trace
    ) -> None:
        self._incoming, self._fleet, self._conversations, self._trace = incoming, fleet, conversations, trace
        self._settings, self._downstream = fleet.settings, incoming.downstream
        self._profile: Profile = profile_for(incoming.request.headers, fleet.settings.profile)
        self._turn = Turn(
            prompt=prompt,
            client_slot=incoming.client_slot,
            can_be_pinned=incoming.dialect.can_be_pinned,
            max_tokens=incoming.max_tokens,
            bound_tokens=incoming.bound_tokens,
        )
        self._turn.width = incoming.choices if self._turn.prompt is not None else 0
        self._chat = self._turn.prompt.chat if self._turn.prompt else None
        self._explainer = Explainer(self._turn, trace)
        self._station: Station | None = None
        self._forwarding: Forwarding | None = None
        self._reply = Reply()
        self._own_prefill = OwnPrefill(incoming)
        self._holds_start = True
        self._had_non_finite = False
        trace.client = self._profile.name

    async def run(self) -> None:
        """Raises Refused for the server's own error, and ProxyError for one of the proxy's."""
        keeping_alive = self._start_keep_alive()
        try:
            remainder = await self._on_any_upstream()
        finally:
            self._own_prefill.stop()
            if keeping_alive is not None:
                keeping_alive.cancel()
            if (conversation := self._turn.conversation) is not None:
                conversation.is_running, conversation.seen_at = False, clock.now()
        if remainder is None:
            return
        self._trace.status = 200
        self._trace.result = "upstream_error" if self._reply.error else "answered"
        if remainder.is_whole_body:
            await self._downstream.send(200, remainder.headers, remainder.data)
        else:
            await self._downstream.open(200, remainder.headers)
            await self._downstream.write(remainder.data)
        await self._downstream.end()

    async def _on_any_upstream(self) -> Remainder | None:
        """A request that has sent nothing is tried again when its server goes away."""
        incoming, turn = self._incoming, self._turn
        self._trace.enter(Phase.QUEUE)
        failed: list[Upstream] = []
        while True:
            upstreams = await self._fleet.serving(incoming.model, headers.credentials_of(incoming.request.headers))
            if not failed:
                self._recognise(upstreams)
            upstream = self._fleet.choose([u for u in upstreams if u not in failed] or upstreams, incoming.model, turn)
            self._trace.upstream = upstream.url
            try:
                async with upstream.arriving(turn, incoming.model, incoming.request.query):
                    station = self._station = await upstream.station(incoming.model, incoming.request.query)
                    if station is None:
                        self._trace.result = "relayed"
                        self._trace.status = await relay(incoming.request, incoming.body, upstream, self._downstream)
                        return None
                    async with station.guard() as guard:
                        return await self._on_station(upstream, station, guard)
            except (Unreachable, StationClosed) as error:
                is_final = isinstance(error, StationClosed) and error.code is Code.SHUTTING_DOWN
                is_final |= (
                    isinstance(error, StationClosed) and error.code is Code.UPSTREAM_STALLED and len(upstreams) == 1
                )
                if isinstance(error, Unreachable):
                    upstream.doubt()
                failed.append(upstream)
                if is_final or self._downstream.has_content or len(failed) > len(self._fleet.upstreams) + 1:
                    if isinstance(error, ProxyError):
                        raise
                    raise ProxyError(Code.UPSTREAM_DOWN, f"lost llama-server ({error})") from None
                metrics.retries.labels("upstream_lost").inc()
                turn.waits_for, turn.chores = [], 0
                if turn.prompt is not None:
                    turn.prompt.chat, turn.prompt.tokens, turn.prompt.landmarks = self._chat, None, None

    def _recognise(self, upstreams: list[Upstream]) -> None:
        incoming, turn, trace = self._incoming, self._turn, self._trace
        needs_key = any(upstream.needs_key for upstream in upstreams)
        trace.owner = headers.key_digest(headers.credentials_of(incoming.request.headers)) if needs_key else ""
        turn.scope = Scope(trace.owner, incoming.lora)
        if turn.prompt is None:
            return
        hints = read_hints(self._profile, incoming.request.headers, self._chat)
        owner = f"{trace.owner}/{self._fleet.model_key(upstreams[0], incoming.model)}"
        last = self._chat["messages"][-1].get("content") if self._chat and self._chat["messages"] else ""
        task = text_of(last[-1:] if isinstance(last, list) else last)  # reminders come before it, as parts of their own
        turn.conversation, turn.change = self._conversations.recognise(
            owner, turn.prompt.outline, hints, task, clock.now()
        )
        turn.runs_alone = turn.conversation.gave_nan
        trace.conversation, trace.role = turn.conversation.id, turn.conversation.role
        self._downstream.own_headers["X-Usher-Conversation"] = str(turn.conversation.id)

    async def _on_station(self, upstream: Upstream, station: Station, guard: Guard) -> Remainder:
        turn, trace = self._turn, self._trace
        trace.model, self._own_prefill.llama = station.connection.llama.model, station.connection.llama
        if not station.state.traits.has_adapters and isinstance(self._incoming.fields.get("lora"), list):
            turn.scope = Scope(turn.scope.owner)
        station.state.observe_lora(turn.scope.lora)
        self._explainer.before(station)
        await self._render(station)
        overflows, is_retry = 0, False
        while True:
            trace.enter(Phase.QUEUE)
            self._downstream.own_headers["X-Usher-Reason"] = "queued"
            try:
                async with station.lease(turn, is_retry=is_retry, count=partial(self._count, station)) as lease:
                    remainder = await self._on_lease(upstream, station, lease, guard)
                    self._account(station, lease)
                    return remainder
            except Displaced:
                await asyncio.sleep(0)
            except FalseAlarm:
                self._holds_start = False
                metrics.retries.labels("false_alarm").inc()
            except NonFinite:
                if turn.conversation is not None:
                    turn.conversation.gave_nan = True
                if self._had_non_finite or self._downstream.has_content:
                    message = "the model produced non-finite logits (NaN), so its output was garbage"
                    raise ProxyError(Code.NON_FINITE_LOGITS, message) from None
                self._had_non_finite = turn.must_recompute = turn.runs_alone = True
                metrics.retries.labels("non_finite").inc()
            except (PoolOverflow, Refused) as error:
                if isinstance(error, Refused) and PoolOverflow.MESSAGE not in error.message:
                    raise
                station.state.traits.shares_pool = True
                if (overflows := overflows + 1) > _MAX_OVERFLOW_RETRIES:
                    raise error if isinstance(error, Refused) else PoolOverflow.as_refusal() from None
                turn.runs_alone |= overflows > 1
                metrics.retries.labels("pool_overflow").inc()
            is_retry, guard.is_answering, turn.chores = True, False, 0

    async def _on_lease(self, upstream: Upstream, station: Station, lease: Lease, guard: Guard) -> Remainder:
        trace = self._trace
        trace.enter(None)
        upstream.arrived(self._turn)
        trace.reason = self._downstream.own_headers["X-Usher-Reason"] = lease.reason
        metrics.placements.labels(lease.reason).inc()
        forwarding = Forwarding(self._incoming, station, lease, trace, guard, self._own_prefill)
        examiner = Examiner(self._incoming, station, lease, trace)
        self._forwarding, self._reply = forwarding, forwarding.reply
        forwarding.note_slot()
        try:
            await Warming(station, lease, trace, self._own_prefill).run()
            forwarding.note_slot()
            try:
                remainder = await forwarding.run(self._holds_start, examiner.is_finite_elsewhere)
            except FalseAlarm as alarm:
                guard.is_answering = False
                if await examiner.is_finite_here(str(alarm)):
                    raise
                raise NonFinite from None
            guard.is_answering = not remainder.is_suspicious and not station.state.table.is_floating(lease)
            if remainder.is_whole_body:
                await forwarding.wait_for_slot()
            forwarding.note_slot()
            if remainder.is_suspicious and not await examiner.is_finite_here(remainder.text):
                raise NonFinite
            return remainder
        except NonFinite:
            guard.is_answering = False
            try:
                await station.located(lease)
            finally:
                examiner.condemn()
            raise

    async def _render(self, station: Station) -> None:
        """Before the queue, since the tokens decide on the slot and on whom to wait for."""
        turn, dialect, connection = self._turn, self._incoming.dialect, station.connection
        if turn.prompt is None or turn.conversation is None:
            return
        if dialect.name in connection.unrenderable_routes:
            turn.prompt.chat = None
        if not needs_rendering(turn, station.state):
            return
        is_hands_off = station.state.traits.clears_idle_slots and turn.change.new_messages < MANY_MESSAGES
        with station.rendering() if turn.change.kind is ChangeKind.NEW else contextlib.nullcontext():
            await connection.renderer.fill(turn.prompt, with_landmarks=not is_hands_off)
            await self._explainer.render_previous(station)
            if dialect.count_route is not None and turn.tokens is not None:
                with contextlib.suppress(Refused):  # older builds cannot count, and are checked by their answer
                    counted = await connection.llama.post(dialect.count_route, self._incoming.fields)
                    self._check_rendering(station, counted["input_tokens"])
        if turn.prompt.landmarks is not None and turn.tokens is not None:
            turn.conversation.has_long_tail = turn.prompt.landmarks.has_long_tail(len(turn.tokens))

    def _check_rendering(self, station: Station, server_count: int) -> None:
        prompt, connection, route = self._turn.prompt, station.connection, self._incoming.dialect
        if prompt is None or prompt.tokens is None or len(prompt.tokens) == server_count:
            return
        prompt.chat = prompt.tokens = prompt.landmarks = None
        if connection.renderer.tokenizer.is_local and route.count_route is None:
            connection.renderer.tokenizer.distrust_local()
        elif route.count_route is not None:
            if self._reply.is_finished:  # found out too late, and so it would be every time
                connection.unrenderable_routes.add(route.name)
            why = "the server renders it differently, so such requests are only forwarded"
            warn_once("cannot reproduce a prompt", route.name, route=route.name, why=why)

    def _account(self, station: Station, lease: Lease) -> None:
        outcome, trace, conversation = self._reply.outcome, self._trace, self._turn.conversation
        trace.reply_tokens = outcome.reply_tokens
        if outcome.prompt_tokens is not None and outcome.reused_tokens is not None:
            judge_restore(lease, outcome.reused_tokens, station, trace)
            metrics.tokens_prefilled.inc(max(0, outcome.prompt_tokens - outcome.reused_tokens))
            trace.prompt_tokens = outcome.prompt_tokens
            trace.prefilled_tokens += outcome.prompt_tokens - outcome.reused_tokens
            trace.prefill_seconds += outcome.prefill_seconds or trace.forward_seconds
            self._check_rendering(station, outcome.prompt_tokens)
            self._explainer.after(station)
        if conversation is not None:
            conversation.turns += 1
            conversation.gave_nan = False
            conversation.awaits_tool_result = outcome.called_tool
            conversation.epoch = station.connection.epoch
            arguments = (sse.json_object(text.encode()) for text in self._reply.tool_arguments)
            tasks = (v for each in arguments for v in each.values() if isinstance(v, str) and len(v) >= _MIN_TASK_CHARS)
            self._conversations.note_tool_arguments(conversation, tasks)

    def _start_keep_alive(self) -> "asyncio.Task[None] | None":
        dialect = self._incoming.dialect
        kind = self._profile.keep_alive or dialect.usual_keep_alive
        if not self._incoming.is_stream or not self._settings.keep_alive or kind == "none":
            return None
        event = (lambda: dialect.keep_alive_event(self._reply)) if kind == "event" else lambda: COMMENT
        return asyncio.create_task(self._downstream.keep_alive(self._settings.keep_alive, event, self._early_headers))

    async def _count(self, station: Station) -> int:
        """The prompt's tokens. Raises Refused where the server cannot count them."""
        incoming, prompt, llama = self._incoming, self._turn.prompt, station.connection.llama
        if prompt is not None:
            await station.connection.renderer.fill(prompt, with_landmarks=False)
        if self._turn.exact_tokens is not None:
            return self._turn.exact_tokens
        return await incoming.dialect.count(llama, incoming.request.path, incoming.fields)

    async def _early_headers(self) -> Mapping[str, str] | None:
        """The key was checked before there was a station. Agents compact on the 400 for an oversized prompt."""
        station, prompt = self._station, self._turn.prompt
        if self._forwarding is not None and self._forwarding.accepted_headers is not None:
            return self._forwarding.accepted_headers
        if station is None or prompt is None:
            return None
        with contextlib.suppress(ServerError):
            if await self._count(station) < station.state.traits.context_tokens:
                return await station.connection.llama.cors_headers(self._incoming.request.headers.get("Origin"))
        return None
