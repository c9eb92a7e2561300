"""What is known about one server. None means not known yet."""

from dataclasses import dataclass
from enum import StrEnum

from policies.prompts import CHECKPOINT_DISTANCE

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
    has_adapters: bool = False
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
        return self.can_save and not self.clears_idle_slots and is_reused

    @property
    def uses_snapshots(self) -> bool:
        return self.snapshots_may_work and self.namespace is not None

    @property
    def needs_probe(self) -> bool:
        return self.snapshots_may_work and self.namespace is None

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
        useless = self.useless_restores >= _STRIKES
        if useless:
            why = "restored snapshots are not reused, as with sliding-window models, so snapshots are off"
            found.append(Advice("restore-useless", "--swa-full", f"{why}; the flag uses more VRAM"))
        if not self.can_save and self.has_projector:
            why = "older builds cannot save slots while a projector is loaded"
            found.append(Advice("mmproj-blocks-saving", "--slot-save-path DIR, and --no-mmproj or a newer build", why))
        elif not self.can_save:
            why = "without snapshots a shared prefix is prefilled once per slot, and nothing survives a restart"
            found.append(Advice("no-slot-saving", "--cache-ram 0 --slot-save-path DIR", why))
        if self.clears_idle_slots:
            why = "the server clears idle slots, so it picks the slots itself and agents overwrite each other"
            flags = "--cache-ram 0" if self.can_save else "--no-cache-idle-slots"
            found.append(Advice("idle-slots-cleared", flags, why))
        if self.ignores_cache:
            why = "the server prefills every prompt again, so the proxy no longer warms slots"
            found.append(Advice("no-prompt-cache", "--cache-prompt", why))
        if self.slot_count == 1:
            why = "with one slot every sub-agent and title request evicts the main conversation"
            found.append(Advice("single-slot", "-np 4 -kvu", f"{why}; more slots can use more VRAM"))
        return found
