"""All that is known about one loaded model on one server."""

import math
from collections.abc import Iterator
from typing import Literal

from policies.cache import trust
from policies.cache.alone import ServerAlone
from policies.cache.capabilities import Capabilities
from policies.cache.catalog import Catalog, Match, SaveLocation
from policies.cache.costs import MIN_GAIN_TOKENS, Costs
from policies.cache.ram import RamCache
from policies.cache.slot_cache import Persisted, Scope, SlotCache
from policies.commands import Command, Log, Tally
from policies.conversations.registry import Conversation
from policies.events import ModelInfo, Reading
from policies.prompts.tokens import Tokens, common_prefix
from policies.state.forecasts import Forecasts
from policies.state.jobs import Attempt, Goal, Job, Phase
from policies.state.slots import PendingPoll, Slot, SlotTable
from policies.views import Loss

_SLOW_SWAP_S = 1.0  # a swap may take this much longer than a file would, since it keeps more


class Server:
    def __init__(
        self,
        id: int,
        info: ModelInfo,
        readings: tuple[Reading, ...],
        catalog: Catalog,
        all_jobs: dict[int, Job],
        out: list[Command],
        now: float,
    ) -> None:
        self.id, self.info, self.catalog, self.out = id, info, catalog, out
        self.now = now  # of the event that is being handled
        self.caps = Capabilities.of(info)
        self.costs = Costs()
        self.table: SlotTable[Attempt] = SlotTable(readings)
        self.location = SaveLocation(info.label)
        self.jobs: dict[Job, None] = {}  # all that have not ended
        self.rendering: list[Job] = []
        self.queue: list[Job] = []
        self.ram = RamCache(self.caps, catalog.tree)
        self.forecasts, self.alone = Forecasts(), ServerAlone(self.caps)
        self.upstream: int | None = None  # known from its first request on
        self.connected_at = now
        self.served_at = now  # when its last request ended
        self.has_served = self.is_parting = False
        self.poisoned: dict[Slot, int] = {}  # tokens with NaN, until they are cleaned
        self.faults = 0  # times that non-finite logits were confirmed
        self.prefill_ends: set[int] = set()  # of all the proxy's prefills
        self.first_lora: str | None = None
        self.was_used_before = any(reading.task_id is not None for reading in readings)
        self.reports_sizes = any(reading.held_tokens is not None for reading in readings)
        self.foreign_at = -math.inf  # when it last ran work that the proxy did not send
        self.has_shifted = False  # `--cache-reuse` has been at work, so the RAM cache may hold approximate state
        self.loss: Loss | None = None
        self.fault: str | None = None  # why it must be taken out of service
        self.progress_at = now
        self.poll: PendingPoll[Attempt] | None = None  # the one that is on its way
        self.poll_due_at = math.inf
        self.polled_tick = 0
        self.vain_polls = 0
        self._all_jobs = all_jobs
        self._seats: dict[Conversation, Slot] = {}
        self.tick(now)

    @property
    def has_foreign_work(self) -> bool:
        return self.foreign_at > -math.inf

    def tick(self, now: float) -> None:
        self.now, self.caps.is_over_budget = now, self.catalog.budget.is_spent(now)
        self.caps.forgive(now)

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

    def dismiss(self, job: Job) -> None:
        del self.jobs[job]
        if job.alone is not None:
            self.alone.leave(job.alone)
            job.alone = None
        self.served_at = self.now if job.goal is Goal.SERVE else self.served_at
        for waiting in (self.rendering, self.queue):
            if job.current is None and job in waiting:
                waiting.remove(job)

    def observe_lora(self, lora: str) -> None:
        self.first_lora = lora if self.first_lora is None else self.first_lora
        is_mixed = lora != self.first_lora or self.was_used_before
        self.caps.mixes_adapters |= self.info.has_adapters and is_mixed

    def serving(self) -> Iterator[Attempt]:
        return (attempt for attempt in self.table.claims if attempt.job.goal is Goal.SERVE)

    def requests(self) -> Iterator[Job]:
        """Also those for other models of its upstream, which share its hardware."""
        return (
            job for job in self._all_jobs.values() if job.goal is Goal.SERVE and self.upstream in (None, job.upstream)
        )

    def others_are_generating(self, job: Job) -> bool:
        return any(attempt.job is not job and attempt.job.phase is not Phase.PREPARING for attempt in self.serving())

    def slot_of(self, conversation: Conversation | None) -> Slot | None:
        return self._seats.get(conversation) if conversation else None

    def known_tokens_of(self, conversation: Conversation) -> "Tokens | None":
        cache = slot.cache if (slot := self.slot_of(conversation)) else self.ram.entries.get(conversation)
        return cache.known_tokens if cache else None

    def key(self, scope: Scope) -> str:
        """In the prefix tree, and in a snapshot's record."""
        return f"{self.caps.namespace or self.id}/{scope.owner}/{scope.lora}"

    def sharing(self, scope: Scope, tokens: Tokens) -> Iterator[tuple[int, set[object]]]:
        """Slots, caches in RAM and snapshots, by how many of `tokens` they hold, most first."""
        for slot in self.table.slots:
            self.catalog.tree.put(slot, self.key(slot.cache.scope or Scope()), slot.cache.known_tokens)
        return self.catalog.tree.sharing(self.key(scope), tokens)

    def best_snapshot(self, scope: Scope, tokens: "Tokens | None", most: float = math.inf) -> Match | None:
        if tokens is None or not self.caps.uses_snapshots:
            return None
        return self.catalog.best(self.key(scope), tokens, self.caps.memory.restores_in_part, most)

    def covered(self, scope: Scope, tokens: "Tokens | None", most: float = math.inf) -> int:
        """How many of the first `most` tokens a snapshot holds."""
        return best.reusable_tokens if (best := self.best_snapshot(scope, tokens, most)) else 0

    def save_pays(self, size_tokens: int, gain_tokens: int, uses: float = 1.0, also_s: float = 0.0) -> bool:
        is_reusable = not self.caps.pads_window or size_tokens > (self.caps.window_tokens or 0)
        return is_reusable and self.costs.save_pays(size_tokens, gain_tokens, self.now, uses, also_s)

    def swap_pays(self, tokens: int) -> bool:
        """Whether the RAM cache beats a file, or else a prefill. Where nothing can be erased, there is no choice."""
        costs, other_s = self.costs, self.costs.prefill_seconds(tokens)
        if self.caps.uses_snapshots:
            other_s = min(other_s, 2 * (costs.save.seconds(tokens, self.now) + costs.restore.seconds(tokens, self.now)))
        return not self.caps.can_save or costs.swap.seconds(tokens, self.now) <= other_s + _SLOW_SWAP_S

    def would_swap(self, cache: SlotCache, job: Job) -> bool:
        """The server turns to its RAM cache when a prompt keeps under half of its slot."""
        if cache.is_empty:
            return False
        if job.tokens is not None and cache.known_tokens:
            return common_prefix(cache.known_tokens, job.tokens) * 2 < cache.held_tokens
        theirs = cache.conversation.fingerprint if cache.conversation else None
        if job.prompt is None or theirs is None or job.prompt.fingerprint.preamble != theirs.preamble:
            return True
        return theirs.preamble_chars * 2 < theirs.chars

    def is_kept_in_ram(self, cache: SlotCache, job: Job) -> bool:
        """If the job took its slot."""
        is_swapped = self.would_swap(cache, job) or job.conversation in self.ram.entries
        return is_swapped and self.fits_ram(cache, job.conversation)

    def fits_ram(self, cache: SlotCache, leaving: Conversation | None = None) -> bool:
        """Whether the RAM cache is a good place for it."""
        return self.caps.has_ram_tier and self.ram.has_room_for(cache, leaving) and self.swap_pays(cache.held_tokens)

    def reusable(self, job: Job, cache: SlotCache) -> int:
        if job.tokens is None or cache.scope is None or cache.scope.lora != job.scope.lora:
            return 0
        if not self.may_build_on(cache, job):
            return 0
        return self.caps.memory.reusable(cache, common_prefix(cache.known_tokens, job.tokens))

    def may_reuse(self, cache: SlotCache, scope: Scope, tokens: Tokens, size: int) -> bool:
        """For a call with the first `size` of these tokens."""
        shared = common_prefix(cache.known_tokens, tokens) if self.caps.is_guarded else 0
        return trust.is_safe(cache, scope, shared, size, self.caps)

    def may_answer_from(self, cache: SlotCache, job: Job) -> bool:
        """For the client's own request, which the proxy may be unable to render."""
        if job.tokens is not None:
            return self.may_reuse(cache, job.scope, job.tokens, len(job.tokens))
        conversation, shared = job.conversation, 0
        is_next_turn = job.extends and not job.change.may_drop_thoughts and not cache.window_floor
        if conversation is not None and cache.conversation is conversation and cache.prompt and is_next_turn:
            shared = conversation.prompt_tokens - MIN_GAIN_TOKENS
        return trust.is_safe(cache, job.scope, shared, job.size_tokens, self.caps)

    def may_build_on(self, cache: SlotCache, job: Job) -> bool:
        """Whether the slot can safely be brought to the job's prompt, if need be in several calls."""
        if job.tokens is None or not self.caps.distrusts_ram_cache:
            return self.may_answer_from(cache, job)
        shared = max(MIN_GAIN_TOKENS, common_prefix(cache.known_tokens, job.tokens))
        return self.may_reuse(cache, job.scope, job.tokens, min(len(job.tokens), trust.longest_without_swap(shared)))

    def seat(self, attempt: Attempt, slot: Slot) -> None:
        """The slot now belongs to the job's conversation. Its tokens stay until a call replaces them."""
        job, cache = attempt.job, slot.cache
        if cache.conversation is job.conversation:
            return
        if (evicted := cache.conversation) is not None:
            if cache.is_live:
                self.tally("evictions", evicted.role)
            is_swapped = self.would_swap(cache, job) or (
                self.caps.has_ram_tier and job.conversation in self.ram.entries
            )
            is_spared = self.caps.has_ram_tier and (
                cache.persisted is Persisted.FULLY or not self.swap_pays(cache.held_tokens)
            )
            if self.caps.has_ram_cache is not False and is_swapped and not is_spared:
                self.ram.put(cache, self.key(cache.scope or Scope()))
                attempt.swapped_tokens = cache.held_tokens
            self.unseat(slot)
        if (previous := self.slot_of(job.conversation)) is not None:
            self.unseat(previous)
        if job.conversation is not None:
            cache.conversation = job.conversation
            self._seats[job.conversation] = slot

    def unseat(self, slot: Slot) -> None:
        cache = slot.cache
        if cache.conversation is not None:
            del self._seats[cache.conversation]
        cache.tokens = cache.known_tokens
        cache.conversation = cache.prompt = None

    def replace(self, slot: Slot, cache: SlotCache) -> None:
        """What the slot held is gone. A job that holds it keeps its conversation's seat, unless it erases the slot."""
        holder = slot.holder
        if isinstance(holder, Attempt) and holder.job.conversation is slot.cache.conversation and not holder.job.erases:
            cache.conversation = slot.cache.conversation
        else:
            self.unseat(slot)
        if not cache.is_known:
            cache.window_floor = slot.cache.window_floor
        slot.cache = cache

    def forget(self, slot: Slot, held_tokens: int = 0) -> None:
        """The slot holds something, but the proxy cannot say what."""
        self.replace(slot, SlotCache(is_known=False, held_tokens=held_tokens))

    def leave_tree(self) -> None:
        for holder in (*self.table.slots, *self.ram.entries.values()):
            self.catalog.tree.remove(holder)
