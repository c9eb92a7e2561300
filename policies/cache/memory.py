"""One model for each kind of memory: how much of a slot or a file can be reused, and where a slot can be cut."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from policies.cache.slot_cache import Ending, SlotCache
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE


@dataclass(frozen=True)
class Memory:
    """Not known yet. A slot is then hoped to roll back anywhere, and treated as if it had only checkpoints."""

    restores_in_part: ClassVar[bool] = False  # a prompt can start from a file that goes on differently
    uses_checkpoints: ClassVar[bool] = True

    @property
    def name(self) -> str | None:
        return None

    @property
    def marks_user_messages(self) -> bool:
        """The server makes a checkpoint at the last one."""
        return False

    def reusable(self, cache: SlotCache, shared: int) -> int:
        """For a prompt that has `shared` tokens in common with the slot."""
        return shared

    def rewind_point(self, cache: SlotCache, cut: int) -> int:
        """The longest prefix, up to `cut`, that the slot can be cut to for the price of one token."""
        return cache.checkpoint_before(cut) + 1

    def checkpoints_left(self, existing: list[int], start: int, end: int, ubatch: int) -> list[int]:
        """Those that the server adds by itself when it prefills from `start` to `end`."""
        return []


@dataclass(frozen=True)
class Full(Memory):
    """Attention over the whole context."""

    restores_in_part = True
    uses_checkpoints = False

    @property
    def name(self) -> str:
        return "anywhere"

    def rewind_point(self, cache: SlotCache, cut: int) -> int:
        return cut


@dataclass(frozen=True)
class Windowed(Full):
    """A sliding window under `--swa-full`. A slot is as with full attention, but a file has only the last window."""

    restores_in_part = False

    @property
    def name(self) -> str:
        return "to-checkpoints"


@dataclass(frozen=True)
class Checkpointed(Memory):
    """A recurrent state or a sliding window. A slot rolls back only to a checkpoint, and a file has none."""

    # Where the server keeps one: near each prompt's end, only where a prefill marks it, or nowhere.
    kept: Literal["to-checkpoints", "to-marks", "never"]
    spacing: int = 0  # the least distance between two

    @property
    def name(self) -> str:
        return self.kept

    @property
    def marks_user_messages(self) -> bool:
        return self.kept != "never" and not self.spacing

    def reusable(self, cache: SlotCache, shared: int) -> int:
        if shared == len(cache.tokens) and cache.ending is not Ending.REPLY:
            return shared
        return cache.checkpoint_before(shared + 1)

    def checkpoints_left(self, existing: list[int], start: int, end: int, ubatch: int) -> list[int]:
        if self.kept != "to-checkpoints":
            return []
        last = max((checkpoint for checkpoint in existing if checkpoint <= start), default=0)
        added = []
        for position in (start, end - CHECKPOINT_DISTANCE)[end - start > ubatch :]:
            if position >= start and position > last + self.spacing:
                added.append(last := position)
        return added


MARKED = Checkpointed("to-marks")
NO_CHECKPOINTS = Checkpointed("never")
