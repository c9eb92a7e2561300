"""The catalog of saved slots: which one fits a prompt, and which to drop for room."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from policies.tokens import Tokens, common_prefix

_RUNG_HEAD_START_S = 3600  # a rung that nobody used counts as this much older


class Kind(StrEnum):
    SHARED = "shared"  # a prefix of several conversations
    CONVERSATION = "conversation"
    RUNG = "rung"  # a guess at where a later conversation may part from this one


@dataclass(frozen=True, slots=True)
class Reference:
    """What the server computed for one more token after a snapshot; see `policies.references`."""

    token: int
    logprobs: dict[int, float]
    ran_alone: bool = True


@dataclass(slots=True, eq=False)
class Snapshot:
    name: str
    scope: str  # server, model, API key and LoRA: nothing is restored across scopes
    tokens: Tokens
    kind: Kind
    held_tokens: int  # more than `tokens` if the file also holds a reply
    size_bytes: int
    used_at: float
    conversation_id: int | None = None
    readers: int = 0
    reference: Reference | None = None

    @property
    def namespace(self) -> str:
        return self.scope.partition("/")[0]


@dataclass(frozen=True, slots=True)
class Match:
    snapshot: Snapshot
    reusable_tokens: int


class Catalog:
    def __init__(self) -> None:
        self._by_scope: dict[str, dict[str, Snapshot]] = {}

    def all(self) -> list[Snapshot]:
        return [snapshot for scope in self._by_scope.values() for snapshot in scope.values()]

    def in_scope(self, scope: str) -> Iterable[Snapshot]:
        return self._by_scope.get(scope, {}).values()

    def in_namespace(self, namespace: str | None) -> list[Snapshot]:
        return [snapshot for snapshot in self.all() if snapshot.namespace == namespace]

    def add(self, snapshot: Snapshot) -> None:
        self._by_scope.setdefault(snapshot.scope, {})[snapshot.name] = snapshot

    def remove(self, snapshot: Snapshot) -> bool:
        scope = self._by_scope.get(snapshot.scope, {})
        if scope.get(snapshot.name) is not snapshot:
            return False
        del scope[snapshot.name]
        if not scope:
            del self._by_scope[snapshot.scope]
        return True

    def matches(self, scope: str, tokens: Tokens, rewinds: bool) -> list[Match]:
        """The snapshots that a prompt can start from. A file has no checkpoints, so most models need all of it."""
        found = []
        for snapshot in self.in_scope(scope):
            shared = common_prefix(snapshot.tokens, tokens)
            if shared and (rewinds or shared == snapshot.held_tokens):
                found.append(Match(snapshot, shared))
        return found

    def best(self, scope: str, tokens: Tokens, rewinds: bool) -> Match | None:
        matches = self.matches(scope, tokens, rewinds)
        return max(matches, key=lambda match: (match.reusable_tokens, -match.snapshot.held_tokens), default=None)

    def covered(self, scope: str, tokens: Tokens, rewinds: bool) -> int:
        best = self.best(scope, tokens, rewinds)
        return best.reusable_tokens if best else 0

    def superseded(self, scope: str, conversation_id: int, needed: Iterable[Tokens], rewinds: bool) -> list[Snapshot]:
        """A conversation's own snapshots that are not the best start for any prefix in `needed`."""
        keep = {match.snapshot for prefix in needed if (match := self.best(scope, prefix, rewinds))}
        own = (s for s in self.in_scope(scope) if s.conversation_id == conversation_id and s.kind is Kind.CONVERSATION)
        return [
            snapshot for snapshot in own if snapshot not in keep and not snapshot.readers and not snapshot.reference
        ]


def least_wanted_first(snapshots: list[Snapshot]) -> list[Snapshot]:
    """A model's reference goes after its other snapshots, which are of no use without it."""
    last_use: dict[str, float] = {}
    for snapshot in snapshots:
        last_use[snapshot.namespace] = max(snapshot.used_at, last_use.get(snapshot.namespace, 0))

    def rank(s: Snapshot) -> tuple[float, bool]:
        used_at = s.used_at - (_RUNG_HEAD_START_S if s.kind is Kind.RUNG else 0)
        return (last_use[s.namespace], True) if s.reference else (used_at, False)

    return sorted((snapshot for snapshot in snapshots if not snapshot.readers), key=rank)
