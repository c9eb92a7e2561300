"""What is known about one server. Only the methods here change it, and None means not known yet."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from policies.cache import memory
from policies.cache.memory import Memory
from policies.calls import CacheLayout, Prefilled, Transferred
from policies.events import ModelInfo, Reading
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE
from policies.records import Snapshot
from policies.views import Feature

_DEFAULT_SLOT_COUNT = 4  # the slots that llama-server has, in one shared pool, when no -np is given
_LARGEST_WINDOW_TOKENS = 8192  # the largest among the models that llama.cpp runs
_GUESS_LASTS_S = 900


@dataclass(slots=True)
class _Guess:
    """A conclusion drawn from `needed` failures in a row. It expires, so that the feature is tried again."""

    needed: int
    why: str | None = None  # the last failure, set while the conclusion holds
    _failures: int = 0
    _until: float = 0.0

    def observe(self, failure: str | None, now: float) -> None:
        self._failures = self._failures + 1 if failure else 0
        if self._failures >= self.needed:
            self.why, self._failures, self._until = failure, 0, now + _GUESS_LASTS_S

    def expire(self, now: float) -> None:
        self.why = self.why if now < self._until else None


@dataclass(slots=True)
class Capabilities:
    """What is known about one server's limits, behaviour and snapshots.

    The command line, the model's file and a calibration give facts. An inference only fills a field that is None.
    """

    info: ModelInfo
    without: tuple[Feature, ...] = ()
    # The server's limits, as they are by default.
    ram_bytes: float = 8192 * 2**20
    max_checkpoints: int = 32
    checkpoint_step: int = 8192
    similarity: float = 0.1  # the share of a prompt that a slot must hold to be picked for it; 0 turns this off
    sleeps_after_s: float = math.inf
    pool_tokens: int = 0
    # How the server behaves.
    memory: Memory = memory.UNKNOWN
    window_tokens: int | None = None  # the model's sliding window; 0 if it has none
    splits_batches: bool | None = None  # the server starts a new batch at every user message
    clears_idle_slots: bool | None = None
    has_ram_cache: bool | None = None
    pins_use_ram_cache: bool | None = None
    shares_pool: bool | None = None
    reports_sizes: bool = False  # `/slots` reports the tokens in each slot, as builds from b9864 on do
    keeps_checkpoints: bool | None = None  # if True, the server never rolls back into a window that is gone
    saves_whole_state: bool | None = None
    mixes_adapters: bool = False  # its caches may hold state from several LoRA scales
    # The server's snapshots.
    namespace: str | None = None  # stands for the weights, template, adapters and settings
    why_no_restores: str | None = None
    pads_window: bool = False  # a saved window is reused only if its file is padded with one more cell
    is_vetted: bool = False  # calibration has checked everything that could rule out restores
    defers_proof: bool | None = None  # the proof of a padded window waits for a pause; None until that is decided
    file_growth: tuple[float, float] = (0, 0)  # a snapshot's fixed bytes, and its bytes per token
    state_bytes: tuple[float, float] = (0, 0)  # the same two numbers, for a state longer than a sliding window
    why_no_saves: str | None = None
    failed_saves: _Guess = field(default_factory=lambda: _Guess(1))
    useless_restores: _Guess = field(default_factory=lambda: _Guess(2))
    wasted_prefills: _Guess = field(default_factory=lambda: _Guess(2))

    def __post_init__(self) -> None:
        info, given = self.info, self.info.settings
        self.window_tokens, self.pool_tokens = info.window_tokens, info.context_tokens
        self.clears_idle_slots = False if info.slot_count == 1 else None
        if given is None:
            return
        if (mib := given.number("--cache-ram")) is not None:
            self.ram_bytes = math.inf if mib < 0 else mib * 2**20
        self.max_checkpoints = max(0, int(given.number("--ctx-checkpoints", self.max_checkpoints) or 0))
        self.checkpoint_step = int(given.number("--checkpoint-min-step", self.checkpoint_step) or 0)
        self.similarity = given.number("--slot-prompt-similarity", self.similarity) or 0
        self.sleeps_after_s = max(0, given.number("--sleep-idle-seconds") or 0) or math.inf
        self.has_ram_cache, self.shares_pool = mib != 0, given.shares_pool(info.slot_count)
        if given.is_set("--kv-unified-per-slot") and self.shares_pool:
            self.pool_tokens = int(given.number("--ctx-size") or info.context_tokens * info.slot_count)
        # The default is not taken for a fact, since older builds never clear idle slots.
        if given.get("--cache-idle-slots") == "0" or not self.has_ram_cache or self.shares_pool is False:
            self.clears_idle_slots = False

    def tick(self, now: float, *, why_no_saves: str | None) -> None:
        self.why_no_saves = why_no_saves
        for guess in (self.failed_saves, self.useless_restores, self.wasted_prefills):
            guess.expire(now)

    def observe_pool(self, *, is_shared: bool) -> None:
        self.shares_pool = is_shared if self.shares_pool is None else self.shares_pool

    def observe_idle_slot(self, *, was_cleared: bool) -> None:
        """Records whether the server empties idle slots when a request starts in another slot, unless that is known.

        A server that does so also has a RAM cache, and its slots share one KV cache.
        """
        if self.clears_idle_slots is None:
            self.clears_idle_slots = was_cleared
            if was_cleared:
                self.shares_pool = self.has_ram_cache = True

    def observe_other_adapters(self) -> None:
        self.mixes_adapters = self.info.has_adapters

    def observe_batches(self, result: Prefilled) -> None:
        """Records whether the server keeps checkpoints (saved states to roll back to), judging by a prefill's batches.

        A server that keeps them gives a prompt's last few tokens a batch of their own.
        """
        ends = result.batch_ends
        self.keeps_checkpoints = bool(ends) and ends[-1] - CHECKPOINT_DISTANCE in ends

    def observe_probe(self, kind: Memory, marked: Prefilled, first: Transferred, last: Transferred) -> None:
        """Records the results of the proxy's short test of a model.

        They are how far a slot can be rolled back (`kind`), whether the server starts a new batch at each user message,
        and how a snapshot's size grows with its tokens. `marked` is the prefill of a short prompt with two user
        messages. `first` and `last` are saves of a shorter and a longer prompt.
        """
        self.memory = kind
        if len(marked.checkpoints_at) > 1:
            self.splits_batches = marked.checkpoints_at[0] in marked.batch_ends
        per_token = (last.size_bytes - first.size_bytes) / max(1, last.tokens - first.tokens)
        self.file_growth = self.state_bytes = last.size_bytes - per_token * last.tokens, per_token

    def observe_layout(self, layout: CacheLayout) -> None:
        """Records whether the slots share one KV cache, and whether the model has sliding-window attention.

        `layout` lists the caches in the saved file of an empty slot. A second cache there is either a sliding window or
        the cache of a sparse-attention indexer, so it does not always count as a window.
        """
        self.shares_pool = layout.streams < self.info.slot_count
        given = self.info.settings
        cannot_be_window = not self.keeps_checkpoints and given is not None and given.get("--swa-full") != "1"
        if layout.has_window is False:
            self.window_tokens = 0
        elif layout.has_window and not (cannot_be_window and self.memory is memory.FULL and not self.window_tokens):
            self.window_tokens = self.window_tokens or _LARGEST_WINDOW_TOKENS

    def observe_ram_cache(self, *, is_used_by_pins: bool) -> None:
        self.pins_use_ram_cache = is_used_by_pins

    def observe_sizes(self, readings: Iterable[Reading]) -> None:
        self.reports_sizes |= any(reading.held_tokens is not None for reading in readings)
        if self.reports_sizes and self.has_ram_cache and self.pins_use_ram_cache is None and self.info.is_in_router:
            # This holds on all builds that report sizes. A calibration in a pause needs to know it, to free a slot.
            self.pins_use_ram_cache = True

    def observe_snapshot(self, snapshot: Snapshot) -> None:
        if self.is_cut_to_window(snapshot):
            self.saves_whole_state = False
            self.memory = memory.WHOLE_WINDOW if self.memory is memory.FULL else self.memory
        elif self.saves_whole_state is None and snapshot.held_tokens > (self.window_tokens or _LARGEST_WINDOW_TOKENS):
            self.saves_whole_state = True

    def observe_padding(self, *, is_needed: bool) -> None:
        self.pads_window = is_needed

    def observe_window(self, tokens: int) -> None:
        self.window_tokens = tokens

    def identify(self, namespace: str) -> None:
        self.namespace = namespace

    def allow_restores(self, state_bytes: tuple[float, float]) -> None:
        self.state_bytes, self.is_vetted, self.defers_proof = state_bytes, True, False

    def forbid_restores(self, why: str) -> None:
        self.why_no_restores = why

    def defer_proof(self, *, is_deferred: bool) -> None:
        self.defers_proof = is_deferred

    def is_cut_to_window(self, snapshot: Snapshot) -> bool:
        """True if a snapshot's size shows that it holds only the sliding attention window, and not all earlier tokens.

        Such a file is smaller than a whole cache, which grows by the same bytes with every token.
        """
        fixed, per_token = self.file_growth
        return snapshot.size_bytes < fixed + per_token * (snapshot.held_tokens - 0.5)

    @property
    def can_save(self) -> bool:
        return self.info.can_save

    @property
    def has_draft_state(self) -> bool:
        """True if the server may use a kind of speculative decoding that has its own cache, as a draft model does.

        No snapshot holds that cache, and its size is not known.
        """
        return self.info.speculates and not (self.info.settings and self.info.settings.drafts_only_from_ngrams)

    @property
    def may_shift(self) -> bool:
        """True if the server may shift cached tokens to other positions under `--cache-reuse`.

        Its answers are then only approximate.
        """
        is_asked_for = self.info.settings is not None and bool(self.info.settings.number("--cache-reuse"))
        return is_asked_for and not self.keeps_checkpoints and not self.info.has_projector

    @property
    def ignores_cache(self) -> bool:
        given = self.info.settings
        return self.wasted_prefills.why is not None or (given is not None and given.get("--cache-prompt") == "0")

    @property
    def would_cache_idle_slots(self) -> bool:
        """True if the server, started without the flags that the proxy adds, would copy idle slots to its RAM cache.

        If its slots share one KV cache, it would also empty them.
        """
        if (given := self.info.settings) is None:
            return bool(self.clears_idle_slots)
        return given.get("--cache-idle-slots") != "0" and self.has_ram_cache is not False

    @property
    def why_no_snapshots(self) -> str | None:
        return self._why_no_files or self.why_no_saves

    @property
    def _why_no_files(self) -> str | None:
        if Feature.SNAPSHOTS in self.without:
            return "--without snapshots"
        if not self.can_save:
            return "the server cannot save slots"
        if self.clears_idle_slots:
            return "the server clears idle slots"
        if self.ignores_cache:
            return "the server computes every prompt whole"
        return self.useless_restores.why or self.why_no_restores or self.failed_saves.why

    @property
    def snapshots_may_work(self) -> bool:
        return self.why_no_snapshots is None

    @property
    def may_have_ram_cache(self) -> bool:
        """True unless the server is known to have no RAM cache, where it keeps prompts that have lost their slot.

        Only older builds skip that cache for a request that names its slot. So if a newer build (one that reports its
        slots' sizes) skips it, there is none.
        """
        return self.has_ram_cache is not False and not (self.pins_use_ram_cache is False and self.reports_sizes)

    @property
    def has_ram_tier(self) -> bool:
        """True if the proxy can move a conversation to the server's RAM cache and back."""
        return bool(self.pins_use_ram_cache) and self.clears_idle_slots is False and not self.is_guarded

    @property
    def uses_snapshots(self) -> bool:
        return self.snapshots_may_work and self.is_vetted

    @property
    def restores_may_work(self) -> bool:
        """True if nothing known so far rules out loading snapshot files into this server's slots.

        Reaching the daily limit on writes does not rule that out, since reading wears no disk.
        """
        return self._why_no_files is None

    @property
    def may_restore(self) -> bool:
        return self.restores_may_work and self.is_vetted

    @property
    def needs_calibration(self) -> bool:
        needs_vetting = self.restores_may_work and not self.is_vetted and not self.defers_proof
        may_use_ram = self.may_keep_whole_window or (self.can_save and not self.clears_idle_slots)
        return needs_vetting or (may_use_ram and self.pins_use_ram_cache is None)

    @property
    def may_keep_whole_window(self) -> bool:
        """True if the server may be running a sliding-window model with `--swa-full`.

        If the server cannot save slots, only the model's file can show that there is a window.
        """
        given = self.info.settings if self.info.is_private and self.keeps_checkpoints is None else None
        if self.keeps_checkpoints or self.memory is memory.NO_CHECKPOINTS or (given and given.get("--swa-full") != "1"):
            return False
        is_unknown = self.window_tokens is None and self.can_save and not self.saves_whole_state
        return is_unknown or bool(self.window_tokens) or self.saves_whole_state is False

    @property
    def may_lose_window(self) -> bool:
        """True if the server may keep only the sliding attention window when it saves a slot that holds more.

        That happens under `--swa-full`, both to a file and to a copy in the RAM cache.
        """
        return self.may_keep_whole_window and not self.saves_whole_state

    @property
    def may_overwrite_window(self) -> bool:
        return self.may_keep_whole_window and self.may_mix_slots

    @property
    def may_mix_slots(self) -> bool:
        """True if the server has several slots that may share one KV cache, so that their tokens may be interleaved."""
        return self.info.slot_count > 1 and self.shares_pool is not False

    @property
    def shares_window_cells(self) -> bool:
        """True if work in one slot may overwrite KV cache cells that a snapshot of another slot needs.

        These are the oldest cell of that slot's sliding attention window, and the padding cell before the window.
        """
        return self.pads_window and self.may_mix_slots

    @property
    def is_guarded(self) -> bool:
        """True if this server may answer from wrong cached state, so that the proxy must check a slot before each use.

        The causes are a partly lost sliding window, or state computed with other LoRA scales; see the module `trust`.
        """
        return self.may_lose_window or self.may_overwrite_window or self.mixes_adapters

    @property
    def distrusts_ram_cache(self) -> bool:
        return self.is_guarded and self.pins_use_ram_cache is not False

    @property
    def picks_slots(self) -> bool:
        """True if the proxy must leave the choice of a request's slot to the server, since that empties idle slots.

        A request that names an emptied slot would skip the server's RAM cache. The proxy still chooses on a server that
        may reuse wrong state.
        """
        return bool(self.clears_idle_slots) and not self.is_guarded

    @property
    def may_share_pool(self) -> bool:
        return self.info.slot_count == _DEFAULT_SLOT_COUNT if self.shares_pool is None else self.shares_pool
