"""The catalog of snapshots: which file fits a prompt, what to name the next file, and which to drop for room."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cachetools import FIFOCache

from policies.cache.budget import WriteBudget
from policies.cache.tree import PrefixTree
from policies.commands import Command, DeleteFile, KeepFile, KeepModel, KeepWrite, Log, Tally
from policies.prompts.tokens import Tokens
from policies.records import NAME_PREFIX, Kind, Snapshot, StoredModel

MAX_UNSEEN_FILES = 64  # per model, in a folder where the proxy cannot delete files
_MAX_SNAPSHOTS = 1024
_MAX_REMEMBERED = 64
_HALF_FORGOTTEN_S = 600
_CHANCES = {Kind.SHARED: 2.0, Kind.CONVERSATION: 1.0, Kind.SPARE: 0.1}


@dataclass(frozen=True, slots=True)
class Match:
    snapshot: Snapshot
    reusable_tokens: int


class SaveLocation:
    """The names that one server's files get, and whether the proxy can see their folder."""

    def __init__(self, label: str) -> None:
        self.prefix = f"{NAME_PREFIX}{hashlib.sha256(label.encode()).hexdigest()[:8]}-"
        self.scratch_name = f"{self.prefix}scratch.bin"
        self.is_visible = False  # the server's --slot-save-path is the proxy's --slot-dir


