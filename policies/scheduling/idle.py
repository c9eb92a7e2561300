"""What a server does while nobody waits for it: work ahead, calibrate, and save."""

import math

from policies.cache.memory import NO_CHECKPOINTS
from policies.cache.slot_cache import Ending, Persisted, Scope, SlotCache
from policies.conversations.registry import Change, ChangeKind, Conversation
from policies.planning import ahead
from policies.planning.persist import is_worth_persisting, loses_reply, quiet_delay
from policies.planning.rules import RenderFirst
from policies.prompts.tokens import has_picture
from policies.records import Kind, Snapshot
from policies.scheduling.dispatch import Dispatcher
from policies.state import pool
from policies.state.forecasts import Forecast
from policies.state.jobs import Goal, Job
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Feature, Reason

_AHEAD_PAUSE_S = 0.25  # a client that needs no tool and no person is back sooner
_PRELOAD_PAUSE_S, _PROOF_PAUSE_S = 1.0, 2.0
_BEFORE_SLEEP_S = 10.0
_RECHECK_S = 1.0
_HALF_FORGOTTEN_S = 600

Next = float | RenderFirst  # when to ask again, or what to render before that


class IdleWork:
    def __init__(self, server: Server, dispatcher: Dispatcher) -> None:
        self._server, self._table, self._dispatcher = server, server.table, dispatcher
        self._preloaded: set[Kind] = set()
        self._fetched: set[Conversation | None] = set()  # from the RAM cache, at a stop

    def start_next(self) -> Next:
        server = self._server
        if server.jobs or self._table.claims or server.poisoned:
            return math.inf
        if any(server.requests()):  # for another model on the same hardware
            return server.now + _RECHECK_S
        due_at = math.inf
        for work in (self._prove_window, self._work_ahead, self._preload, self._save):
            if isinstance(wanted := work(), RenderFirst) or self._table.claims:
                return wanted
            due_at = min(due_at, wanted)
        return due_at

    def persist_for_shutdown(self) -> bool:
        """Starts the next save, the most valuable first, since time may run out. False once none is to come."""
        server, free = self._server, self._table.free_slots()
        free.sort(key=lambda slot: -_worth(slot.cache, server.now))
        for depth in (Persisted.TAIL, Persisted.FULLY):
            for slot in free:
                if slot.cache.window_floor and slot.cache.persisted is not Persisted.FULLY:
                    return bool(self._dispatcher.vacate(slot))  # nobody will guard it
                if self._would_be_lost(slot.cache, depth):
                    return bool(self._dispatcher.persist(slot, depth))
        in_ram = [cache for owner, cache in server.ram.entries.items() if owner not in self._fetched]
        wanted = [cache for cache in in_ram if self._would_be_lost(cache, Persisted.TAIL) and server.caps.has_ram_tier]
        if not wanted or not free:
            # A request that was just hung up on keeps its slot until a poll shows that idle.
            is_stopping = any(slot.unsure_from is not None and slot.abandoned_tokens for slot in self._table.slots)
            return is_stopping and server.caps.uses_snapshots and server.location.is_visible
        cache, job = max(wanted, key=lambda cache: _worth(cache, server.now)), self._dispatcher.new_job(Goal.PERSIST)
        job.conversation, job.prompt, job.scope = cache.conversation, cache.prompt, cache.scope or Scope()
        job.depth, job.change = Persisted.TAIL, Change(ChangeKind.EXTENDED)
        self._fetched.add(job.conversation)
        return bool(self._dispatcher.begin(job, free[-1]))

    def _would_be_lost(self, cache: SlotCache, depth: Persisted) -> bool:
        server = self._server
        saves = server.catalog.is_persistent and server.location.is_visible
        return saves and cache.is_live and is_worth_persisting(cache, depth, server)

    def _prove_window(self) -> float:
        """A conversation makes room by way of the RAM cache. If none can, the next cold request's slot is used."""
        server, free = self._server, self._table.free_slots()
        if not server.caps.defers_proof or not free:
            return math.inf
        if (due_at := server.served_at + _PROOF_PAUSE_S) > server.now:
            return due_at
        slot = min(free, key=lambda slot: (slot.cache.is_live, slot.cache.held_tokens))
        if slot.cache.is_live and slot.cache.persisted is Persisted.NO and server.fits_ram(slot.cache):
            self._dispatcher.persist(slot, Persisted.NO, erases=True).keeps_in_ram = True
            return math.inf
        server.caps.is_awaited = server.caps.defers_proof = False
        if slot.cache.is_known and not slot.cache.is_live:
            self._dispatcher.begin(self._dispatcher.new_job(Goal.CALIBRATE), slot)
        return math.inf

    def _may_work_ahead(self) -> bool:
        server, caps = self._server, self._server.caps
        is_steered = (
            caps.clears_idle_slots is False
            and not caps.ignores_cache
            and server.now > server.foreign_at + _HALF_FORGOTTEN_S
        )
        is_awake = server.now < server.served_at + caps.sleeps_after_s / 2
        return Feature.WORK_AHEAD not in caps.without and is_steered and is_awake

    def _work_ahead(self) -> Next:
        server, due_at = self._server, math.inf
        if not self._may_work_ahead() or server.caps.memory == NO_CHECKPOINTS:
            return due_at
        for forecast in reversed(server.forecasts.pending.values()):
            if (slot := self._slot_for(forecast)) is None:
                continue
            if (earliest := server.served_at + _AHEAD_PAUSE_S) > server.now:
                return earliest
            if forecast.base.lacks(cut_points=False):
                return RenderFirst(forecast.base, with_cut_points=False)
            if forecast.base.tokens is not None and forecast.prompt.lacks(cut_points=True):
                return RenderFirst(forecast.prompt, with_cut_points=False)
            if forecast.base.tokens is None or forecast.prompt.tokens is None or ahead.is_right(forecast, slot):
                continue
            # A copy cannot be cancelled, so it waits for a pause that is as long.
            keeping_s = ahead.keeping_seconds(forecast, slot, server)
            if (earliest := earliest + (keeping_s or 0)) > server.now:
                due_at = min(due_at, earliest)
            elif (keeping_s is not None or not forecast.record.goes_back) and self._start(forecast, slot):
                break
        return due_at

    def _slot_for(self, forecast: Forecast) -> Slot | None:
        """Its own, or else one that nobody needs, if the conversation is expected back."""
        server, conversation = self._server, forecast.conversation
        if conversation.is_finished or conversation.gave_nan or forecast.prompt.source is None:
            return None
        if (own := server.slot_of(conversation)) is not None:
            is_open = own.cache.is_known and forecast.left is not own.cache.tokens
            return own if own.is_free and is_open and own.cache.scope in (None, forecast.scope) else None
        if (
            not conversation.is_expected(server.now)
            or server.caps.is_guarded
            or forecast.returned_at >= server.served_at
        ):
            return None
        spare = (slot for slot in self._table.free_slots() if slot.cache.is_known and not slot.cache.is_live)
        return min(spare, key=lambda slot: (not slot.cache.is_empty, slot.used_at), default=None)

    def _start(self, forecast: Forecast, slot: Slot) -> bool:
        server, job = self._server, self._dispatcher.new_job(Goal.WARM)
        job.forecast, job.conversation, job.prompt, job.scope = (
            forecast,
            forecast.conversation,
            forecast.prompt,
            forecast.scope,
        )
        job.change, is_own = Change(ChangeKind.EXTENDED), slot is server.slot_of(job.conversation)
        if pool.is_oversized(job, server) or pool.slots_at_risk(job, slot, server):
            return False
        forecast.returned_at = forecast.returned_at if is_own else server.served_at
        self._dispatcher.begin(job, slot, Reason.WARM if is_own else Reason.SPARE)
        return True

    def _preload(self) -> float:
        """After a start: the conversation that was saved last, and the shared prefix that was used last."""
        server = self._server
        if server.has_served or not self._may_work_ahead() or not server.caps.uses_snapshots or server.caps.is_guarded:
            return math.inf
        empty = [slot for slot in self._table.free_slots() if slot.cache.is_empty]
        room = (
            server.caps.pool_tokens
            - sum(slot.cache.held_tokens for slot in self._table.slots) * server.caps.may_mix_slots
        )
        for kind in (kind for kind in (Kind.CONVERSATION, Kind.SHARED) if kind not in self._preloaded and empty):
            stored = (s for s in server.catalog.in_namespace(server.caps.namespace) if s.kind is kind)
            if (snapshot := max(stored, key=lambda s: (s.used_at, len(s.tokens)), default=None)) is None:
                continue
            if (due_at := server.served_at + _PRELOAD_PAUSE_S) > server.now:
                return due_at
            self._preloaded.add(kind)
            if snapshot.held_tokens < room and not (server.caps.shares_window_cells and has_picture(snapshot.tokens)):
                self._dispatcher.begin(self._loading(snapshot), empty[0])
                break
        return math.inf

    def _loading(self, snapshot: Snapshot) -> Job:
        job = self._dispatcher.new_job(Goal.WARM)
        job.snapshot, job.scope = snapshot, Scope(*snapshot.scope.split("/", 2)[1:])
        return job

    def _save(self) -> float:
        server, due_at = self._server, math.inf
        sleeps_after_s = server.caps.sleeps_after_s
        before_sleep = server.served_at + max(sleeps_after_s / 2, sleeps_after_s - _BEFORE_SLEEP_S)
        for slot in self._table.free_slots():
            if self._would_be_lost(slot.cache, Persisted.FULLY):
                due_at = min(due_at, before_sleep)
                if before_sleep <= server.now:
                    self._dispatcher.persist(slot, Persisted.FULLY).is_awaited = False
                    break
            if (delay_s := quiet_delay(slot.cache, server)) is None:
                continue
            if server.served_at + delay_s > server.now:
                due_at = min(due_at, server.served_at + delay_s)
            elif not loses_reply(slot.cache, server):
                self._dispatcher.persist(slot, Persisted.TAIL).is_awaited = False
                break
            elif self._seal_reply(slot):
                break
        return due_at if due_at > server.now else math.inf

    def _seal_reply(self, slot: Slot) -> bool:
        """A few more tokens make it known what the slot holds, so that it can be saved with its reply."""
        forecast = self._server.forecasts.pending.get(slot.cache.conversation) if slot.cache.conversation else None
        if (
            forecast is None
            or forecast.left is not None
            or forecast.prompt.cut_points is None
            or forecast.base.tokens is None
        ):
            return False
        is_longer = slot.cache.ending is Ending.REPLY and forecast.prompt.cut_points.tail > slot.cache.held_tokens
        return is_longer and ahead.is_right(forecast, slot) and self._start(forecast, slot)


def _worth(cache: SlotCache, now: float) -> float:
    """Its size, times the chance that it returns, which falls with its age."""
    return cache.held_tokens / (_HALF_FORGOTTEN_S + now - cache.conversation.seen_at) if cache.conversation else 0
