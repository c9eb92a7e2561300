"""All that is known about one loaded model on one server. Rules only read it; `planning.learning` writes it."""

import math
from collections.abc import Iterator
from typing import Literal

from policies.cache import drafts, trust
from policies.cache.baseline import Baseline
from policies.cache.capabilities import Capabilities
from policies.cache.catalog import Catalog, Match, SaveLocation
from policies.cache.costs import MIN_GAIN_TOKENS, Costs
from policies.cache.ledger import Ledger
from policies.cache.model import Query, ServerModel, Start, longest_without_swap, shared_tokens
from policies.cache.slot_cache import Scope, SlotCache
from policies.commands import Command, Log, Tally
from policies.conversations.registry import Conversation
from policies.events import Reading
from policies.prompts.tokens import Tokens, common_prefix
from policies.state.forecasts import Forecasts
from policies.state.habits import Habits
from policies.state.jobs import Attempt, Goal, Job, Phase
from policies.state.slots import PendingPoll, Slot, SlotTable
from policies.views import Loss, Move, Party

_SLOW_SWAP_S = 1.0  # a swap may take this much longer than a file would, since the RAM cache keeps more
_COMPANY_LASTS_S = 60


class Server:
    def __init__(
        self,
        id: int,
        caps: Capabilities,
        readings: tuple[Reading, ...],
        catalog: Catalog,
        ledger: Ledger,
        all_jobs: dict[int, Job],
        out: list[Command],
        now: float,
    ) -> None:
        self.id, self.info, self.caps, self.catalog, self.ledger, self.out = id, caps.info, caps, catalog, ledger, out
        self.now = now  # the time of the event that is being handled
        self.costs = Costs()
        self.table: SlotTable[Attempt] = SlotTable(readings)
        self.model, self.baseline = ServerModel(caps), Baseline(caps)
        self.forecasts, self.habits = Forecasts(), Habits()
        self.location = SaveLocation(self.info.label)
        self.jobs: dict[Job, None] = {}  # all jobs that have not ended
        self.rendering: list[Job] = []
        self.queue: list[Job] = []
        self.upstream: int | None = None  # known from its first request on
        self.connected_at = now
        self.served_at = now  # when its last request ended
        self.crowded_at = -math.inf  # when it last had several requests that people wait for
        self.has_queued = False  # an answered request has found another there, and neither was a title
        self.is_shutting_down = False
        self.poisoned: dict[Slot, int] = {}  # how many tokens with NaN each slot holds, until it is cleaned
        self.faults = 0  # times that non-finite logits were confirmed
        self.first_lora: str | None = None
        self.was_used_before = any(reading.task_id is not None for reading in readings)
        self.foreign_at = -math.inf  # when it last ran work that the proxy did not send
        self.has_shifted = False  # `--cache-reuse` has been at work, so the RAM cache may hold approximate state
        self.loss: Loss | None = None
        self.fault: str | None = None  # why it must be taken out of service
        self.progress_at = now
        self.poll: PendingPoll[Attempt] | None = None  # the poll that is under way
        self.poll_due_at = math.inf
        self.polled_tick = 0
        self.vain_polls = 0
        self._all_jobs = all_jobs
        self.last_speaker: Conversation | None = None
        caps.observe_sizes(readings)
        self.tick(now)

    def tick(self, now: float) -> None:
        self.now = now
        self.caps.tick(now, why_no_saves=self.catalog.why_no_saves(now))

    def log(
        self, level: Literal["info", "warning", "error"], event: str, once: str | None = None, **more: object
    ) -> None:
        about = None if once is None else f"{self.info.label} {once}"
        self.out.append(Log(level, event, {"upstream": self.info.label} | more, about))

    def tally(self, metric: str, *labels: str, amount: float = 1) -> None:
        self.out.append(Tally(metric, labels, amount))

    def admit(self, job: Job) -> None:
        if not self.jobs and not self.table.claims:
            self.progress_at = self.now
        self.jobs[job], self._all_jobs[job.id] = None, job
        own, last = job.conversation, self.last_speaker
        are_both_at_work = own and last and own.awaits_tool_result and last.awaits_tool_result
        if job.goal is Goal.SERVE and own is not last and are_both_at_work:
            self.crowded_at = self.now  # two agents take turns, each while the other's tool runs

    def dismiss(self, job: Job) -> None:
        self.served_at = self.now if job.goal is Goal.SERVE else self.served_at
        if job.goal is Goal.SERVE and not job.is_minor:
            self.last_speaker = job.conversation
            if sum(each.is_company for each in self.requests()) > 1:
                self.crowded_at = self.now
        del self.jobs[job]
        if job.bill.turn is not None:
            self.baseline.leave(job.bill.turn, self.now)
            job.bill.turn = None
        for waiting in (self.rendering, self.queue):
            if job.current is None and job in waiting:
                waiting.remove(job)

    def observe_lora(self, lora: str) -> None:
        self.first_lora = lora if self.first_lora is None else self.first_lora
        if lora != self.first_lora or self.was_used_before:
            self.caps.observe_other_adapters()

    def replace(self, slot: Slot, cache: SlotCache) -> None:
        """Replaces the proxy's record of what a slot has cached.

        If a conversation's job is running in the slot, the new record is assigned to that conversation, unless the job
        erases the slot.
        """
        if isinstance(slot.holder, Attempt) and not slot.holder.job.saving.erases:
            cache.conversation = slot.holder.job.conversation
        if not cache.is_known:
            cache.window_floor = slot.cache.window_floor
        slot.cache = cache

    def forget(self, slot: Slot, held_tokens: int = 0) -> None:
        """Notes that the slot holds something, but the proxy cannot say what."""
        self.replace(slot, SlotCache(is_known=False, held_tokens=held_tokens))

    # The methods below change nothing.

    @property
    def has_foreign_work(self) -> bool:
        return self.foreign_at > -math.inf

    @property
    def has_pool_to_itself(self) -> bool:
        """True if exactly one slot is in use, and no other slot's tokens can lie among its own in a shared KV cache."""
        others = self.table.free_slots()
        is_mixed = self.caps.may_mix_slots and not all(slot.cache.is_empty for slot in others)
        return len(others) == self.info.slot_count - 1 and not is_mixed

    def serving(self) -> Iterator[Attempt]:
        return (attempt for attempt in self.table.claims if attempt.job.goal is Goal.SERVE)

    def requests(self) -> Iterator[Job]:
        """Yields the clients' unfinished requests to this llama-server, for any of its models.

        Requests for its other models count because they share the hardware.
        """
        return (
            job for job in self._all_jobs.values() if job.goal is Goal.SERVE and self.upstream in (None, job.upstream)
        )

    def others_are_generating(self, job: Job) -> bool:
        return any(attempt.job is not job and attempt.job.phase is not Phase.PREPARING for attempt in self.serving())

    def has_company(self, job: Job) -> bool:
        """True if other clients are at work beside this request, or were within the last minute.

        The proxy then aims for the least total wait, and not for each request's own.
        """
        is_crowded = any(other is not job and other.is_company for other in self.requests())
        return is_crowded or self.now < self.crowded_at + _COMPANY_LASTS_S

    def could_shift(self, job: Job) -> bool:
        """True if the server might move the cached tokens of a request's later messages over an edit before them.

        The server's command does not rule that out, since a request can turn on `--cache-reuse` for itself.
        """
        return job.change.keeps_later_messages and self.caps.memory.rolls_back_anywhere

    def has_stepped_back(self, move: Move, party: Party) -> bool:
        return self.ledger.has_stepped_back(self.info.label, party, move, self.now)

    def caches(self) -> list[SlotCache]:
        """Returns the proxy's records of all that the server has cached: in each slot, and in its RAM cache."""
        return [*(slot.cache for slot in self.table.slots), *self.model.ram]

    def occupant(self, slot: Slot) -> Conversation | None:
        return slot.holder.job.conversation if isinstance(slot.holder, Attempt) else slot.cache.conversation

    def slot_of(self, conversation: Conversation | None) -> Slot | None:
        return next((slot for slot in self.table.slots if conversation and self.occupant(slot) is conversation), None)

    def query(self, job: Job) -> Query:
        """Returns a request's prompt in the form that the proxy's simulation of the server's cache takes.

        If the prompt was not rendered into tokens, the tokens of the earlier turn that it extends stand in for it.
        """
        if job.prompt is not None and job.tokens is not None:
            return Query(job.tokens, len(job.tokens), job.prompt.user_starts)
        follows = job.follows if job.extends else None
        last = next((cache for cache in self.caches() if cache.is_of(follows)), SlotCache())
        guessed = last.prompt.cut_points if last.prompt is not None and last.prompt is not job.previous else None
        user_start = guessed.last_message if guessed else last.held_tokens + 2
        return Query(last.known_tokens, job.size_tokens, (user_start,) * job.change.adds_user, follows)

    def start(self, job: Job, cache: SlotCache) -> Start:
        """Predicts which cached state a request would start from in a given slot, and how many tokens it would reuse.

        `cache` is what the slot holds. A state that could give a wrong answer gives no reuse.
        """
        has_other_lora = cache.scope is not None and cache.scope.lora != job.scope.lora
        if not self.may_build_on(cache, job) or has_other_lora:
            return Start(cache, 0, 0)
        start = self.model.start(self.query(job), cache)
        return Start(cache, 0, 0) if self.caps.is_guarded and start.source is not cache else start

    def most_shared(self, job: Job, cache: SlotCache, *, is_pinned: bool = True) -> int:
        """Returns an upper bound on how many of a request's prompt tokens the server could find cached via one slot.

        `cache` is what the slot holds. The bound allows for the proxy being wrong: an unknown state, or an entry of the
        server's RAM cache that was believed dropped, may match too.
        """
        query = self.query(job)
        # Until a pin has been seen to skip the RAM cache, a pinned request is taken to look there as any other does.
        start = self.model.start(query, cache, is_pinned=is_pinned and self.caps.pins_use_ram_cache is not None)
        looked_at = (cache, start.source, *self.model.dropped) if start.swaps else (cache,)
        unknown = (each.held_tokens or query.size for each in looked_at if not each.is_known)
        return min(query.size, max(*(shared_tokens(each, query) for each in looked_at), *unknown, 0))

    def key(self, scope: Scope) -> str:
        """Returns the key under which saved slot files are indexed, made of the model, the API key and LoRA scales."""
        return f"{self.caps.namespace or self.id}/{scope.owner}/{scope.lora}"

    def best_snapshot(self, scope: Scope, tokens: "Tokens | None", most: float = math.inf) -> Match | None:
        if tokens is None or not self.caps.may_restore:
            return None
        return self.catalog.best(self.key(scope), tokens, self.caps.memory.restores_in_part, most)

    def covered(self, scope: Scope, tokens: "Tokens | None", most: float = math.inf) -> int:
        """Returns how many of a prompt's first `most` tokens can be restored from the best saved slot file, or 0."""
        return best.reusable_tokens if (best := self.best_snapshot(scope, tokens, most)) else 0

    def is_saved(self, cache: SlotCache) -> bool:
        """True if a saved file holds a cached state's prompt, apart from too few tokens to be worth another save."""
        # The prompt's own tokens come first, since the slot's tokens may end in filler.
        tokens = cache.prompt.tokens if cache.prompt and cache.prompt.tokens else cache.known_tokens
        saved = self.covered(cache.scope or Scope(), tokens, len(cache.known_tokens))
        unsaved = cache.held_tokens - cache.reply_tokens - saved
        save_s = self.costs.save.seconds(cache.held_tokens, self.now)
        is_little = saved > unsaved and not self.costs.restore_pays(cache.held_tokens, unsaved, self.now, save_s)
        return cache.is_known and is_little

    def has_worse_drafts(self, cache: SlotCache) -> bool:
        """True if a cached state came from a file, and speculative decoding has proved slower after such restores."""
        return cache.is_restored and drafts.are_worse(self.costs.drafts)

    def is_worthless(self, cache: SlotCache) -> bool:
        """True if no conversation will return to a cached state, and a server with no proxy would not have kept it."""
        return cache.is_known and not cache.is_live and not self.baseline.has(cache)

    def save_pays(self, size_tokens: int, gain_tokens: int, uses: float = 1.0, also_s: float = 0.0) -> bool:
        is_reusable = not self.caps.pads_window or size_tokens > (self.caps.window_tokens or 0)
        return is_reusable and self.costs.save_pays(size_tokens, gain_tokens, self.now, uses, also_s)

    def swap_pays(self, tokens: int) -> bool:
        """True if moving so many tokens through the server's RAM cache is not much slower than the alternatives.

        Those are to save and restore a file, or to prefill again. It is always true on a server that cannot erase
        slots, since there the proxy has no choice.
        """
        costs, other_s = self.costs, self.costs.prefill_seconds(tokens)
        if self.caps.uses_snapshots:
            transfers_s = costs.save.seconds(tokens, self.now) + costs.restore.seconds(tokens, self.now)
            other_s = min(other_s, 2 * transfers_s + costs.lost_draft_seconds)
        return not self.caps.can_save or costs.swap.seconds(tokens, self.now) <= other_s + _SLOW_SWAP_S

    def fits_ram(self, cache: SlotCache) -> bool:
        """True if a slot's state can be moved to the server's RAM cache quickly and without harm.

        The state must fit, and must not push out a conversation that is expected to return.
        """
        dropped = self.model.would_drop(cache)
        is_needed = any(each.conversation and each.conversation.is_expected(self.now) for each in dropped)
        return self.caps.has_ram_tier and cache not in dropped and not is_needed and self.swap_pays(cache.held_tokens)

    def may_reuse(self, cache: SlotCache, scope: Scope, tokens: Tokens, size: int) -> bool:
        """True if the first `size` of these tokens can be sent to a slot with no risk of reusing wrong cached state.

        `cache` is what the slot holds. It can be wrong for a prompt through other LoRA scales or a lost sliding window.
        """
        shared = common_prefix(cache.known_tokens, tokens) if self.caps.is_guarded else 0
        return trust.is_safe(cache, scope, shared, size, self.caps)

    def may_answer_from(self, cache: SlotCache, job: Job) -> bool:
        """True if a client's request can be forwarded to a slot with no risk of a wrong answer from its cached state.

        It also works for a request whose tokens the proxy does not know.
        """
        if job.tokens is not None:
            return self.may_reuse(cache, job.scope, job.tokens, len(job.tokens))
        conversation, shared = job.conversation, 0
        is_next_turn = job.extends and not job.change.may_drop_thoughts and not cache.window_floor
        if conversation is not None and cache.conversation is conversation and cache.prompt and is_next_turn:
            shared = conversation.prompt_tokens - MIN_GAIN_TOKENS
        return trust.is_safe(cache, job.scope, shared, job.size_tokens, self.caps)

    def may_build_on(self, cache: SlotCache, job: Job) -> bool:
        """True if a slot's cached state can be extended to a request's prompt with no risk of a wrong answer.

        The proxy may have to prefill the prompt in several calls for that.
        """
        if job.tokens is None or not self.caps.distrusts_ram_cache:
            return self.may_answer_from(cache, job)
        shared = max(MIN_GAIN_TOKENS, common_prefix(cache.known_tokens, job.tokens))
        return self.may_reuse(cache, job.scope, job.tokens, min(len(job.tokens), longest_without_swap(shared)))
