"""What is known about one server. None means not known yet."""

from dataclasses import dataclass
from enum import StrEnum

from policies.prompts import CHECKPOINT_DISTANCE
from policies.server_flags import usual_flags

_DEFAULT_SLOT_COUNT = 4  # what llama-server has, in one shared pool, when no -np is given
_STRIKES = 2


class Rewind(StrEnum):
    """How far a slot can go back in its own prompt."""

    ANYWHERE = "anywhere"
    CHECKPOINTS = "to-checkpoints"  # the server keeps one near each prompt's end
    MARKS = "to-marks"  # it keeps one there only if a prefill asks for it
    NEVER = "never"


@dataclass(frozen=True, slots=True)
class Advice:
    id: str
    flags: str
    why: str


@dataclass(slots=True)
class Traits:
    slot_count: int
    context_tokens: int
    ubatch: int
    can_save: bool = False
    can_restore: bool = True
    has_adapters: bool = False
    mixes_adapters: bool = False  # its caches may hold state from several LoRA scales
    window_tokens: int | None = None  # the model's sliding window; 0 if it has none
    keeps_checkpoints: bool | None = None  # then it never rolls back into a window that is gone
    saves_whole_state: bool | None = None
    pins_use_ram_cache: bool | None = None
    has_projector: bool = False
    rewind: Rewind | None = None
    checkpoint_spacing: int = 0
    clears_idle_slots: bool | None = None
    has_ram_cache: bool | None = None
    shares_pool: bool | None = None
    namespace: str | None = None  # stands for the weights, template, adapters and cache layout; set by the probe
    file_growth: tuple[float, float] = (0, 0)  # a snapshot's fixed bytes, and its bytes per token
    useless_restores: int = 0
    wasted_prefills: int = 0

    @property
    def ignores_cache(self) -> bool:
        return self.wasted_prefills >= _STRIKES

    @property
    def snapshots_may_work(self) -> bool:
        is_reused = self.useless_restores < _STRIKES and not self.ignores_cache
        return self.can_save and self.can_restore and not self.clears_idle_slots and is_reused

    @property
    def uses_snapshots(self) -> bool:
        return self.snapshots_may_work and self.namespace is not None

    @property
    def needs_snapshot_probe(self) -> bool:
        return self.snapshots_may_work and self.namespace is None

    @property
    def needs_probe(self) -> bool:
        return self.needs_snapshot_probe or (self.may_keep_whole_window and self.pins_use_ram_cache is None)

    @property
    def may_keep_whole_window(self) -> bool:
        """It may run with `--swa-full`. Of a server that cannot save, only the model's file can tell."""
        may_have_window = (
            self.can_save and not self.saves_whole_state if self.window_tokens is None else self.window_tokens
        )
        return not self.keeps_checkpoints and bool(may_have_window or self.saves_whole_state is False)

    @property
    def may_lose_window(self) -> bool:
        """In a file or in the RAM cache."""
        return self.may_keep_whole_window and not self.saves_whole_state

    @property
    def may_overwrite_window(self) -> bool:
        return self.may_keep_whole_window and self.slot_count > 1 and self.shares_pool is not False

    @property
    def is_guarded(self) -> bool:
        """The server can reuse state that is wrong; see `policies.trust`."""
        return self.may_lose_window or self.may_overwrite_window or self.mixes_adapters

    @property
    def distrusts_ram_cache(self) -> bool:
        return self.is_guarded and self.pins_use_ram_cache is not False

    @property
    def picks_slots(self) -> bool:
        """The server does, since a pin to a slot that it has cleared would skip its RAM cache."""
        return bool(self.clears_idle_slots) and not self.is_guarded

    @property
    def needs_checkpoints(self) -> bool:
        return self.rewind is not Rewind.ANYWHERE

    @property
    def may_abort_at_checkpoint(self) -> bool:
        """This cannot be tried. It was mended before the server stopped spacing its checkpoints."""
        return self.needs_checkpoints and (self.namespace is None or self.checkpoint_spacing > 0)

    @property
    def may_share_pool(self) -> bool:
        return self.slot_count == _DEFAULT_SLOT_COUNT if self.shares_pool is None else self.shares_pool

    def checkpoints_left(self, existing: list[int], start: int, end: int) -> list[int]:
        """Those that the server adds by itself when it prefills from `start` to `end`."""
        if self.rewind is not Rewind.CHECKPOINTS:
            return []
        last = max((checkpoint for checkpoint in existing if checkpoint <= start), default=0)
        added = []
        for position in (start, end - CHECKPOINT_DISTANCE)[end - start > self.ubatch :]:
            if position >= start and position > last + self.checkpoint_spacing:
                added.append(last := position)
        return added

    def advice(self) -> list[Advice]:
        found = []
        is_sure_of_window = self.keeps_checkpoints is False and (self.window_tokens or self.saves_whole_state is False)
        if is_sure_of_window and self.may_overwrite_window:
            why = "under --swa-full the slots of a shared pool overwrite each other, so every turn needs a restore"
            found.append(Advice("window-overwritten", "-np 1", f"{why}; dropping --swa-full mends it too"))
        if is_sure_of_window and self.may_lose_window and self.pins_use_ram_cache:
            why = "this model's whole window is kept, and then the RAM cache gives wrong answers; the proxy avoids it"
            flags = usual_flags(can_save=self.can_save, keeps_whole_window=True)
            found.append(Advice("ram-cache-unsafe", flags, why))
        if not self.can_save and self.has_projector:
            why = "older builds cannot save slots while a projector is loaded"
            found.append(Advice("mmproj-blocks-saving", "--slot-save-path DIR, and --no-mmproj or a newer build", why))
        elif not self.can_save:
            why = "without snapshots a shared prefix is prefilled once per slot, and nothing survives a restart"
            found.append(Advice("no-slot-saving", usual_flags(), why))
        if self.clears_idle_slots:
            why = "the server clears idle slots, so it picks the slots itself and agents overwrite each other"
            found.append(Advice("idle-slots-cleared", usual_flags(can_save=True), why))
        if self.ignores_cache:
            why = "the server prefills every prompt again, so the proxy no longer warms slots"
            found.append(Advice("no-prompt-cache", "--cache-prompt", why))
        if self.slot_count == 1 and not is_sure_of_window:
            why = "with one slot every sub-agent and title request evicts the main conversation"
            found.append(Advice("single-slot", "-np 4 -kvu", f"{why}; more slots can use more VRAM"))
        return found
