"""What is known about one server. None means not known yet."""

import math
from dataclasses import dataclass, field

from policies.cache.memory import Checkpointed, Memory
from policies.events import ModelInfo
from policies.flags.recommended import usual_flags
from policies.views import Advice, Feature

_DEFAULT_SLOT_COUNT = 4  # what llama-server has, in one shared pool, when no -np is given
_DEFAULT_RAM_MIB = 8192
_STRIKES = 2
_FORGIVEN_AFTER_S = 900


@dataclass(slots=True)
class Capabilities:
    """A guess may only fill a field that is None. A command line or a calibration settles it."""

    info: ModelInfo
    can_save: bool
    window_tokens: int | None  # the model's sliding window; 0 if it has none
    memory: Memory = field(default_factory=Memory)
    why_no_restores: str | None = None
    pads_window: bool = False  # a saved window is reused only with one more cell
    is_vetted: bool = False  # calibration has checked all that speaks against restores
    is_awaited: bool = False  # a request waits for its calibration
    defers_proof: bool = False  # of a padded window, until a pause
    splits_batches: bool | None = None  # at every user message
    picks_by_prefix: bool = True  # so a request without a pin can be steered
    clears_idle_slots: bool | None = None
    has_ram_cache: bool | None = None
    shares_pool: bool | None = None
    keeps_checkpoints: bool | None = None  # then it never rolls back into a window that is gone
    saves_whole_state: bool | None = None
    pins_use_ram_cache: bool | None = None
    copies_to_ram: bool | None = None  # see `calls.COPY_TO_RAM`
    sleeps_after_s: float = math.inf
    without: tuple[Feature, ...] = ()
    mixes_adapters: bool = False  # its caches may hold state from several LoRA scales
    namespace: str | None = None  # stands for the weights, template, adapters and settings
    file_growth: tuple[float, float] = (0, 0)  # a snapshot's fixed bytes, and its bytes per token
    state_bytes: tuple[float, float] = (0, 0)  # the same, beyond a sliding window
    ram_bytes: float = _DEFAULT_RAM_MIB * 2**20
    pool_tokens: int = 0
    is_over_budget: bool = False
    # What has gone wrong lately; see `forgive`.
    failed_save: str | None = None
    useless_restores: int = 0
    wasted_prefills: int = 0
    missed_steers: int = 0
    _struck_at: float | None = None

    @classmethod
    def of(cls, info: ModelInfo) -> "Capabilities":
        caps = cls(info, info.can_save, info.window_tokens, pool_tokens=info.context_tokens)
        if (given := info.settings) is not None:
            if (mib := given.number("--cache-ram")) is not None:
                caps.ram_bytes = math.inf if mib < 0 else mib * 2**20
            if given.is_set("--kv-unified-per-slot") and given.shares_pool(info.slot_count):
                caps.pool_tokens = int(given.number("--ctx-size") or info.context_tokens * info.slot_count)
            if (seconds := given.number("--sleep-idle-seconds") or 0) > 0:
                caps.sleeps_after_s = seconds
            caps.picks_by_prefix = given.number("--slot-prompt-similarity") != 0
            caps.has_ram_cache = given.get("--cache-ram") != "0"
            caps.shares_pool = given.shares_pool(info.slot_count)
            # The default is not taken for a fact, since older builds never clear idle slots.
            if given.get("--cache-idle-slots") == "0" or not caps.has_ram_cache or caps.shares_pool is False:
                caps.clears_idle_slots = False
        if info.slot_count == 1:
            caps.clears_idle_slots = False
        return caps

    def forgive(self, now: float) -> None:
        """What was switched off after failures is tried again after a while."""
        if self.failed_save is None and max(self.useless_restores, self.wasted_prefills, self.missed_steers) < _STRIKES:
            self._struck_at = None
        elif self._struck_at is None:
            self._struck_at = now
        elif now >= self._struck_at + _FORGIVEN_AFTER_S:
            self.failed_save = self._struck_at = None
            self.useless_restores = self.wasted_prefills = self.missed_steers = 0

    @property
    def ignores_cache(self) -> bool:
        given = self.info.settings
        return self.wasted_prefills >= _STRIKES or (given is not None and given.get("--cache-prompt") == "0")

    @property
    def can_be_steered(self) -> bool:
        return self.picks_by_prefix and self.missed_steers < _STRIKES

    @property
    def why_no_snapshots(self) -> str | None:
        if Feature.SNAPSHOTS in self.without:
            return "--without snapshots"
        if not self.can_save:
            return "the server cannot save slots"
        if self.clears_idle_slots:
            return "the server clears idle slots"
        if self.is_over_budget:
            return "the last 24 hours have used up --write-budget"
        if self.ignores_cache:
            return "the server computes every prompt whole"
        if self.useless_restores >= _STRIKES:
            return "the server did not reuse what it had been given"
        return self.why_no_restores or self.failed_save

    @property
    def snapshots_may_work(self) -> bool:
        return self.why_no_snapshots is None

    @property
    def has_ram_tier(self) -> bool:
        """The proxy can move a conversation to the server's RAM cache and back."""
        return bool(self.pins_use_ram_cache) and self.clears_idle_slots is False and not self.is_guarded

    @property
    def uses_snapshots(self) -> bool:
        return self.snapshots_may_work and self.is_vetted

    @property
    def needs_calibration(self) -> bool:
        needs_vetting = self.snapshots_may_work and not self.is_vetted and not self.defers_proof
        may_use_ram = self.may_keep_whole_window or (self.can_save and not self.clears_idle_slots)
        return needs_vetting or (may_use_ram and self.pins_use_ram_cache is None)

    @property
    def may_keep_whole_window(self) -> bool:
        """It may run with `--swa-full`. Of a server that cannot save, only the model's file can tell."""
        is_unknown = self.window_tokens is None and self.info.can_save and not self.saves_whole_state
        return not self.keeps_checkpoints and (
            is_unknown or bool(self.window_tokens) or self.saves_whole_state is False
        )

    @property
    def may_lose_window(self) -> bool:
        """In a file or in the RAM cache."""
        return self.may_keep_whole_window and not self.saves_whole_state

    @property
    def may_overwrite_window(self) -> bool:
        return self.may_keep_whole_window and self.may_mix_slots

    @property
    def may_mix_slots(self) -> bool:
        """One slot's cells may lie between another's."""
        return self.info.slot_count > 1 and self.shares_pool is not False

    @property
    def shares_window_cells(self) -> bool:
        """Any slot's batch may take a window's oldest cell, which a file needs, and its padding."""
        return self.pads_window and self.may_mix_slots

    @property
    def is_guarded(self) -> bool:
        """The server can reuse state that is wrong; see `trust`."""
        return self.may_lose_window or self.may_overwrite_window or self.mixes_adapters

    @property
    def distrusts_ram_cache(self) -> bool:
        return self.is_guarded and self.pins_use_ram_cache is not False

    @property
    def picks_slots(self) -> bool:
        """The server does, since a pin to a slot that it has cleared would skip its RAM cache."""
        return bool(self.clears_idle_slots) and not self.is_guarded

    @property
    def may_abort_at_checkpoint(self) -> bool:
        """Whether it may crash on a prompt that ends at a checkpoint. A test would crash it, so go by the spacing."""
        is_spaced = isinstance(self.memory, Checkpointed) and self.memory.spacing > 0
        return self.memory.uses_checkpoints and (self.namespace is None or is_spaced)

    @property
    def may_share_pool(self) -> bool:
        return self.info.slot_count == _DEFAULT_SLOT_COUNT if self.shares_pool is None else self.shares_pool