class Catalog:
    def __init__(self, limit_bytes: int, write_bytes: int, run_id: str, out: list[Command]) -> None:
        self.tree, self.budget = PrefixTree(), WriteBudget(write_bytes)
        self.snapshots: dict[str, Snapshot] = {}
        self.models: dict[str, StoredModel] = {}
        self.reading: Counter[str] = Counter()  # running restores by file name; such a file is not deleted
        self.has_folder = self.is_persistent = False
        self._limit_bytes, self._room_bytes, self._out = limit_bytes, math.inf, out
        self._unique = (f"{run_id}{number:x}" for number in itertools.count())
        self._being_saved: dict[str, int] = {}  # expected bytes by name
        self._found = FIFOCache[tuple[str, int, bool], tuple[Tokens, list[Match]]](_MAX_REMEMBERED)

    @property
    def used_bytes(self) -> int:
        return sum(snapshot.disk_bytes for snapshot in self.snapshots.values())

    @property
    def extra_bytes(self) -> int:
        """Returns the most bytes that any one snapshot has in extra files, as an estimate for the next snapshot.

        Some forks of llama.cpp write such files beside each snapshot.
        """
        return max((snapshot.extra_bytes for snapshot in self.snapshots.values()), default=0)

    def load(self, snapshots: Iterable[Snapshot], models: Iterable[StoredModel], now: float) -> None:
        self.models = {model.namespace: model for model in models} | self.models
        for snapshot in snapshots:
            self._put(snapshot)
        self._make_room(0, now)

    def observe_room(self, room_bytes: float, now: float) -> None:
        self._room_bytes = room_bytes
        self._make_room(0, now)

    def why_no_saves(self, now: float) -> str | None:
        if not self._room_bytes:
            return "the disk is nearly full"
        return "the last 24 hours have used up --write-budget" if self.budget.is_spent(now) else None

    def has_plenty_for(self, size_bytes: float, now: float) -> bool:
        """True if there is ample room for a snapshot of this size that may never be used.

        It must take at most half of the space for snapshots, and leave half of the daily limit on writes unspent. The
        rest is kept for the snapshots of conversations.
        """
        fits = 2 * size_bytes <= min(self._limit_bytes, self._room_bytes)
        return fits and 2 * (self.budget.spent_bytes(now) + size_bytes) <= self.budget.limit_bytes

    def in_namespace(self, namespace: str | None) -> list[Snapshot]:
        return [snapshot for snapshot in self.snapshots.values() if snapshot.namespace == namespace]

    def of_name(self, name: str) -> list[Snapshot]:
        """Returns the snapshots of all models with this name, whatever their files and settings.

        Models that were stored without a name, as the oldest were, match any name.
        """
        namespaces = {namespace for namespace, model in self.models.items() if model.name in (name, "")}
        return [snapshot for snapshot in self.snapshots.values() if snapshot.namespace in namespaces]

    def best(self, scope: str, tokens: Tokens, in_part: bool, most: float = math.inf) -> Match | None:
        """Returns the snapshot that supplies most of a prompt's first `most` tokens, with their number, or None.

        With `in_part`, a snapshot counts even if only its start matches the prompt. Otherwise all of it must match.
        """
        key = scope, id(tokens), in_part  # cached, since each dispatch asks again for every waiting request
        if key not in self._found:
            matches = itertools.islice(self._search(scope, tokens, in_part), 1 if in_part else None)
            self._found[key] = tokens, list(matches)
        match = next((each for each in self._found[key][1] if in_part or each.reusable_tokens <= most), None)
        return Match(match.snapshot, int(most)) if match and match.reusable_tokens > most else match

    def _search(self, scope: str, tokens: Tokens, in_part: bool) -> Iterator[Match]:
        for shared, holders in (self.tree.sharing if in_part else self.tree.contained)(scope, tokens):
            usable = [s for s in holders if in_part or s.held_tokens == shared]
            if usable:
                yield Match(min(usable, key=lambda s: (s.held_tokens, s.name)), shared)

    def new_namespace(self) -> str:
        return next(self._unique)

    def keep_model(self, model: StoredModel) -> None:
        self.models[model.namespace] = model
        self._out.append(KeepModel(model))

    def reserve(self, location: SaveLocation, expected: int, now: float) -> str | None:
        """Reserves room for a new snapshot of `expected` bytes, and returns a file name to save it under.

        Other snapshots are deleted if need be. Returns None if a limit on space, writes or names forbids the save. The
        caller must end the reservation with `commit` or `abandon`.
        """
        if expected > self._limit_bytes:
            why = "one conversation needs more than --slot-dir-size"
            self._out.append(Log("warning", "snapshot too large", {"why": why}, once=""))
            return None
        being_read = sum(self.snapshots[name].disk_bytes for name in self.reading if name in self.snapshots)
        if expected + sum(self._being_saved.values()) + being_read > self._room_bytes:
            self._out.append(Log("warning", "snapshot not saved", {"why": "the disk has too little room"}, once=""))
            return None
        if not self.budget.allows(expected + sum(self._being_saved.values()), now):
            self._out.append(Log("warning", "write budget spent", {"why": "see --write-budget"}, once=""))
            return None
        self._make_room(expected, now)
        name = f"{NAME_PREFIX}{next(self._unique)}.bin" if location.is_visible else self._recycled_name(location, now)
        if name is not None:
            self._being_saved[name] = expected
        return name

    def count_write(self, size_bytes: int, now: float) -> None:
        self.budget.spend(size_bytes, now)
        self._out += (KeepWrite(now, size_bytes), Tally("snapshot_written", (), size_bytes))

    def commit(self, snapshot: Snapshot) -> bool:
        """Adds a saved snapshot to the catalog. Returns False if it was dropped at once for lack of room."""
        del self._being_saved[snapshot.name]
        self.update(snapshot)
        if snapshot.disk_bytes > min(self._limit_bytes, self._room_bytes):
            self.drop(snapshot.name)
        self._make_room(0, snapshot.used_at)
        return snapshot.name in self.snapshots

    def abandon(self, name: str, is_indexed: bool) -> None:
        if self._being_saved.pop(name, None) is not None and is_indexed:
            self._out.append(DeleteFile(name))

    def stop_reading(self, name: str) -> None:
        self.reading -= Counter([name])

    def update(self, snapshot: Snapshot, **changes: Any) -> None:
        self._put(snapshot := replace(snapshot, **changes))
        if snapshot.is_indexed:
            self._out.append(KeepFile(snapshot))

    def drop(self, name: str) -> None:
        if (snapshot := self.snapshots.pop(name, None)) is not None:
            self.tree.remove(snapshot)
            self._found.clear()
            if snapshot.is_indexed:
                self._out.append(DeleteFile(name))

    def drop_superseded(self, scope: str, conversation_id: int, needed: Iterable[Tokens], in_part: bool) -> None:
        """Deletes a conversation's snapshots, except the best one to restore for each token sequence in `needed`.

        A file that is being restored is also kept, as is the one that is used to check the model after a restart.
        """
        keep = {match.snapshot for prefix in needed if (match := self.best(scope, prefix, in_part))}
        own = [s for s in self.snapshots.values() if s.conversation_id == conversation_id and s.scope == scope]
        for s in own:
            if s.kind is Kind.CONVERSATION and s not in keep and not s.reference and not self.reading[s.name]:
                self.drop(s.name)

    def set_aside(self, conversation_id: int) -> None:
        """Marks a conversation's snapshots as spare, so that its newer snapshots do not replace them.

        This is for when the agent has switched modes, as from planning to building, and may switch back.
        """
        for s in list(self.snapshots.values()):
            if s.conversation_id == conversation_id and s.kind is Kind.CONVERSATION:
                self.update(s, kind=Kind.SPARE)

    def drop_outgrown(self, longer: Snapshot) -> None:
        """Deletes the spare snapshots (saved for prompts that may never come) that are a prefix of snapshot `longer`.

        The snapshot that is used to check the model after a restart is kept.
        """
        holders = (s for _, found in self.tree.contained(longer.scope, longer.tokens) for s in found)
        for s in [s for s in holders if s.kind is Kind.SPARE and s is not longer and not s.reference]:
            self.drop(s.name)

    def _put(self, snapshot: Snapshot) -> None:
        if (old := self.snapshots.get(snapshot.name)) is not None:
            self.tree.remove(old)
        self.snapshots[snapshot.name] = snapshot
        self._found.clear()
        self.tree.put(snapshot)

    def _make_room(self, size_bytes: int, now: float) -> None:
        limit_bytes = min(self._limit_bytes, self._room_bytes)
        excess = self.used_bytes + sum(self._being_saved.values()) + size_bytes - limit_bytes
        if excess > 0 or len(self.snapshots) > _MAX_SNAPSHOTS:
            for snapshot in self._least_wanted_first(list(self.snapshots.values()), now):
                if excess <= 0 and len(self.snapshots) <= _MAX_SNAPSHOTS:
                    break
                excess -= snapshot.disk_bytes
                self.drop(snapshot.name)

    def _recycled_name(self, location: SaveLocation, now: float) -> str | None:
        for name in (f"{location.prefix}{number}.bin" for number in range(MAX_UNSEEN_FILES)):
            if name not in self.snapshots and name not in self._being_saved:
                return name
        for snapshot in self._least_wanted_first(
            [s for n, s in self.snapshots.items() if n.startswith(location.prefix)], now
        ):
            self.drop(snapshot.name)
            return snapshot.name
        return None

    def _least_wanted_first(self, snapshots: list[Snapshot], now: float) -> list[Snapshot]:
        """Returns the snapshots in the order in which to delete them, without those that are being restored.

        A snapshot's worth is the prefill that it saves per byte, times its chance of being read, which falls with its
        age. The snapshot that is used to check a model after a restart comes after that model's others, which are of no
        use without it.
        """
        worth = {
            s: _CHANCES[s.kind] * len(s.tokens) / s.disk_bytes / (_HALF_FORGOTTEN_S + max(0.0, now - s.used_at))
            for s in snapshots
        }
        for reference in (s for s in snapshots if s.reference):
            prefix = f"{reference.namespace}/"
            worth[reference] = math.nextafter(max(worth[s] for s in snapshots if s.scope.startswith(prefix)), math.inf)
        return sorted((snapshot for snapshot in snapshots if not self.reading[snapshot.name]), key=worth.__getitem__)
