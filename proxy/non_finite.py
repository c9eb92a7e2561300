"""Confirming non-finite logits."""

import contextlib
from collections.abc import Awaitable, Callable

from policies import recovery
from policies.contents import Content
from policies.costs import MIN_GAIN_TOKENS
from policies.repetition import ends_in_run
from policies.tokens import Tokens, common_prefix, pack
from policies.turns import Lease, Turn
from proxy import metrics
from proxy.errors import Displaced, ProxyError
from proxy.executor import Executor
from proxy.incoming import Incoming
from proxy.llama import Refused, ServerError
from proxy.logs import log
from proxy.station import Station
from proxy.trace import Trace


class Examiner:
    """Looks into one request's suspicious reply."""

    def __init__(self, incoming: Incoming, station: Station, lease: Lease, trace: Trace) -> None:
        self._incoming, self._station, self._lease, self._trace = incoming, station, lease, trace
        self._connection = station.connection

    async def is_finite_here(self, reply_text: str) -> bool:
        """Once the reply has stopped: asks its own slot, which still holds the state."""
        lease = self._lease
        neighbours = recovery.unjudged_neighbours(lease, self._station.state)
        await self._station.stopped(lease)
        is_finite = lease.has_ended_itself or not recovery.ran_beside_fault(lease, self._station.state)
        if lease.turn.width == 1:
            is_finite = is_finite and await self._replay_here(await self._tokens(reply_text))
        return is_finite and await self._has_sound_company(neighbours, reply_text, self._replay_here)

    async def is_finite_elsewhere(self, reply_text: str) -> bool:
        """While the reply goes on, since stopping a legitimate one would change the answer."""
        neighbours = recovery.unjudged_neighbours(self._lease, self._station.state)
        try:
            is_finite = await self._replay_elsewhere(await self._tokens(reply_text))
            return is_finite and await self._has_sound_company(neighbours, reply_text, self._replay_elsewhere)
        except (ServerError, Displaced, ProxyError):
            return True

    async def _has_sound_company(
        self, neighbours: list[Lease], reply_text: str, replay: Callable[[Tokens], Awaitable[bool]]
    ) -> bool:
        lease, station = self._lease, self._station
        lease.passed_logit_check = True
        station.notify()
        if lease.has_ended_itself:
            return True
        await station.until(lambda: all(other.seems_sound or other.is_over for other in neighbours))
        if recovery.ran_beside_fault(lease, station.state):
            return False
        while lease.doubtful_prompts and ends_in_run(reply_text):
            await self._connection.renderer.fill(prompt := lease.doubtful_prompts.pop())
            if prompt.tokens is not None and not await replay(prompt.tokens + pack([0])):
                return False
        return True

    async def _replay_here(self, tokens: Tokens) -> bool:
        with contextlib.suppress(Refused, Displaced):
            return await self._ask(self._lease, tokens)
        return True

    async def _replay_elsewhere(self, tokens: Tokens) -> bool:
        if not tokens:
            return True
        turn = Turn(scope=self._lease.turn.scope, probe_tokens=len(tokens))
        async with self._station.lease(turn, is_retry=True) as lease:
            await self._station.look_before_sending()
            await Executor(self._station, lease, turn.scope, self._trace).scrub()
            is_finite = await self._ask(lease, tokens)
            if not is_finite:
                recovery.observe_fault(lease.slot, len(tokens), self._station.state)
            return is_finite

    def condemn(self) -> None:
        """Drops the snapshots that may hold the slot's state, and has the slot cleaned."""
        lease, state = self._lease, self._station.state
        metrics.non_finite.labels("confirmed").inc()
        log.error("non-finite logits", upstream=self._connection.label, slot=self._trace.slot, request=self._trace.id)
        turn = lease.turn
        held_tokens = turn.size_tokens + (lease.outcome.reply_tokens if lease.outcome else 0)
        lease.outcome = None
        scope = turn.scope.within(state.traits.namespace)
        own_id = turn.conversation.id if turn.conversation else None
        for snapshot in list(state.catalog.in_scope(scope)):
            is_source = common_prefix(snapshot.tokens, turn.tokens or pack()) >= MIN_GAIN_TOKENS
            if is_source or snapshot.conversation_id == own_id:
                self._connection.store.drop(snapshot)
        recovery.observe_fault(lease.slot, held_tokens, state)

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
        state, scope = self._station.state, lease.turn.scope
        async with self._station.call(lease):
            assert lease.slot is not None
            if lease is not self._lease or state.traits.is_guarded:  # nothing checks what this call reuses
                lease.outcome = None
                state.replace(lease.slot, Content(is_known=False, held_tokens=len(tokens)))
            is_finite = await self._connection.llama.logits_are_finite(tokens, lease.slot.id, scope.options)
        if is_finite:
            metrics.non_finite.labels("finite").inc()
        return is_finite
