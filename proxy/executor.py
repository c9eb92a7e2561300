"""Runs the steps that warm, save or empty a slot."""

import asyncio
import copy
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from policies import learning, pool, probe, references, trust
from policies.contents import Content, Ending, Parked, Scope
from policies.conversations import Conversation
from policies.costs import MIN_GAIN_TOKENS
from policies.parking import cuts_to_keep
from policies.prompts import Json, Prompt
from policies.slots import Claim, Slot
from policies.snapshots import Kind, Reference, Snapshot
from policies.steps import Prefill
from policies.tokens import Tokens, pack
from policies.turns import Lease, Turn
from proxy import clock, metrics
from proxy.errors import Code, Displaced, NonFinite
from proxy.llama import Prefilled, Refused, Transfer
from proxy.logs import warn_once
from proxy.station import Station
from proxy.trace import Phase, Trace

_Result = TypeVar("_Result")


class RewindTooCostly(Exception):
    """The slot no longer holds what was to be saved."""


class Executor:
    def __init__(self, station: Station, claim: Claim, scope: Scope, trace: Trace) -> None:
        self.station, self.claim, self.scope, self.trace = station, claim, scope, trace
        self.state, self.connection = station.state, station.connection
        self.options = scope.options

    @property
    def slot(self) -> Slot:
        if self.claim.slot is None or self.claim.is_displaced:
            raise Displaced
        return self.claim.slot

    async def scrub(self, *, erase_first: bool = False) -> None:
        """`erase_first` keeps the state out of the server's RAM cache."""
        self.trace.step("scrub")
        self.trace.enter(Phase.RESTORE)
        traits = self.state.traits
        if traits.can_save and (erase_first or traits.distrusts_ram_cache):
            await self.erase()
        await self.overwrite()
        if traits.can_save:
            await self.erase()

    async def overwrite(self) -> None:
        """Leaves one token in the slot. On older builds nothing else drops its checkpoints."""
        self.state.replace(self.slot, Content(is_known=False))
        await self.send_prefill([0], self.options | {"cache_prompt": False})
        self.state.replace(self.slot, Content(scope=self.scope, held_tokens=1, ending=Ending.REPLY))

    async def erase(self) -> int:
        async with self.station.call(self.claim):
            erased = await self._whole(self.connection.llama.erase(self.slot.id))
        self.state.replace(self.slot, Content())
        return erased

    async def prefill(
        self,
        tokens: Tokens,
        step: Prefill,
        start: int,
        *,
        min_reuse: int = 0,
        is_uncached: bool = False,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> Prefilled:
        """`start` is where the slot is believed to be."""
        self.trace.step(f"prefill {step.end}")
        self.trace.enter(Phase.PREFILL)
        traits = self.state.traits
        marks, delimiters = await self.marks(tokens, start, step)
        pins = self.claim.slot is not None and not traits.picks_slots
        is_safe = not pins or trust.may_reuse(self.slot.content, self.scope, tokens[: step.end], traits)
        options = self.options | {"n_probs": references.LOGPROBS * step.checks_logits} | delimiters
        prefix = tokens[: step.end].tolist()
        self.state.prefill_ends.add(step.end)
        try:
            if is_uncached or not is_safe:
                options["cache_prompt"] = False
                if pins:
                    self.state.replace(self.slot, Content(is_known=False))
            elif step.may_be_held:
                await self.send_prefill([*prefix[:-1], int(prefix[-1] == 0)], options, pins=pins, min_reuse=min_reuse)
                pins = self.claim.slot is not None and not traits.picks_slots
            result = await self.send_prefill(prefix, options, pins=pins, min_reuse=min_reuse, on_progress=on_progress)
        except BaseException as error:
            if (slot := self.claim.slot) is not None:
                if isinstance(error, asyncio.CancelledError) and pins and is_safe and not is_uncached:
                    # The retry goes on from wherever the server stops.
                    slot.content.advance(tokens[: step.end], Ending.CUT_SHORT, step.end, start, [])
                    slot.content.scope = self.scope
                else:
                    self.state.replace(slot, Content(is_known=False))
            raise
        metrics.chunks.inc()
        if (slot := self.claim.slot) is not None and slot.id == result.slot:
            reached = Prefill(step.end, marks)
            learning.observe_prefill(slot, tokens, reached, result.reused_tokens, self.state)
            slot.content.scope = self.scope
            slot.content.is_sound = bool(result.logprobs) and None not in result.logprobs.values()
        if None in result.logprobs.values():
            raise NonFinite
        return result

    async def save_scratch(self) -> Transfer:
        return await self._transfer("save", self.connection.shelf.scratch_name)

    async def save(self, kind: Kind, prompt: Tokens) -> bool:
        """The slot holds a prefix of `prompt`."""
        if (snapshot := await self._save(kind)) is None:
            return False
        stored = self.state.catalog.in_namespace(snapshot.namespace)
        if references.is_better(snapshot, references.reference_of(stored)):
            await self._make_reference(snapshot, prompt)
        return True

    def drop_superseded(self, conversation: Conversation, prompt: Prompt) -> None:
        assert prompt.tokens is not None and prompt.landmarks is not None
        traits = self.state.traits
        needed = [prompt.tokens[:cut] for cut in cuts_to_keep(prompt.landmarks, self.state)]
        scope, rewinds = self.scope.within(traits.namespace), not traits.needs_checkpoints
        for snapshot in self.state.catalog.superseded(scope, conversation.id, needed, rewinds):
            self.connection.store.drop(snapshot)

    async def load(self, snapshot: Snapshot) -> Transfer | None:
        """Into a scrubbed slot. None if the file is not as it was saved."""
        snapshot.readers += 1
        try:
            await self._ensure_same_model()
            if not self.connection.store.is_intact(snapshot):
                return None
            self.state.replace(self.slot, Content(is_known=False))
            restored = await self._transfer("restore", snapshot.name)
        finally:
            snapshot.readers -= 1
        is_whole = (restored.tokens, restored.size_bytes) == (snapshot.held_tokens, snapshot.size_bytes)
        return restored if is_whole else None

    async def _make_reference(self, snapshot: Snapshot, prompt: Tokens) -> None:
        """With the prompt's own next token where it can, so that the slot loses nothing."""
        traits, size = self.state.traits, len(snapshot.tokens)
        has_next = size + 1 < len(prompt) and prompt[:size] == snapshot.tokens
        if traits.needs_checkpoints and not (has_next and size == snapshot.held_tokens):
            return
        tokens = snapshot.tokens + pack([prompt[size] if has_next else probe.FILLER])
        before = copy.copy(self.slot.content)
        if trust.may_reuse(before, self.scope, tokens, traits):
            result = await self.prefill(tokens, Prefill(size + 1, checks_logits=True), size)
            logprobs = {token: logprob for token, logprob in result.logprobs.items() if logprob is not None}
            ran_alone = len(self.state.table.free_slots()) == traits.slot_count - 1
            self.connection.store.note_reference(snapshot, Reference(tokens[-1], logprobs, ran_alone))
            if snapshot.held_tokens > size + MIN_GAIN_TOKENS:
                await self._bring_back_reply(snapshot, before)

    async def _bring_back_reply(self, snapshot: Snapshot, content: Content) -> None:
        conversation, prompt = content.conversation, content.prompt
        await self.erase()
        if await self.load(snapshot):
            restored = Content(scope=self.scope, prompt=prompt, tokens=snapshot.tokens, ending=Ending.REPLY)
            restored.held_tokens, restored.parked, restored.is_sound = snapshot.held_tokens, Parked.TAIL, True
            self.state.replace(self.slot, restored)
            self.state.seat(Turn(conversation), self.slot)

    async def _save(self, kind: Kind) -> Snapshot | None:
        content, connection, costs = self.slot.content, self.connection, self.state.costs
        self.trace.step(f"save {len(content.known_tokens)}")
        self.trace.enter(Phase.SAVE)
        await self._ensure_same_model()
        name = await connection.store.reserve(connection.shelf, content.held_tokens)
        if name is None:
            return None
        result = "failed"
        try:
            saved = await self._transfer("save", name)
            costs.save.observe(saved.tokens, saved.seconds, clock.now())
            tokens = content.known_tokens
            if saved.tokens < len(tokens) or (content.ending is Ending.EXACT and saved.tokens != len(tokens)):
                pool.observe_size(self.slot, saved.tokens, self.state)
                return None
            pool.observe_survival(self.slot, saved.tokens, self.state)
            owner = content.conversation.id if content.conversation else None
            scope = self.scope.within(self.state.traits.namespace)
            snapshot = Snapshot(name, scope, tokens, kind, saved.tokens, saved.size_bytes, clock.now(), owner)
            trust.observe_snapshot(snapshot, self.state.traits)
            if connection.store.commit(connection.shelf, snapshot):
                result = "done"
                return snapshot
            warn_once("save failed", connection.label, why="the file was cut short, or is above --slot-dir-size")
        except Refused as refusal:
            warn_once("save failed", connection.label, why=f"{refusal}; is the disk full?")
        finally:
            connection.store.abandon(connection.shelf, name)
            metrics.transfers.labels("save", result).inc()
        costs.save.observe_failure(clock.now())
        return None

    async def marks(self, tokens: Tokens, start: int, step: Prefill) -> tuple[tuple[int, ...], Json]:
        """Where the step's checkpoints will be, and the request field that asks for them."""
        wanted = [await self.connection.renderer.delimiter(tokens, start, at, step.end) for at in step.checkpoints_at]
        found = dict(mark for mark in wanted if mark is not None)
        delimiters = [{"role": "user", "delimiter": text} for text in found.values()]
        return tuple(sorted(found)), {"message_delimiters": delimiters} if found else {}

    async def send_prefill(
        self,
        tokens: list[int],
        options: Json,
        *,
        pins: bool = True,
        min_reuse: int = 0,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> Prefilled:
        """The caller answers for what the slot may reuse, and records what it then holds."""
        counted = 0

        def follow(reused: int, held: int) -> None:
            nonlocal counted
            self.station.started(self.claim)
            self._count(held - reused - counted)
            counted = held - reused
            if reused < min_reuse:
                raise RewindTooCostly
            if on_progress is not None:
                on_progress(reused, held)

        async with self.station.call(self.claim, pins=pins, floats=not pins):
            slot = self.slot if pins else None
            result = await self.connection.llama.prefill(tokens, slot.id if slot else None, options, follow)
            self.station.started(self.claim)
        if slot is not None:
            learning.observe_launch(slot, self.state)
        self._count(result.prefilled_tokens - counted)
        self.trace.prefill_seconds += result.seconds
        self.state.costs.observe_prefill(result.prefilled_tokens, result.seconds)
        await self.station.located(self.claim)
        return result

    async def _transfer(self, action: str, name: str) -> Transfer:
        llama = self.connection.llama
        async with self.station.call(self.claim):
            is_alone, started_at = len(self.state.table.claims) == 1, clock.now()
            transfer = await self._whole((llama.save if action == "save" else llama.restore)(self.slot.id, name))
        # Beside other work, the wall clock would also count the batch that the transfer waited for.
        seconds = clock.now() - started_at if is_alone and len(self.state.table.claims) == 1 else transfer.seconds
        metrics.transfer_time.labels(action).observe(seconds)
        return Transfer(transfer.tokens, transfer.size_bytes, seconds)

    async def _whole(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """The server cannot cancel a transfer, so the slot and the file stay reserved until it ends."""
        task = asyncio.ensure_future(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            try:
                if self.station.closed is None:
                    await asyncio.wait([task])
            finally:
                task.cancel()
            raise

    async def _ensure_same_model(self) -> None:
        if not await self.connection.is_unchanged():
            self.station.close(Code.UPSTREAM_DOWN, f"the model at {self.connection.label} has changed")
            raise Displaced

    def _count(self, tokens: int) -> None:
        if tokens > 0:
            self.trace.prefilled_tokens += tokens
            metrics.tokens_prefilled.inc(tokens)


def judge_restore(lease: Lease, reused_tokens: int, station: Station, trace: Trace) -> None:
    paid = learning.judge_restore(lease, reused_tokens, station.state)
    if paid is not None:
        metrics.transfers.labels("restore", "done" if paid else "useless").inc()
        trace.restore_failed |= not paid
