"""What a server does while nobody waits for it: work ahead, calibrate, and save."""

import math

from policies.cache.slot_cache import Depth, SlotCache
from policies.conversations.registry import Change, ChangeKind
from policies.planning import ahead, aside, gate
from policies.planning.persist import is_worth_saving, quiet_delay
from policies.planning.rules import RenderFirst
from policies.scheduling.dispatch import Dispatcher
from policies.state import pool
from policies.state.forecasts import Forecast
from policies.state.jobs import Goal, Job, Saving
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Feature, Move, Reason

_AHEAD_PAUSE_S = 0.25  # a client that waits for no tool and no user sends its next request sooner than this
_PRELOAD_PAUSE_S = 1.0
_BEFORE_SLEEP_S = 10.0
_RECHECK_S = 1.0
_HALF_FORGOTTEN_S = 600

Next = float | RenderFirst  # when to ask again, or what to render before that


class IdleWork:
    def __init__(self, server: Server, dispatcher: Dispatcher) -> None:
        self._server, self._table, self._dispatcher = server, server.table, dispatcher
        self._calibrated_at = self._swapped_at = -math.inf  # the start of the last pause in which each was tried
        self._calibration_pause_s = _AHEAD_PAUSE_S  # doubles with each try, since a request can cut a try short
        self._stint_ended_at = -math.inf  # when the last work on a second prompt ended; infinite while it runs

    def start_next(self) -> Next:
        server = self._server
        if server.jobs or self._table.claims or server.poisoned:
            return math.inf
        if any(server.requests()):  # requests for another model on the same hardware
            return server.now + _RECHECK_S
        due_at = math.inf
        for work in (self._calibrate, self._work_ahead, self._save, self._work_aside, self._start_afresh):
            if isinstance(wanted := work(), RenderFirst) or self._table.claims:
                return wanted
            due_at = min(due_at, wanted)
        return due_at

    def persist_for_shutdown(self) -> bool:
        """During a shutdown, starts saving one more cached conversation to a file.

        The most valuable goes first, since time may run out. Returns False once nothing is left to save or to wait for.
        """
        server, free = self._server, self._table.free_slots()
        if server.info.is_in_router and server.caps.needs_calibration and server.catalog.is_persistent:
            self._calibrate()
            if self._table.claims or self._table.has_unpolled_work:
                return True
        free.sort(key=lambda slot: -_worth(slot.cache, server.now))
        for depth in (Depth.TAIL, Depth.FULLY):
            for slot in free:
                if slot.cache.window_floor and slot.cache.save_tried is not Depth.FULLY:
                    return bool(self._dispatcher.vacate(slot))  # after the exit, nothing would stop a wrong reuse
                if self._would_be_lost(slot.cache, depth):
                    return bool(self._dispatcher.persist(slot, Saving(depth)))
        wanted = [cache for cache in server.model.ram if self._would_be_lost(cache, Depth.TAIL)]
        if not wanted or not free or not server.caps.has_ram_tier:
            # A request that was just hung up on keeps its slot until a poll shows the slot idle.
            is_stopping = any(slot.unsure_from is not None and slot.abandoned_tokens for slot in self._table.slots)
            return is_stopping and server.caps.uses_snapshots and server.location.is_visible
        cache = max(wanted, key=lambda cache: _worth(cache, server.now))
        cache.save_tried = Depth.TAIL
        return bool(self._dispatcher.persist(free[-1], Saving(Depth.TAIL), cache))

    def _would_be_lost(self, cache: SlotCache, depth: Depth) -> bool:
        server = self._server
        saves = server.catalog.is_persistent and server.location.is_visible
        return saves and cache.is_live and is_worth_saving(cache, depth, server)

    def _calibrate(self) -> float:
        """While the server is idle, starts the proxy's short test of the model, if that test was put off earlier.

        The test needs a slot that no conversation needs, so a conversation may first be moved to the server's RAM
        cache. Returns the time at which to call this function again.
        """
        server, caps, free = self._server, self._server.caps, self._table.free_slots()
        is_due = caps.defers_proof or (caps.needs_calibration and (caps.has_ram_tier or caps.info.is_in_router))
        if not is_due or not free or self._calibrated_at >= server.served_at:
            return math.inf
        if (due_at := server.served_at + self._calibration_pause_s) > server.now and not server.is_shutting_down:
            return due_at
        if caps.pins_use_ram_cache is None and self._table.has_unpolled_work:
            return math.inf  # the poll that is about to come shows whether this build can swap the slot out
        slot = min(free, key=lambda slot: (slot.cache.is_live, slot.cache.held_tokens))
        if slot.cache.is_live and self._swapped_at < server.served_at and server.fits_ram(slot.cache):
            self._swapped_at = server.served_at
            self._dispatcher.persist(slot, Saving(erases=True))
            return math.inf
        self._calibrated_at = server.served_at
        may_be_anothers = not slot.cache.is_known and (server.was_used_before or server.has_foreign_work)
        if not slot.cache.is_live and not may_be_anothers:
            self._calibration_pause_s *= 2
            job = self._dispatcher.new_job(Goal.CALIBRATE)
            job.is_in_pause = not server.is_shutting_down
            self._dispatcher.begin(job, slot)
        elif caps.defers_proof:
            # No slot is spare for the test in a pause, so the next request with nothing cached waits for it.
            caps.defer_proof(is_deferred=False)
        return math.inf

    def _open_forecasts(self, *, are_aside: bool = False) -> list[Forecast]:
        """Returns the predicted prompts that the proxy may prefill now, while the server is idle.

        With `are_aside` they are the alternative prompts that are built in files, such as a request for a summary.
        Otherwise they are the expected next prompts.
        """
        server, caps = self._server, self._server.caps
        is_steered = caps.clears_idle_slots is False and server.now > server.foreign_at + _HALF_FORGOTTEN_S
        is_awake = server.now < server.served_at + caps.sleeps_after_s / 2
        if Feature.WORK_AHEAD in caps.without or caps.ignores_cache or not is_steered or not is_awake:
            return []
        # Under `--cache-reuse` a reply's state must stay as it is, since the server may shift any part of it.
        harmless = (each for each in server.forecasts.pending if each.conversation is None or not caps.may_shift)
        moves = (Move.BET, *[Move.ASIDE] * are_aside)
        wanted = (each for each in harmless if bool(each.aside) is are_aside)
        return [each for each in wanted if not any(server.has_stepped_back(move, each.party) for move in moves)]

    def _work_ahead(self) -> Next:
        server, due_at = self._server, math.inf
        for forecast in self._open_forecasts():
            if forecast.tried_at >= server.served_at or (slot := self._slot_for(forecast)) is None:
                continue
            earliest = server.served_at + (_AHEAD_PAUSE_S if forecast.conversation else _PRELOAD_PAUSE_S)
            if earliest > server.now:
                return earliest
            for prompt in filter(None, (forecast.base, forecast.prompt)):
                if prompt.lacks(cut_points=True):
                    return RenderFirst(prompt, with_cut_points=True)
            if (wanted_at := server.served_at + ahead.delay_seconds(forecast, slot.cache, server)) > server.now:
                due_at = min(due_at, wanted_at)
            elif self._start(forecast, slot):
                break
        return due_at

    def _work_aside(self) -> Next:
        """In a long pause, starts to prefill one more part of an alternative prompt for the latest conversation.

        Such a prompt, say a request for a summary, is built up in a file. Returns the time at which to call this
        function again, or a prompt that must be rendered into tokens first.
        """
        server, due_at = self._server, math.inf
        self._stint_ended_at = min(self._stint_ended_at, server.now)
        for forecast in self._open_forecasts(are_aside=True):
            conversation, slot = forecast.conversation, aside.slot_for(forecast, server)
            is_open = conversation is server.last_speaker and forecast.tried_at < server.served_at
            if conversation is None or slot is None or not is_open:
                continue
            idle_since = max(server.served_at, self._stint_ended_at)
            wanted_at, seconds = aside.next_stint(conversation, slot.cache, idle_since, server)
            if wanted_at > server.now:
                due_at = min(due_at, wanted_at)
            elif forecast.prompt.lacks(cut_points=True):
                return RenderFirst(forecast.prompt, with_cut_points=True)
            elif forecast.prompt.cut_points is not None and self._start_a_stint(forecast, slot, seconds):
                break
        return due_at

    def _start_a_stint(self, forecast: Forecast, slot: Slot, seconds: float) -> bool:
        server, job = self._server, self._job_for(forecast)
        if pool.is_oversized(job, server) or pool.slots_at_risk(job, slot, server):
            return False
        if (end := aside.stint_end(job, slot.cache, seconds, server)) is None:
            return False
        forecast.stops_at, self._stint_ended_at = end, math.inf
        if slot.cache.is_live and (back := server.forecasts.of(forecast.conversation)) is not None:
            back.parked_from, back.tried_at = slot, 0.0
        self._dispatcher.begin(job, slot)
        return True

    def _start_afresh(self) -> float:
        """In a long pause, starts to prefill a conversation anew if restoring it from a file has slowed its replies.

        No file holds the cache of a draft model, so speculative decoding can be worse after a restore. Returns the time
        at which to call this function again.
        """
        server, due_at = self._server, math.inf
        for forecast in self._open_forecasts():
            slot = server.slot_of(forecast.conversation)
            is_rendered = forecast.base is not None and forecast.prompt.cut_points is not None
            if forecast.starts_afresh or not is_rendered or not slot or not self._slot_for(forecast):
                continue
            if (wanted_at := server.served_at + ahead.afresh_delay(slot.cache, server)) > server.now:
                due_at = min(due_at, wanted_at)
                continue
            forecast.starts_afresh = True
            if self._start(forecast, slot):
                break
        return due_at

    def _slot_for(self, forecast: Forecast) -> Slot | None:
        """Returns the slot in which to prefill a predicted prompt, or None if no slot may be used.

        That is the conversation's own slot or one that nobody needs, or an empty one if the prompt belongs to no
        conversation.
        """
        server, conversation, free = self._server, forecast.conversation, self._table.free_slots()
        if conversation is None:
            is_crowded = server.caps.may_mix_slots and any(slot.cache.held_tokens for slot in free)
            is_wanted = server.caps.uses_snapshots and not server.caps.is_guarded and not is_crowded
            return next((slot for slot in free if slot.cache.is_empty and is_wanted), None)
        if conversation.is_finished or conversation.gave_nan:
            return None
        own = server.slot_of(conversation)
        if own is not None and forecast.base is None:
            # A client can discard a summary, so the history that it has summed up must not be lost to a guess.
            has_other = not server.caps.may_mix_slots and any(not slot.cache.is_live for slot in free)
            own = own if not has_other and gate.may_park(own.cache, forecast.party, server) else None
        if own is not None:
            return own if own.is_free and own.cache.is_known and own.cache.scope in (None, forecast.scope) else None
        if forecast.parked_from in free and forecast.parked_from and not forecast.parked_from.cache.is_live:
            return forecast.parked_from
        others = (cache.conversation for cache in server.caches() if cache.is_live)
        is_latest = all(other and other.seen_at <= conversation.seen_at for other in others)
        if server.caps.is_guarded or not is_latest or not conversation.is_expected(server.now):
            return None
        # In a shared pool the forecast takes a used slot before an empty one, so that its cells come first.
        guesses = [each.prompt for each in server.forecasts.pending if each is not forecast and not each.aside]
        spare = [s for s in free if s.cache.is_known and not s.cache.is_live and s.cache.prompt not in guesses]
        return min(spare, key=lambda s: (s.cache.is_empty == server.caps.may_mix_slots, s.used_at), default=None)

    def _job_for(self, forecast: Forecast) -> Job:
        """Returns a new background job, not yet started, that would prefill a predicted prompt.

        It also marks the prediction as tried in the present pause between requests.
        """
        job, forecast.tried_at = self._dispatcher.new_job(Goal.WARM), self._server.served_at
        job.forecast, job.prompt = forecast, forecast.prompt
        # Only a guess that builds on its conversation's last request takes the place of that conversation's state.
        job.conversation = forecast.conversation if forecast.base else None
        job.scope, job.party, job.change = forecast.scope, forecast.party, Change(ChangeKind.EXTENDED)
        return job

    def _start(self, forecast: Forecast, slot: Slot) -> bool:
        server, job = self._server, self._job_for(forecast)
        # An exact end adds a checkpoint, which the gate refuses beside a draft. There the save rewinds a few tokens.
        forecast.is_saved = quiet_delay(slot.cache, server) is not None and not server.caps.has_draft_state
        if pool.is_oversized(job, server) or pool.slots_at_risk(job, slot, server):
            return False
        server.observe_lora(job.scope.lora)
        self._dispatcher.begin(job, slot, Reason.WARM if slot is server.slot_of(job.conversation) else Reason.SPARE)
        return True

    def _save(self) -> float:
        server, due_at = self._server, math.inf
        sleeps_after_s = server.caps.sleeps_after_s
        before_sleep = max(sleeps_after_s / 2, sleeps_after_s - _BEFORE_SLEEP_S)
        for slot in self._table.free_slots():
            last_chance = before_sleep if self._would_be_lost(slot.cache, Depth.FULLY) else None
            for depth, delay_s in ((Depth.FULLY, last_chance), (Depth.TAIL, quiet_delay(slot.cache, server))):
                if delay_s is not None and server.served_at + delay_s <= server.now:
                    self._dispatcher.persist(slot, Saving(depth, is_awaited=False))
                    return math.inf
                due_at = min(due_at, math.inf if delay_s is None else server.served_at + delay_s)
        return due_at


def _worth(cache: SlotCache, now: float) -> float:
    """Returns a score for how much a conversation's cached state is worth saving, or 0 if it has no conversation.

    The score grows with the state's size and falls with its idle time, as does the chance that the conversation
    returns.
    """
    return cache.held_tokens / (_HALF_FORGOTTEN_S + now - cache.conversation.seen_at) if cache.conversation else 0
