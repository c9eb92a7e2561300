"""Confirming non-finite logits, and cleaning up after them."""

import contextlib

from policies.contents import Content
from policies.costs import MIN_GAIN_TOKENS
from policies.tokens import Tokens, common_prefix, pack
from policies.turns import Lease, Turn
from proxy import metrics
from proxy.errors import Displaced, ProxyError
from proxy.executor import Executor
from proxy.incoming import Incoming
from proxy.llama import Llama, Refused, ServerError
from proxy.logs import log
from proxy.station import Station
from proxy.trace import Trace

_CANARY = "The quick brown fox jumps over the lazy dog, and then"


async def passes_canary(llama: Llama, slot: int | None = None) -> bool:
    return await llama.logits_are_finite(_CANARY, slot, {"cache_prompt": False})


class Examiner:
    """Looks into one request's suspicious reply."""

    def __init__(self, incoming: Incoming, station: Station, lease: Lease, trace: Trace) -> None:
        self._incoming, self._station, self._lease, self._trace = incoming, station, lease, trace
        self._connection = station.connection
        self._executor = Executor(station, lease, lease.turn.scope, trace)

    async def is_finite_here(self, reply_text: str) -> bool:
        """Once the reply has stopped: asks its own slot, which still holds the state."""
        await self._station.stopped(self._lease)
        try:
            return await self._ask(self._lease, await self._tokens(reply_text))
        except (Refused, Displaced):
            return True

    async def is_finite_elsewhere(self, reply_text: str) -> bool:
        """While the reply goes on, since stopping a legitimate one would change the answer."""
        try:
            if not (tokens := await self._tokens(reply_text)):
                return True
            turn = Turn(scope=self._lease.turn.scope, probe_tokens=len(tokens))
            async with self._station.lease(turn, is_retry=True) as lease:
                await self._station.look_before_sending()
                executor = Executor(self._station, lease, turn.scope, self._trace)
                await executor.scrub()
                self._station.state.replace(executor.slot, Content(is_known=False, held_tokens=len(tokens)))
                is_finite = await self._ask(lease, tokens)
                if not is_finite:
                    await executor.flush(len(tokens))
                return is_finite
        except (ServerError, Displaced, ProxyError):
            return True

    async def clean_up(self) -> bool:
        """Scrubs the slot and drops the snapshots that may hold its state. Returns whether the server is sound."""
        station, lease, state = self._station, self._lease, self._station.state
        metrics.non_finite.labels("confirmed").inc()
        log.error("non-finite logits", upstream=self._connection.label, slot=self._trace.slot, request=self._trace.id)
        await station.stopped(lease)
        turn = lease.turn
        held_tokens = turn.size_tokens + (lease.outcome.reply_tokens if lease.outcome else 0)
        lease.outcome = None
        scope = turn.scope.within(state.traits.namespace)
        own_id = turn.conversation.id if turn.conversation else None
        for snapshot in list(state.catalog.in_scope(scope)):
            is_source = common_prefix(snapshot.tokens, turn.tokens or pack()) >= MIN_GAIN_TOKENS
            if is_source or snapshot.conversation_id == own_id:
                self._connection.store.drop(snapshot)
        if lease.slot is not None:
            state.replace(lease.slot, Content(is_known=False))
        with contextlib.suppress(Displaced, Refused):
            await self._executor.flush(held_tokens)
            async with station.call(lease):
                is_sound = await passes_canary(self._connection.llama, self._executor.slot.id)
            if not is_sound:
                metrics.non_finite.labels("canary_failed").inc()
                return False
            await self._executor.scrub()
        return True

    async def _tokens(self, reply_text: str) -> Tokens:
        """The prompt and the reply so far. Empty if the proxy cannot reproduce the prompt."""
        prompt, llama = self._lease.turn.prompt, self._connection.llama
        if prompt is not None:
            await self._connection.renderer.fill(prompt)
        start = prompt.tokens if prompt is not None else None
        if start is None and self._incoming.dialect.name == "completion":
            raw = self._incoming.fields["prompt"]
            start = pack((await llama.post("/tokenize", {"content": raw, "add_special": True}))["tokens"])
        if start is None:
            return pack()
        tokens = start + pack(await llama.tokenize(reply_text, add_special=False))
        tokens = tokens[: self._station.state.traits.context_tokens - 3]
        # A last token that breaks the run, since older builds abort on a prompt that the slot holds to its end.
        return tokens + pack([int(tokens[-1] == 0)]) if tokens else tokens

    async def _ask(self, lease: Lease, tokens: Tokens) -> bool:
        if not tokens:
            return True
        self._trace.step("check logits")
        async with self._station.call(lease):
            assert lease.slot is not None
            is_finite = await self._connection.llama.logits_are_finite(tokens, lease.slot.id, self._executor.options)
        if is_finite:
            metrics.non_finite.labels("finite").inc()
        return is_finite
