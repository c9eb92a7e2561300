"""Runs the steps that warm, save or empty a slot. When one fails, the request is still forwarded."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any, TypeVar

import orjson

from policies import learning, pool, probe, windows
from policies.contents import Content, Ending, Scope
from policies.preparation import needs_rendering, next_step
from policies.prompts import Json
from policies.slots import Claim, Slot
from policies.snapshots import Kind, Match, Snapshot
from policies.steps import Forward, Prefill, Probe, Restore, Save, Scrub
from policies.tokens import Tokens
from policies.turns import Lease
from proxy import clock, metrics
from proxy.errors import Code, Displaced, NonFinite, PoolOverflow
from proxy.llama import Prefilled, Refused, Transfer
from proxy.logs import log, warn_once
from proxy.station import Station
from proxy.trace import Phase, Trace

_RESTORE_RETRIES = 2
_FILLER_TOKEN = 1000
_FLUSHES = 3
_CACHE_BLOCK_TOKENS = 256  # attention reads whole blocks of cells, used or not
_FLUSH_MARGIN_TOKENS = 64  # the server generates a little more before it notices a hang-up
_Result = TypeVar("_Result")


class RewindTooCostly(Exception):
    """The slot no longer holds what was to be saved."""


class Executor:
    def __init__(self, station: Station, claim: Claim, scope: Scope, trace: Trace) -> None:
        self.station, self.claim, self.scope, self.trace = station, claim, scope, trace
        self.state, self.connection = station.state, station.connection
        self.options: Json = {"lora": orjson.loads(scope.lora)} if scope.lora else {}

    @property
    def slot(self) -> Slot:
        if self.claim.slot is None or self.claim.is_displaced:
            raise Displaced
        return self.claim.slot

    async def prepare(self, lease: Lease) -> None:
        turn = lease.turn
        await self.station.look_before_sending()
        if turn.prompt is not None and needs_rendering(turn, self.state):
            await self.connection.renderer.fill(turn.prompt)
        if turn.tokens is not None and lease.position * 2 < len(turn.tokens) and self.state.traits.uses_snapshots:
            await self.station.wait_for_arrivals()
        while not lease.is_displaced:
            step = next_step(lease, self.state, clock.now())
            if isinstance(step, Forward):
                lease.is_preparing = False
                return
            try:
                await self._run(step, lease)
            except Refused as refusal:
                if PoolOverflow.MESSAGE in refusal.message:
                    raise PoolOverflow from None
                if turn.is_unaided:
                    raise  # only a scrub that the answer depends on is tried again
                log.warning("step failed", step=type(step).__name__.lower(), status=refusal.status)
                turn.is_unaided, lease.may_save = True, False
            self.station.settle()
        raise Displaced

    async def _run(self, step: Probe | Scrub | Restore | Prefill | Save, lease: Lease) -> None:
        lease.has_just_scrubbed = False
        match step:
            case Probe():
                lease.may_probe = False
                await self.probe()
            case Scrub():
                await self.scrub()
                lease.has_just_scrubbed = True
            case Restore(match):
                await self._restore(match, lease)
            case Prefill():
                await self._prefill_for(lease, step)
            case Save(kind):
                lease.may_save = await self.save(kind)

    async def probe(self) -> None:
        self.trace.step("probe")
        self.trace.enter(Phase.PREFILL)
        traits, connection = self.state.traits, self.connection
        self.state.replace(self.slot, Content(is_known=False))
        start, saves = 0, []
        for tokens, step in probe.experiments(await connection.renderer.tokenizer.tokenize(probe.TEXT, remember=False)):
            options = {"n_probs": 5, "cache_prompt": start > 0} | (await self._marks(tokens, start, step))[1]
            result = await self._send_prefill(tokens[: step.end].tolist(), options, pins=True)
            start = self.slot.content.held_tokens = step.end
            try:
                saves.append(await self.save_scratch())
            except Refused as refusal:
                traits.can_save = False
                warn_once(
                    "snapshots are off", connection.label, upstream=connection.label, why=f"saving gave {refusal}"
                )
                return
        traits.rewind, traits.checkpoint_spacing = probe.conclude(result.reused_tokens)
        first, saved = saves[0], saves[-1]
        per_token = (saved.size_bytes - first.size_bytes) / max(1, saved.tokens - first.tokens)
        traits.file_growth = saved.size_bytes - per_token * saved.tokens, per_token
        connection.shelf.is_visible = connection.store.take_scratch(connection.shelf, saved.size_bytes)
        if connection.store.folder is not None and not connection.shelf.is_visible:
            why = "--slot-dir is not this server's --slot-save-path"
            warn_once("snapshots last for this run only", connection.label, upstream=connection.label, why=why)
        canary = {token: logprob for token, logprob in result.logprobs.items() if logprob is not None}
        traits.namespace = await connection.store.namespace(connection.identity(saved.size_bytes), canary)
        for snapshot in self.state.catalog.all():
            if snapshot.scope.startswith(traits.namespace):
                windows.observe_snapshot(snapshot, self.state)
        self.state.replace(self.slot, Content(scope=Scope(), held_tokens=start, ending=Ending.REPLY))

    async def scrub(self, *, erase_first: bool = False) -> None:
        """`erase_first` keeps the state out of the server's RAM cache."""
        self.trace.step("scrub")
        self.trace.enter(Phase.RESTORE)
        can_erase = self.state.traits.can_save
        if erase_first and can_erase:
            await self.erase()
        self.state.replace(self.slot, Content(is_known=False))
        await self._send_prefill([0], self.options | {"cache_prompt": False}, pins=True)
        self.state.replace(self.slot, Content(scope=self.scope, held_tokens=1, ending=Ending.REPLY))
        if can_erase:
            await self.erase()

    async def flush(self, held_tokens: int) -> None:
        """Erasing frees cache cells but leaves their NaN, which leaks into whatever is computed beside them."""
        await self.scrub(erase_first=True)
        for attempt in range(_FLUSHES):
            blocks = math.ceil((held_tokens + _FLUSH_MARGIN_TOKENS) / _CACHE_BLOCK_TOKENS) * 2**attempt
            size = min(blocks * _CACHE_BLOCK_TOKENS, self.state.traits.context_tokens - 1)
            self.trace.step(f"flush {size}")
            self.state.replace(self.slot, Content(is_known=False))
            filler = [_FILLER_TOKEN + position % 100 for position in range(size)]
            result = await self._send_prefill(filler, self.options | {"cache_prompt": False, "n_probs": 1}, pins=True)
            await self.scrub(erase_first=True)
            if None not in result.logprobs.values():
                return

    async def erase(self) -> int:
        async with self.station.call(self.claim):
            erased = await self._whole(self.connection.llama.erase(self.slot.id))
        self.state.replace(self.slot, Content())
        return erased

    async def prefill(
        self, tokens: Tokens, step: Prefill, start: int, *, min_reuse: int = 0, **extra: object
    ) -> Prefilled:
        """`start` is where the slot is believed to be."""
        self.trace.step(f"prefill {step.end}")
        self.trace.enter(Phase.PREFILL)
        marks, delimiters = await self._marks(tokens, start, step)
        options = self.options | {"n_probs": int(step.checks_logits)} | delimiters | extra
        pins = self.claim.slot is not None and not self.state.traits.clears_idle_slots
        prefix = tokens[: step.end].tolist()
        self.state.prefill_ends.add(step.end)
        try:
            if step.may_be_held:
                sidestep = [*prefix[:-1], int(prefix[-1] == 0)]
                await self._send_prefill(sidestep, options, pins=pins, min_reuse=min_reuse)
                pins = self.claim.slot is not None and not self.state.traits.clears_idle_slots
            result = await self._send_prefill(prefix, options, pins=pins, min_reuse=min_reuse)
        except Refused:
            if self.claim.slot is not None:
                self.state.replace(self.claim.slot, Content(is_known=False))
            raise
        except asyncio.CancelledError:
            if pins and self.claim.slot is not None:  # the retry goes on from wherever the server stops
                self.claim.slot.content.advance(tokens[: step.end], Ending.CUT_SHORT, step.end, start, [])
                self.claim.slot.content.scope = self.scope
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

    async def save(self, kind: Kind) -> bool:
        content, connection, costs = self.slot.content, self.connection, self.state.costs
        self.trace.step(f"save {len(content.known_tokens)}")
        self.trace.enter(Phase.SAVE)
        await self._ensure_same_model()
        name = await connection.store.reserve(connection.shelf, content.held_tokens)
        if name is None:
            return False
        result = "failed"
        try:
            saved = await self._transfer("save", name)
            costs.save.observe(saved.tokens, saved.seconds, clock.now())
            tokens = content.known_tokens
            if saved.tokens < len(tokens) or (content.ending is Ending.EXACT and saved.tokens != len(tokens)):
                pool.observe_size(self.slot, saved.tokens, self.state)
                return False
            pool.observe_survival(self.slot, saved.tokens, self.state)
            owner = content.conversation.id if content.conversation else None
            scope = self.scope.within(self.state.traits.namespace)
            snapshot = Snapshot(name, scope, tokens, kind, saved.tokens, saved.size_bytes, clock.now(), owner)
            windows.observe_snapshot(snapshot, self.state)
            if connection.store.commit(connection.shelf, snapshot):
                result = "done"
                return True
            warn_once("save failed", connection.label, why="the file was cut short, or is above --slot-dir-size")
        except Refused as refusal:
            warn_once("save failed", connection.label, why=f"{refusal}; is the disk full?")
        finally:
            connection.store.abandon(connection.shelf, name)
            metrics.transfers.labels("save", result).inc()
        costs.save.observe_failure(clock.now())
        return False

    async def _prefill_for(self, lease: Lease, step: Prefill) -> None:
        turn, start = lease.turn, lease.position
        assert turn.tokens is not None
        extra = {"cache_prompt": False} if turn.must_recompute else {}
        lease.prefills += 1
        lease.position = max(start, step.end)
        turn.must_recompute = False
        if lease.slot is not None:
            lease.slot.content.tokens, lease.slot.content.prompt = lease.slot.content.known_tokens, None
        result = await self.prefill(turn.tokens, step, 0 if extra else start, **extra)
        judge_restore(lease, result.reused_tokens, self.station, self.trace)
        if lease.slot is not None:
            lease.slot.content.prompt = turn.prompt
        elif not self.state.traits.clears_idle_slots:
            raise Displaced

    async def _restore(self, match: Match, lease: Lease) -> None:
        snapshot, store = match.snapshot, self.connection.store
        self.trace.step(f"restore {match.reusable_tokens}")
        self.trace.enter(Phase.RESTORE)
        snapshot.readers += 1
        restored = None
        try:
            await self._ensure_same_model()
            if store.is_intact(snapshot):
                self.state.replace(self.slot, Content(is_known=False))
                restored = await self._transfer("restore", snapshot.name)
        except Refused:
            # A restore does not purge idle slots as a prefill would, so the file may be fine.
            lease.turn.refused_restores += 1
            may_lack_room = self.state.traits.shares_pool is not False and pool.is_overfull(self.state)
            if may_lack_room and lease.turn.refused_restores <= _RESTORE_RETRIES:
                self.state.traits.shares_pool = True
                raise Displaced from None
        finally:
            snapshot.readers -= 1
        if restored is None or (restored.tokens, restored.size_bytes) != (snapshot.held_tokens, snapshot.size_bytes):
            metrics.transfers.labels("restore", "failed").inc()
            self.trace.restore_failed = True
            store.drop(snapshot)
            await self.scrub()
            lease.has_just_scrubbed = True
            return
        costs = self.state.costs
        costs.restore.observe(restored.tokens, restored.seconds, clock.now())
        if restored.seconds > max(1.0, costs.prefill_seconds(restored.tokens)):
            why = f"one of {restored.tokens} tokens took {restored.seconds:.1f} s, longer than their prefill"
            warn_once("restores are slow", self.connection.label, upstream=self.connection.label, why=why)
        learning.observe_restore(lease, match, self.state, clock.now())
        store.note_use(snapshot)
        lease.may_restore = False

    async def _marks(self, tokens: Tokens, start: int, step: Prefill) -> tuple[tuple[int, ...], Json]:
        """Where the step's checkpoints will be, and the request field that asks for them."""
        wanted = [await self.connection.renderer.delimiter(tokens, start, at, step.end) for at in step.checkpoints_at]
        found = dict(mark for mark in wanted if mark is not None)
        delimiters = [{"role": "user", "delimiter": text} for text in found.values()]
        return tuple(sorted(found)), {"message_delimiters": delimiters} if found else {}

    async def _send_prefill(self, tokens: list[int], options: Json, *, pins: bool, min_reuse: int = 0) -> Prefilled:
        counted = 0

        def on_progress(reused: int, held: int) -> None:
            nonlocal counted
            self.station.started(self.claim)
            self._count(held - reused - counted)
            counted = held - reused
            if reused < min_reuse:
                raise RewindTooCostly

        async with self.station.call(self.claim, pins=pins, floats=not pins):
            slot = self.slot if pins else None
            result = await self.connection.llama.prefill(tokens, slot.id if slot else None, options, on_progress)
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