def advice(caps: Capabilities) -> tuple[Advice, ...]:
    found = []
    keeps_whole_window = caps.keeps_checkpoints is False and (caps.window_tokens or caps.saves_whole_state is False)
    if keeps_whole_window and caps.may_overwrite_window:
        why = "under --swa-full the slots of a shared pool overwrite each other, so every turn needs a restore"
        found.append(Advice("window-overwritten", "-np 1", f"{why}; dropping --swa-full mends it too"))
    if keeps_whole_window and caps.may_lose_window and caps.pins_use_ram_cache:
        why = "this model's whole window is kept, and then the RAM cache gives wrong answers; the proxy avoids it"
        found.append(Advice("ram-cache-unsafe", usual_flags(can_save=caps.can_save, keeps_whole_window=True), why))
    if not caps.can_save and caps.info.has_projector:
        why = "older builds cannot save slots while a projector is loaded"
        found.append(Advice("mmproj-blocks-saving", "--slot-save-path DIR, and --no-mmproj or a newer build", why))
    elif not caps.can_save:
        why = "without snapshots a shared prefix is prefilled once per slot, and nothing survives a restart"
        found.append(Advice("no-slot-saving", usual_flags(), why))
    if caps.clears_idle_slots and (caps.can_save or caps.info.has_projector):  # else the advice above has this flag
        why = "the server clears idle slots, so it picks the slots itself and agents overwrite each other"
        found.append(Advice("idle-slots-cleared", usual_flags(can_save=True), why))
    if caps.ignores_cache:
        why = "the server prefills every prompt again, so the proxy no longer warms slots"
        found.append(Advice("no-prompt-cache", "--cache-prompt", why))
    if caps.info.slot_count == 1 and not keeps_whole_window:
        why = "with one slot every sub-agent and title request evicts the main conversation"
        found.append(Advice("single-slot", "-np 4 -kvu", f"{why}; more slots can use more VRAM"))
    return tuple(found)
