"""All that is known about one server's slots."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from policies import trust
from policies.contents import Content, Ending
from policies.conversations import Conversation
from policies.costs import Costs
from policies.slots import Slot, SlotTable
from policies.snapshots import Catalog, Match
from policies.tokens import Tokens
from policies.traits import Traits
from policies.turns import Lease, Turn


@dataclass(slots=True)
class Census:
    """The slots once held more than one context between them. If all of it survived, the pool is divided."""

    confirmed_tokens: int
    unconfirmed: dict[int, int]  # tokens by slot id
    age_turns: int = 0


@dataclass(slots=True)
class ServerState:
    table: SlotTable
    traits: Traits
    catalog: Catalog
    costs: Costs = field(default_factory=Costs)
    queue: list[Turn] = field(default_factory=list)
    census: Census | None = None
    evictions: Counter[str] = field(default_factory=Counter)  # by role, until the metrics collect them
    prefill_ends: set[int] = field(default_factory=set)  # of all the proxy's prefills
    has_foreign_work: bool = False
    was_used_before: bool = False
    has_shifted: bool = False  # `--cache-reuse` has been at work, so the RAM cache may hold approximate state
    first_lora: str | None = None
    faults: int = 0  # times that non-finite logits were confirmed
    poisoned: dict[Slot, int] = field(default_factory=dict)  # tokens with NaN, by slot, until they are cleaned
    _seats: dict[Conversation, Slot] = field(default_factory=dict)

    def leases(self) -> Iterator[Lease]:
        return (claim for claim in self.table.claims if isinstance(claim, Lease))

    def slot_of(self, conversation: Conversation | None) -> Slot | None:
        return self._seats.get(conversation) if conversation else None

    def others_are_generating(self, turn: Turn) -> bool:
        return any(not lease.is_preparing and lease.turn is not turn for lease in self.leases())

    def best_snapshot(self, turn: Turn, tokens: "Tokens | None") -> Match | None:
        if tokens is None or not self.traits.uses_snapshots:
            return None
        return self.catalog.best(turn.scope.within(self.traits.namespace), tokens, not self.traits.needs_checkpoints)

    def covered(self, turn: Turn, tokens: "Tokens | None") -> int:
        best = self.best_snapshot(turn, tokens)
        return best.reusable_tokens if best else 0

    def reusable(self, turn: Turn, content: Content) -> int:
        if turn.tokens is None or content.scope is None or content.scope.lora != turn.scope.lora:
            return 0
        if self.traits.is_guarded and not trust.may_build_on(content, turn, self.traits):
            return 0
        return content.reusable(turn.tokens, self.traits.rewind)

    def observe_lora(self, lora: str) -> None:
        self.first_lora = lora if self.first_lora is None else self.first_lora
        is_mixed = lora != self.first_lora or self.was_used_before or self.has_foreign_work
        self.traits.mixes_adapters |= self.traits.has_adapters and is_mixed

    def seat(self, turn: Turn, slot: Slot) -> None:
        """The slot now belongs to the turn's conversation. Its tokens stay until a call replaces them."""
        content = slot.content
        if content.conversation is turn.conversation:
            return
        if (evicted := content.conversation) is not None:
            if not evicted.is_finished:
                self.evictions[evicted.role] += 1
            # The server copies a slot to its RAM cache only when less than half of it is kept.
            same_preamble = turn.prompt is not None and turn.prompt.outline.preamble == evicted.outline.preamble
            evicted.may_be_in_ram_cache = (
                not same_preamble or evicted.outline.preamble_chars * 2 < evicted.outline.chars
            )
            self.unseat(slot)
        if (previous := self.slot_of(turn.conversation)) is not None:
            self.unseat(previous)
        if turn.conversation is not None:
            content.conversation = turn.conversation
            self._seats[turn.conversation] = slot

    def unseat(self, slot: Slot) -> None:
        content = slot.content
        if content.conversation is not None:
            del self._seats[content.conversation]
        if content.ending is Ending.REPLY:
            content.tokens = content.known_tokens
        content.conversation = content.prompt = None

    def replace(self, slot: Slot, content: Content) -> None:
        """What the slot held is gone. A lease on it keeps its seat."""
        if self.census is not None:
            self.census.unconfirmed.pop(slot.id, None)
        if isinstance(slot.holder, Lease) and slot.holder.turn.conversation is slot.content.conversation:
            content.conversation = slot.content.conversation
        else:
            self.unseat(slot)
        if not content.is_known:
            content.window_floor = slot.content.window_floor
        slot.content = content
