"""What the same server would have reused without the proxy: a model of its choice of slots and of its RAM cache."""

from dataclasses import dataclass, field, replace

from policies.cache.capabilities import Capabilities
from policies.cache.slot_cache import MAX_CHECKPOINTS
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE
from policies.prompts.tokens import Tokens, common_prefix, pack

_MAX_IN_RAM = 64
_SIMILAR, _KEPT, _WORTH_LOADING = 0.1, 0.5, 0.25  # the server's own shares


@dataclass(slots=True, eq=False)
class Turn:
    """One request. A warm turn is not rendered, so `tokens` may be those of an earlier turn."""

    conversation: int | None = None
    lineage: int = 0  # changes when the conversation is edited
    tokens: Tokens = field(default_factory=pack)
    size: int = 0
    held: int = 0  # with its reply
    last_user: int = 0
    source: "Turn | None" = None  # the state that it would have started from
    checkpoints: list[int] = field(default_factory=list)
    is_running: bool = True
    is_answered: bool = False

    def shared(self, other: "Turn") -> int:
        common = common_prefix(self.tokens, other.tokens)
        is_earlier = self.conversation is not None and (self.conversation, self.lineage) == (
            other.conversation,
            other.lineage,
        )
        return (
            min(self.size, other.size) if is_earlier and common == min(len(self.tokens), len(other.tokens)) else common
        )


class ServerAlone:
    def __init__(self, caps: Capabilities) -> None:
        self._caps = caps
        self._slots = [Turn(is_running=False) for _ in range(caps.info.slot_count)]  # the longest idle first
        self._ram: list[Turn] = []
        self._deferred: list[Turn] = []

    def arrive(self, turn: Turn) -> None:
        if all(slot.is_running for slot in self._slots):
            self._deferred.append(turn)
        else:
            self._launch(turn, [slot for slot in self._slots if not slot.is_running])

    def reused(self, turn: Turn) -> tuple[int, bool]:
        """Once it is answered: the tokens, and whether only the server can tell how many more it had."""
        if turn in self._deferred:  # it has overtaken others here
            self._deferred.remove(turn)
            self._launch(turn, self._slots[:1])
        source, turn.source, turn.is_answered = turn.source or Turn(), None, True
        is_retry = source.conversation == turn.conversation and not source.is_answered
        reused = shared = 0 if is_retry else min(source.shared(turn), turn.size - 1)
        if self._caps.memory.uses_checkpoints:
            reused = max((at for at in source.checkpoints if at <= shared), default=0)
            end = turn.size - CHECKPOINT_DISTANCE
            made = (at for at in (*self._marks(turn), end - self._caps.info.ubatch, end) if at >= reused)
            turn.checkpoints = sorted({*(at for at in source.checkpoints if at <= reused), *made})[-MAX_CHECKPOINTS:]
        return reused, is_retry or shared == source.size > 0

    def leave(self, turn: Turn) -> None:
        turn.is_running, turn.source = False, None
        if turn in self._deferred:
            self._deferred.remove(turn)
        elif turn in self._slots:
            self._slots.remove(turn)
            self._slots.append(turn)
            if self._deferred:
                self.arrive(self._deferred.pop(0))

    def _launch(self, turn: Turn, idle: list[Turn]) -> None:
        slot = max(idle, key=turn.shared)
        if (shared := turn.shared(slot)) <= _SIMILAR * turn.size:
            slot, shared = idle[0], 0
        turn.source = slot
        if shared < _KEPT * max(1, slot.held):
            self._store(slot)
            turn.source = self._load(turn, slot)
        turn.checkpoints = self._marks(turn)  # until its size is known
        self._slots[self._slots.index(slot)] = turn
        for other in (other for other in idle if other is not slot and self._caches_idle_slots):
            self._store(other)
            if self._caps.may_share_pool:
                self._slots[self._slots.index(other)] = Turn(is_running=False)

    def _marks(self, turn: Turn) -> list[int]:
        """Older builds make no checkpoint at the last user message."""
        memory = self._caps.memory
        return [turn.last_user] if memory.name is None or memory.marks_user_messages else []

    @property
    def _caches_idle_slots(self) -> bool:
        given = self._caps.info.settings
        if given is None:
            return bool(self._caps.clears_idle_slots)
        return given.get("--cache-idle-slots") != "0" and self._caps.has_ram_cache is not False

    def _store(self, state: Turn) -> None:
        caps = self._caps
        if (
            caps.has_ram_cache is False
            or not state.held
            or any(each.shared(state) == each.size == state.size for each in self._ram)
        ):
            return
        fixed, per_token = caps.state_bytes

        def size_bytes(each: Turn) -> float:
            return fixed * (1 + len(each.checkpoints)) + per_token * each.held

        if size_bytes(state) <= caps.ram_bytes:
            self._ram.append(replace(state, source=None))
        while len(self._ram) > _MAX_IN_RAM or sum(map(size_bytes, self._ram)) > caps.ram_bytes:
            del self._ram[0]

    def _load(self, turn: Turn, slot: Turn) -> Turn:
        best, most = slot, turn.shared(slot)
        share = most / slot.held if slot.held else -1.0
        for entry in self._ram:
            if (shared := turn.shared(entry)) > most and share < shared / entry.held >= _WORTH_LOADING:
                best, most, share = entry, shared, shared / entry.held
        if best is not slot:
            self._ram.remove(best)
        return best
